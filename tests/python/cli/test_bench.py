"""The benchmark runs every kind of case, compares outputs, and judges its figures correctly."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from maskwise._cli.bench import (
    attention_rows,
    derivative_rows,
    grid_rows,
    plan_rows,
    plots,
    sweep_rows,
    timing,
)
from maskwise._cli.bench.cases import BOTH, CASES, FORWARD, GROUPS
from maskwise._cli.bench.draws import draw_problems
from maskwise._cli.bench.memory import can_measure_memory, in_fresh_process, peak_growth
from maskwise._cli.bench.patterns import Causal, LeftPadding, RightPadding, Sequences
from maskwise._cli.bench.table import MIB, RATIO, Figure, Row, Settings
from maskwise._cli.bench.workload import Workload
from maskwise._cli.errors import CommandError
from maskwise._cli.main import main

SETTINGS = Settings("float32", torch.get_num_threads(), seconds=0)
ATTENTION_CASES = [case.name for case in GROUPS["attention"] if case.kind == "attention"]

needs_memory_readings = pytest.mark.skipif(not can_measure_memory(), reason="needs Linux's /proc")


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)


def shrunk(name):
    problem = CASES[name].options["problem"]
    pattern = problem.pattern
    match pattern:
        case Sequences(reach=reach):
            pattern = Sequences((40, 3, 21), reach and 7)
        case RightPadding():
            pattern = replace(pattern, lengths=(64, 9))
        case LeftPadding():
            pattern = LeftPadding((0, 30))
    return replace(problem, shape=(2, problem.shape[1], 64, 16), pattern=pattern, device="cpu")


def small_rows(name, settings=SETTINGS):
    return list(attention_rows.rows(name, settings, shrunk(name), CASES[name].options["goals"]))


@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_every_case_runs(name):
    rows = small_rows(name)
    assert [row.stage for row in rows if row.kernel] == list(shrunk(name).passes)
    assert any(row.figure.target for row in rows) or SETTINGS.threads == 1


@pytest.mark.parametrize("name", [case.name for case in GROUPS["grids"]])
def test_every_grid_case_agrees_with_sdpa_and_has_its_targets(name, monkeypatch):
    monkeypatch.setattr(grid_rows, "can_measure_memory", lambda: False)
    tokens = {1: (512,), 2: (14, 15), 3: (5, 9, 10)}[len(CASES[name].options["tokens"])]
    rows = grid_rows.rows(name, SETTINGS, **CASES[name].options | {"tokens": tokens})
    assert [row.stage for row in rows if row.figure.target] == [FORWARD, BOTH]


@pytest.mark.parametrize("name", [case.name for case in GROUPS["derivatives"]])
def test_every_derivative_case_agrees_with_sdpa_and_has_its_targets(name):
    rows = derivative_rows.rows(name, SETTINGS, shrunk(name), CASES[name].options["goals"])
    targets = {row.stage: row.figure.target for row in rows if row.figure.target}
    assert targets == {"jvp": "<=3.00x", "second": "<=3.00x"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_have_only_sdpa_to_beat(dtype):
    rows = small_rows("packed", SETTINGS._replace(dtype=dtype))
    targets = {(row.against, row.figure.target) for row in rows if row.figure.target}
    assert targets == {("SDPA", ">=1.00x")}


def test_scaling_restores_the_thread_count():
    rows = small_rows("one-head", SETTINGS._replace(threads=2))
    assert "FMA thread gain" in {row.against for row in rows}
    assert torch.get_num_threads() == SETTINGS.threads


def test_differing_outputs_are_not_timed(monkeypatch):
    monkeypatch.setattr(Causal, "structure", lambda self: None)
    with pytest.raises(CommandError, match="SDPA differ"):
        small_rows("causal")


def test_a_failing_case_does_not_stop_the_next(monkeypatch, capsys):
    monkeypatch.setattr(Causal, "visible", lambda self, length: 1 / 0)
    assert main(["bench", "causal", "tiny", "--seconds", "0"]) == 1
    printed = capsys.readouterr()
    assert "of 1 targets met" in printed.out
    assert "ZeroDivisionError" in printed.err
    assert printed.err.endswith("these cases failed: causal.\n")


def test_useful_flop_counts_visible_pairs():
    workload = Workload("padded", shrunk("padded"), "float32")
    pairs = 12 * 64 * (64 + 9)
    assert workload.useful_flop(FORWARD) == 4 * 16 * pairs
    assert workload.useful_flop(BOTH) == 14 * 16 * pairs


@pytest.mark.parametrize(
    ("figure", "ending"),
    [
        (Figure(2, RATIO, at_least=1.5), ">=1.50x met"),
        (Figure(1, RATIO, at_least=1.5), ">=1.50x MISSED"),
        (Figure(1, RATIO, at_most=1.5), "<=1.50x met"),
        (Figure(2, RATIO, at_most=1.5), "<=1.50x MISSED"),
        (Figure(2, RATIO), "2.00x"),
        (None, "no reading"),
    ],
)
def test_verdicts(figure, ending):
    assert str(Row("case", "forward", "SDPA", figure)).endswith(ending)


def test_timers_take_turns_and_the_best_counts(monkeypatch):
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 3)
    readings = iter([5, 9, 2, 8, 4, 7])
    assert timing.fastest(dict.fromkeys("ab", readings.__next__), 0) == {"a": 2, "b": 7}


@needs_memory_readings
def test_memory_that_is_freed_again_still_counts():
    allocate_and_free = partial(exec, f"b'x' * {8 * MIB}", {})
    assert 7 * MIB < in_fresh_process(partial(peak_growth, allocate_and_free)) < 9 * MIB


@needs_memory_readings
def test_plan_case_reports_time_and_memory():
    rows = list(plan_rows.rows("plan", SETTINGS, 1_000_000))
    assert len(rows) == 4
    assert all(row.figure.value > 0 for row in rows)


def test_a_sweep_is_seeded_and_reports_its_worst_cases(monkeypatch):
    assert list(draw_problems(5, 25, 40)) == list(draw_problems(5, 25, 40))
    monkeypatch.setattr(sweep_rows, "LEAST_DENSE_FLOP", 0)
    rows = list(sweep_rows.rows("sweep", SETTINGS, tokens=40, seed=5, count=25))
    assert [row.stage for row in rows if row.against == "FMA peak"] == ["forward", "back"]
    worst = [row.figure.value for row in rows if row.stage == "both" and "." in row.case]
    assert worst
    assert worst == sorted(worst)
    assert [row.stage for row in rows if row.against == "cases slower"] == ["forward", "both"]


def test_named_case_and_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plots, "RANDOM_SHAPE", (1, 1, 128, 16))
    monkeypatch.setattr(plots, "PERCENTS", (0.1, 100))
    picture = tmp_path / "density.png"
    assert main(["bench", "tiny", "--seconds", "0", "--density-plot", str(picture)]) == 0
    assert "of 1 targets met" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_chart(tmp_path):
    picture = tmp_path / "chart.svg"
    assert main(["bench", "whisper", "--seconds", "0", "--chart", str(picture)]) == 0
    assert "whisper: a float" in picture.read_text()


def test_list_needs_no_pytorch(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", "--list"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == list(CASES)


def test_a_group_stands_for_its_cases(capsys):
    assert main(["bench", "--list", "tiny", "jax"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == ["tiny", "jax-packed", "jax-window"]


@pytest.mark.parametrize(
    "name", ["gpu-whisper", "gpu-packed-8k", "gpu-window-32k-bool", "gpu-decode"]
)
def test_gpu_cases_hold_together_on_a_cpu(name):
    rows = small_rows(name)
    assert [row.stage for row in rows if row.kernel] == list(shrunk(name).passes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_cases_need_one(capsys):
    assert main(["bench", "gpu"]) == 1
    assert "need a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "missing", "message"),
    [
        (["dens"], None, "no case 'dens'"),
        (["--threads", "0"], None, "--threads is 0"),
        (["--seconds", "nan"], None, "--seconds is nan"),
        (["--density-plot", "plot.txt"], None, "density.png"),
        (["--density-plot", "no/such/folder/plot.png"], None, "writable folder"),
        ([], "torch", "maskwise[torch]"),
        (["--density-plot", "plot.png"], "matplotlib", "maskwise[plot]"),
    ],
)
def test_mistakes_get_one_line(arguments, missing, message, monkeypatch, capsys):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
