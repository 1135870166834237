"""How ContextParallel places tokens and counts traffic, with no process group running."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskwise as mw
from effort import examples
from mask_specs import evaluate
from mask_strategies import masks
from maskwise._cli.bench import placement_rows, ranks_rows, timing
from maskwise._cli.bench.patterns import web_documents
from maskwise._cli.bench.table import Settings
from maskwise.distributed import ContextParallel
from maskwise.distributed._placement import place
from processes import run_script

ONE_BYTE_EACH = {"key_heads": 1, "head_size": 1, "dtype": torch.uint8}


def placed(mask, length, ranks, **sizes):
    return place(ContextParallel(mask, length, **sizes)._whole.plan, length, ranks)


@examples(120)
@given(st.data(), st.integers(1, 120), st.integers(1, 9))
def test_explain_counts_what_the_mask_shows(data, length, ranks):
    shape = (2, 2, length, length)
    spec = data.draw(masks(shape))
    visible, _ = evaluate(spec, shape)
    shares = placed(spec.build(), length, ranks, batch=2, heads=2)
    assert sorted(np.concatenate(shares)) == list(range(length))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1

    report = ContextParallel(spec.build(), length, batch=2, heads=2).explain(ranks, **ONE_BYTE_EACH)
    needs = np.stack([visible[:, :, tokens].any((0, 1, 2)) for tokens in shares])
    for rank, tokens in enumerate(shares):
        needs[rank, tokens] = False
    token_bytes = 2 * 2  # A key and a value in each batch row.
    assert report.tokens == tuple(map(len, shares))
    assert report.pairs == tuple(visible[:, :, tokens].sum() for tokens in shares)
    assert report.received_bytes == tuple(token_bytes * needs.sum(1))
    assert report.sent_bytes == tuple(token_bytes * needs[:, tokens].sum() for tokens in shares)
    assert report.all_gather_bytes == token_bytes * length * (ranks - 1)


LENGTH = 100_003
UNEVEN = {
    "causal": mw.causal(),
    "prefix": mw.causal() | mw.prefix(LENGTH // 3),
    "half padding": mw.padding([LENGTH // 2], [LENGTH // 2]),
    "packed": web_documents(LENGTH, 500, 20_000),
    "one long document": mw.ragged([*range(0, 30_000, 100), 90_000, LENGTH]),
    "wide window": mw.window(LENGTH // 4, 0),
}


@pytest.mark.parametrize("ranks", [2, 3, 7, 16])
@pytest.mark.parametrize("name", UNEVEN)
def test_work_is_balanced_with_two_cuts_for_each_rank(name, ranks):
    assert ContextParallel(UNEVEN[name], LENGTH).explain(ranks).imbalance < 1.021
    pieces = sum(1 + (np.diff(tokens) > 1).sum() for tokens in placed(UNEVEN[name], LENGTH, ranks))
    assert pieces <= 2 * ranks - 1


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("order", ["contiguous", "interleaved", "shuffled"])
def test_documents_that_fit_a_rank_stay_whole(order, is_causal):
    ids = np.repeat(np.arange(12), 100)
    if order != "contiguous":
        ids = (
            np.arange(1200) % 12
            if order == "interleaved"
            else np.random.default_rng(0).permuted(ids)
        )
    mask = mw.documents(ids) & mw.causal() if is_causal else mw.documents(ids)
    report = ContextParallel(mask, 1200).explain(4)
    assert (report.imbalance, report.traffic, report.stages) == (1, 0, 0)


def test_cuts_move_to_the_ends_of_documents():
    mask = mw.ragged([0, 250, *range(750, 4000, 500), 4000]) & mw.window(9, 0)
    assert ContextParallel(mask, 4000).explain(2).traffic == 0


def test_a_window_moves_only_its_overlaps():
    report = ContextParallel(mw.window(50, 0), 80_000).explain(8, **ONE_BYTE_EACH)
    assert report.received_bytes == (0, *[2 * 50] * 7)


def test_a_million_tokens_on_8_and_64_ranks():
    verdicts = [row.figure.is_met for row in placement_rows.rows("million", None, 2**20)]
    assert verdicts.count(True) == 14
    assert False not in verdicts


def test_the_benchmark_compares_and_times_both_passes(monkeypatch):
    monkeypatch.setattr(timing, "FEWEST_ROUNDS", 1)
    rows = list(ranks_rows.rows("small", Settings("float32", 1, 0), 512))
    assert [row.stage for row in rows if row.figure.value > 0] == ["forward", "both"]


def test_the_printed_report():
    assert str(ContextParallel(mw.causal(), 4096).explain(2)).splitlines() == [
        "4,096 tokens on 2 ranks. The busiest has 1.000 times the mean work.",
        "A layer's forward pass moves 12.0 MiB in 2 stages, 75.0% of an all-gather.",
        "rank      tokens       visible pairs   of mean     receives        sends",
        "   0       2,048           4,195,328     1.000      4.0 MiB      8.0 MiB",
        "   1       2,048           4,195,328     1.000      8.0 MiB      4.0 MiB",
    ]


_plan = mw.plan(mw.causal(), *[np.zeros((1, 1, 8, 1))] * 2)


@pytest.mark.parametrize(
    ("mistake", "error", "phrase"),
    [
        (lambda: ContextParallel(None, -1), ValueError, "length is -1"),
        (lambda: ContextParallel(None, 8.0), TypeError, "length is 8.0"),
        (lambda: ContextParallel(None, 8, "gloo"), TypeError, "group is 'gloo'"),
        (lambda: ContextParallel(mw.documents([0] * 7), 8), ValueError, "ids"),
        (lambda: ContextParallel(_plan, 9), ValueError, r"a plan for \(1, 1, 9, 9\)"),
        (lambda: ContextParallel(torch.ones(8).requires_grad_(), 8), ValueError, "as bias"),
        (lambda: ContextParallel(mw.predicate(lambda b, h, i, j: j < h), 8), ValueError, "heads="),
        (lambda: ContextParallel(None, 8).explain(), ValueError, "number of ranks"),
        (lambda: ContextParallel(None, 8).explain(0), ValueError, "ranks is 0"),
        (lambda: ContextParallel(None, 8).explain(2, dtype="bf16"), TypeError, "dtype is 'bf16'"),
        (lambda: ContextParallel(None, 8).shard(range(8), 0), RuntimeError, "init_process_group"),
    ],
)
def test_mistakes(mistake, error, phrase):
    with pytest.raises(error, match=phrase):
        mistake()


def test_import_without_pytorch_names_the_extra():
    script = """
        import sys
        sys.modules["torch"] = None
        try:
            import maskwise.distributed
        except ImportError as error:
            print(error)
    """
    assert "maskwise[torch]" in run_script(script)
