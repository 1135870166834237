"""The Flax example and the JAX benchmark run, and notice results that differ."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

import maskwise as mw
from maskwise._cli.bench import jax_rows
from maskwise._cli.bench.cases import CASES
from maskwise._cli.bench.patterns import Sequences
from maskwise._cli.bench.table import Settings
from maskwise._cli.errors import CommandError

EXAMPLE = Path(__file__).parents[3] / "examples" / "flax_packed_window.py"


def test_the_flax_model_learns_as_the_unfused_one_does(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--steps=50", "--length=512"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    first, last = (float(lines[row].split()[1]) for row in (1, 7))
    assert last < 0.8 * first
    assert lines[-1].startswith("The losses agree")


@pytest.fixture
def run_small_case(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")  # So that the benchmark's own setting is undone.
    options = CASES["jax-packed"].options
    small = replace(options["problem"], shape=(1, 2, 48, 8), pattern=Sequences((30, 18), reach=7))
    return lambda: list(jax_rows.rows("small", Settings("float32", 2, 0), small, options["goals"]))


def test_the_benchmark_holds_both_passes_to_both_peers(run_small_case):
    assert [(row.stage, row.against, row.figure.target) for row in run_small_case()] == [
        (stage, *goal)
        for stage in ("forward", "both")
        for goal in (("ours, PyTorch", "<=1.10x"), ("jax.nn", ">=10.00x"))
    ]


def test_differing_outputs_are_not_timed(run_small_case, monkeypatch):
    monkeypatch.setattr(jax_rows, "attention", lambda q, k, v, mask: mw.attention(q, k, v))
    with pytest.raises(CommandError, match="can't be compared"):
        run_small_case()
