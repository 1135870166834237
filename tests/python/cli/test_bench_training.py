"""The training benchmark compares outputs first, and reports speed and memory."""

import pytest
import torch

import maskwise as mw
from maskwise._cli.bench import timing, training_rows
from maskwise._cli.bench.cases import CASES, GROUPS
from maskwise._cli.bench.memory import can_measure_memory
from maskwise._cli.bench.table import Settings
from maskwise._cli.errors import CommandError

SETTINGS = Settings("float32", torch.get_num_threads(), seconds=0)
SMALL = CASES["train-llama"].options["model"], [40, 3, 21]


def test_the_cases_have_their_stated_sizes():
    assert [sum(case.options["lengths"]) for case in GROUPS["training"]] == [1024, 8192]


@pytest.mark.skipif(not can_measure_memory(), reason="needs Linux's /proc")
def test_both_peers_get_a_speed_and_a_memory_row(monkeypatch):
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(training_rows, "in_fresh_process", lambda measure: measure() + 1)
    rows = training_rows.rows("small", SETTINGS, *SMALL, target=1.15)
    assert [(row.stage, row.against, row.figure.target) for row in rows] == [
        ("token/s", "SDPA, packed", ">=1.15x"),
        ("token/s", "SDPA, padded", ""),
        ("memory", "SDPA, packed", ""),
        ("memory", "SDPA, padded", ""),
    ]


@torch.no_grad()
def test_the_contenders_compute_one_loss():
    training = training_rows.Training(*SMALL, "float32")
    ours, *others = (training.forward(name)[0] for name in training_rows.CONTENDERS)
    torch.testing.assert_close(others, [ours, ours])


def test_a_leak_is_not_timed(monkeypatch):
    monkeypatch.setattr("maskwise.transformers._structure.documents", lambda *ids: mw.causal())
    with pytest.raises(CommandError, match="SDPA differ"):
        list(training_rows.rows("small", SETTINGS, *SMALL, target=1.15))
