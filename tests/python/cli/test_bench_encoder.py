"""The encoder's benchmark runs each kind of case, and times only engines that agree."""

import pytest
import torch

from hub import skip_without
from maskwise._cli.bench import encoder_peers, encoder_rows, engine_rows, timing
from maskwise._cli.bench.cases import CASES
from maskwise._cli.bench.encoder_peers import FAST_PATH, PEERS, SDPA
from maskwise._cli.bench.table import Settings
from maskwise._cli.errors import CommandError, is_installed

SETTINGS = Settings("float32", torch.get_num_threads(), seconds=0)
TINY = {"model_type": "bert", "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def _one_round_and_no_exports(monkeypatch):
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)
    monkeypatch.setattr(encoder_peers, "is_installed", lambda name: False)
    encoder_rows._engines.cache_clear()


def _figures(name):
    rows = encoder_rows.rows(name, SETTINGS, **CASES[name].options | {"model": TINY})
    return {row.against: row.figure for row in rows}


@pytest.mark.parametrize("name", ["minilm-one", "minilm-batch", "minilm-sorted", "minilm-full"])
def test_an_engine_that_is_not_installed_has_no_reading(name):
    figures = _figures(name)
    assert list(figures) == list(PEERS)
    assert [peer for peer, figure in figures.items() if figure] == [SDPA, FAST_PATH]


@pytest.mark.parametrize("name", ["qwen3", "t5"])
def test_a_newer_family_has_one_peer(name):
    tiny = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "d_ff": 16}
    options = CASES[name].options | {"model": CASES[name].options["model"] | tiny}
    [row] = encoder_rows.rows(name, SETTINGS, **options)
    assert (row.against, row.figure.at_least) == (SDPA, 3)


def test_the_engines_case_reports_agreement_and_names_missing_peers(monkeypatch):
    skip_without(CASES["minilm"].options["model"])
    monkeypatch.setattr(engine_rows, "is_installed", lambda name: False)
    monkeypatch.setattr(engine_rows, "_TEXTS", 8)
    rows = list(engine_rows.rows("minilm", SETTINGS, **CASES["minilm"].options))
    assert [row.figure.is_met for row in rows if row.figure] == [True, True]
    assert {row.against for row in rows if not row.figure} == set(engine_rows.PEERS)


def test_training_has_one_peer():
    assert {peer: x.at_least for peer, x in _figures("minilm-train").items()} == {SDPA: 2.2}


@pytest.mark.gpu
def test_a_gpu_case_has_a_reading():
    assert _figures("roberta-gpu")[SDPA].value > 0


@pytest.mark.skipif(
    not all(map(is_installed, ("onnx", "onnxruntime", "openvino"))),
    reason="needs the dependency group 'peers'",
)
def test_exported_engines_agree(monkeypatch):
    monkeypatch.setattr(encoder_peers, "is_installed", is_installed)
    assert all(_figures("minilm-batch").values())


def test_differing_outputs_are_not_timed(monkeypatch):
    def noise(model):
        return lambda ids, mask: torch.randn(*ids.shape, 24)

    monkeypatch.setattr(encoder_peers, "_fast_path", noise)
    with pytest.raises(CommandError, match="those of fast path differ"):
        _figures("minilm-one")
