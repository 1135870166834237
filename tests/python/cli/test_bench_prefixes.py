"""The benchmarks of shared prefixes compare results first, and hold each case to its saving."""

import pytest
import torch

import maskwise as mw
from maskwise._cli.bench import prefix_rows, timing, trie_rows, trl_rows
from maskwise._cli.bench.cases import CASES
from maskwise._cli.bench.table import Settings
from maskwise._cli.errors import CommandError

SETTINGS = Settings("float32", torch.get_num_threads(), seconds=0)
SMALL = CASES["prefix-8"].options["model"] | {"vocab_size": 64, "hidden_size": 48}


def test_a_step_is_held_to_its_saving(monkeypatch):
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(prefix_rows, "in_fresh_process", lambda measure: measure() + 1)
    time, memory = prefix_rows.rows("small", SETTINGS, SMALL, 30, [4, 6])
    assert (time.against, time.figure.target, memory.stage) == ("SDPA", ">=1.75x", "memory")
    time = next(prefix_rows.rows("small", SETTINGS, SMALL, 0, [9, 9]))
    assert (time.against, time.figure.target) == ("ours, enabled", "<=1.03x")


def test_a_wrong_tree_is_not_timed(monkeypatch):
    monkeypatch.setattr("maskwise.transformers._sharing._methods.tree", lambda _: mw.causal())
    with pytest.raises(CommandError, match="differ"):
        list(prefix_rows.rows("small", SETTINGS, SMALL, 30, [4, 6]))


def test_the_search_has_its_target():
    (row,) = trie_rows.rows("small", SETTINGS, SMALL, 16, 40)
    assert row.figure.target == "<=5.0 ms"
    assert row.figure.value > 0


def test_a_trainer_is_timed():
    (row,) = trl_rows.rows("small", SETTINGS, SMALL, "GRPO", 12, [2, 3])
    assert (row.stage, row.against) == ("step", "SDPA")
    assert row.figure.value > 0
