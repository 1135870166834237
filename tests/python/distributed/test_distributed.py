"""ContextParallel on two, three and four gloo ranks, against plain float64 math."""

import pickle
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskwise as mw
import rank_jobs as jobs
from call_strategies import calls, shapes
from calls import DTYPES, make_call, normal, threads
from effort import examples
from mask_specs import Causal, Dense, Documents, Padding, Predicate, Prefix, Select, Sparse, Window
from maskwise._cli.bench.ranks import start_ranks
from oracle import Oracle

LENGTH = 203
SHAPE = (2, 4, LENGTH, LENGTH, 8)
EXAMPLES = Path(__file__).parents[3] / "examples"

on_each_size = pytest.mark.parametrize("size", [2, 3, 4])

_rng = np.random.default_rng(0)
_pairs = _rng.random((LENGTH, LENGTH))
_listed = np.where(_pairs < 0.1, _pairs * 20 + 1, 0)
MASKS = {
    "none": None,
    "causal": Causal(),
    "packed": Documents(np.repeat([0, 1, 2, 3, 4, -1], [9, 101, 30, 1, 55, 7])) & Causal(),
    "scattered documents": Documents(_rng.integers(-1, 5, (2, LENGTH))),
    "window": Window(20, 3),
    "sink tokens": Window(9, 0) | (Prefix(4) & Causal()),
    "sparse": Dense(_pairs < 0.02),
    "indices by head": Select(_rng.integers(-9, LENGTH, (4, LENGTH, 3))),
    "float": Dense(np.where(_pairs < 0.7, _pairs, -np.inf)),
    "sparse floats": Sparse(np.where(_listed, _listed, -np.inf), torch.tensor(_listed).to_sparse()),
    "nothing visible": Padding([0, 0]),
}


@pytest.fixture(scope="module")
def ranks():
    with start_ranks(jobs.RANKS, jobs.TIMEOUT) as started:
        yield started


@pytest.fixture(scope="module")
def run(ranks):
    def run(job, size, *arguments):
        answers = ranks.run(job, size, pickle.dumps(arguments))
        return [pickle.loads(answer) for answer in answers[-size:]]

    return run


def check(run, size, call, whole_bias=False):
    """Joins the ranks' results, compares them with the oracle, and returns what explain said."""
    parts, tokens, reports = zip(*run(jobs.attend, size, call, whole_bias), strict=True)
    order = torch.cat(tokens).argsort()
    results = {
        name: torch.cat([part[name] for part in parts], 2)[:, :, order]
        if name in ("out", "lse")
        else sum(part[name].double() for part in parts)
        for name in parts[0]
    }
    assert results["out"].dtype == call.dtype
    with threads(1):
        Oracle(call).check(results)
    assert len(set(reports)) == 1
    return reports[0]


@on_each_size
@pytest.mark.parametrize("name", MASKS)
def test_masks(run, size, name):
    check(run, size, make_call(SHAPE, MASKS[name], key_heads=2, dropout=0.3, seed=5))


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_options_through_stages(run, dtype):
    options = {"bias": normal(4, LENGTH, LENGTH), "sinks": normal(4), "softcap": 3.0, "scale": 0.2}
    options |= {"dropout": 0.2, "lse_gradient": normal(*SHAPE[:3], dtype=torch.float64)}
    options["lse_gradient"] = options["lse_gradient"].to(torch.promote_types(dtype, torch.float32))
    call = make_call(SHAPE, Causal(), dtype=dtype, value_size=5, layout="bshd", **options)
    assert check(run, 4, call).stages == 6


@examples(100)
@given(st.data(), st.sampled_from([3, 2, 4]), st.booleans())
def test_any_call(run, data, size, whole_bias):
    length = st.just(data.draw(st.integers(0, 9) | st.integers(10, 150)))
    call = data.draw(calls(shapes(length, length, 40_000), head_sizes=st.sampled_from([8, 1, 17])))
    check(run, size, call, whole_bias)


@on_each_size
def test_a_rank_with_no_work(run, size):
    one_query = Dense((np.arange(LENGTH) == 77)[:, None])
    assert 0 in check(run, size, make_call(SHAPE, one_query)).pairs


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_rank_with_no_tokens(run, length):
    call = make_call((1, 2, length, length, 4), bias=normal(length, length), sinks=normal(2))
    assert 0 in check(run, 4, call).tokens


def test_predicate_of_batch_and_head(run):
    check(run, 3, make_call(SHAPE, Predicate(jobs.by_batch_and_head)))


@pytest.mark.parametrize("bias_shape", [(40, 40), (2, 1, 40), (40, 1), ()])
def test_bias_gradient_when_a_stage_brings_one_key(run, bias_shape):
    options = {"bias": normal(*bias_shape), "sinks": normal(2), "lse_gradient": normal(1, 2, 40)}
    call = make_call((1, 2, 40, 40, 4), Window(1, 0), dropout=0.3, **options)
    assert max(check(run, 2, call).received_bytes) == 2 * 8 * 128 * 2


@pytest.mark.parametrize("level", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("given_as", ["bias", "mask"])
def test_a_row_of_one_huge_value_is_the_mean_over_all_ranks(run, level, given_as):
    array = torch.zeros(30, 30)
    array[11] = array[20, 5:] = level
    fields = {"bias": array} if given_as == "bias" else {"mask": Dense(array)}
    check(run, 3, make_call((1, 2, 30, 30, 4), **fields))


def test_nan_reaches_only_the_rows_that_see_it(run):
    ids = np.repeat([0, -1, 1], [40, 9, 11])
    call = make_call((1, 2, 60, 60, 4), Documents(ids) & Causal(), sinks=normal(2))
    for x in (call.q, call.k, call.v, call.out_gradient):
        x[:, :, ids < 0] = torch.nan
    check(run, 3, call)
    call.v[0, 0, 20] = torch.nan
    check(run, 3, call)


@on_each_size
@pytest.mark.parametrize("length", [1, 10])
def test_unshard_undoes_shard(run, size, length):
    numbers = torch.arange(2 * length * 3).reshape(2, length, 3)
    dtypes = (torch.int64, torch.int16, torch.bool, torch.bfloat16, torch.complex64)
    arrays = [*map(numbers.to, dtypes), numbers.numpy(), numbers.tolist(), numbers[:0]]
    for returned in run(jobs.round_trip, size, arrays, -2):
        torch.testing.assert_close(returned, list(map(torch.as_tensor, arrays)), rtol=0, atol=0)


def test_unshard_sums_the_gradients_of_all_ranks(run):
    for gradient in run(jobs.unshard_gradient, 3, 10):
        assert gradient.tolist() == [list(range(0, 60, 6))] * 2


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_without_a_seed_follows_the_first_ranks_generator(run, checkpointed):
    inputs = [normal(1, 2, 50, 4, dtype=torch.float64, seed=n).requires_grad_() for n in range(3)]
    torch.manual_seed(0)
    wanted = []
    for _ in range(2):
        out = mw.attention(*inputs, mw.causal(), dropout=0.5)
        wanted += [out, *torch.autograd.grad(out.square().sum(), inputs)]
    for results in run(jobs.drawn_dropout, 3, 50, checkpointed):
        torch.testing.assert_close(results, wanted, rtol=0, atol=1e-12)


def test_inference_autocast_and_compile(run):
    wanted = mw.attention(*(normal(1, 2, 50, 4, seed=n) for n in range(3)), mw.window(9, 0))
    for results in run(jobs.in_modes, 2, 50):
        torch.testing.assert_close(results["inference"], wanted)
        torch.testing.assert_close(results["compiled"], wanted)
        torch.testing.assert_close(results["autocast"], wanted.bfloat16(), rtol=0, atol=0.03)


@pytest.mark.parametrize("name", ["causal", "packed", "window", "sparse", "nothing visible"])
def test_explain_counts_the_bytes_that_travel(run, name):
    mask = MASKS[name].build() if name != "nothing visible" else mw.padding([0])
    for rank, seen in enumerate(run(jobs.watched, 4, mask, LENGTH)):
        forward, backward = seen["received"]
        report = seen["report"]
        assert sum(forward) == report.received_bytes[rank]
        assert sum(backward) == report.received_bytes[rank] + report.sent_bytes[rank]
        assert len(forward) == 2 * report.stages


@on_each_size
def test_a_rank_that_sees_all_keys_holds_a_few_shares(run, size):
    """In tensors of its share. On four ranks, gathering k and v would take 9, and backward 17."""
    for seen in run(jobs.watched, size, None, 600):
        forward, backward = (peak / seen["share"] for peak in seen["peaks"])
        assert 1 < forward < 5.5
        assert 3 < backward < 10.5
        assert seen["saved"] < 4.1 * seen["share"]  # q, k, v, the output, and two numbers a row.


def test_keys_travel_while_kernels_run(run):
    for events in run(jobs.order_of_events, 2):
        steps = [{"start": 1, "wait": -1, "kernel": 0}[event] for event in events]
        under_way = np.cumsum(steps)[np.equal(steps, 0)]
        # k and v of the next stage; in backward, also the gradients of the stage before.
        assert under_way.tolist() == [2, 2, 0, 2, 2, 2]


def assert_all_fail(answers, *phrases):
    for error, group_still_works in answers:
        assert error is not None
        assert all(phrase in error for phrase in phrases), error
        assert group_still_works


@pytest.mark.parametrize(
    ("usual", "last_ranks", "phrase"),
    [
        ((mw.causal(), 30), (mw.causal(), 31), "length: rank 0 has 30, and rank 2 has 31"),
        ((mw.causal(), 30), (mw.window(28, 0), 30), "disagree about the mask"),
        ((np.ones((9, 9)) / 2, 9), (np.ones((9, 9)) / 4, 9), "disagree about the mask"),
        ((mw.causal(), 30), (mw.ragged([0, 31]), 30), "offsets"),
        ((mw.causal(), 30), (mw.causal(), "30"), "length is '30'"),
    ],
)
def test_ranks_that_disagree_about_the_mask_all_fail(run, usual, last_ranks, phrase):
    assert_all_fail(run(jobs.construct, 3, usual, last_ranks), phrase)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("heads", "q: rank 0 has torch.float64 [1, 2, *, 4]"),
        ("value size", "disagree about v"),
        ("dtype", "rank 2 has torch.float32"),
        ("tokens", "k has shape (1, 2, 9, 4), with 9 tokens along dim 2; expected 10"),
        ("axes", "expects 4 axes"),
        ("numpy", "q is a ndarray"),
        ("no gradient", "needs a gradient"),
        ("dropout", "dropout: rank 0 has 0.1, and rank 2 has 0.2"),
        ("seed", "disagree about seed"),
        ("option", "no option 'mask'"),
        ("bias", "[B, H, 10, 30]"),
        ("sinks", "expected (2,) floats"),
        ("device", "k is on meta"),
        ("unshard", "rank 0 has attention, and rank 2 has unshard"),
    ],
)
def test_one_ranks_mistake_fails_all(run, name, phrase):
    assert_all_fail(run(jobs.make_mistake, 3, name, False), phrase)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("mixed dtypes", "expected one dtype"),
        ("range", "dropout is 2"),
        ("bias heads", "bias has shape (3, 1, 1)"),
        ("batch", "q has batch size 3"),
        ("unshard tokens", "expected 10, this rank's share"),
        ("shard tokens", "expected 30, the whole sequence"),
        ("shard dim", "no dim 4"),
    ],
)
def test_a_common_mistake_leaves_the_group_usable(run, name, phrase):
    assert_all_fail(run(jobs.make_mistake, 3, name, True), "ValueError", phrase)


@pytest.mark.parametrize(
    ("what", "phrase"), [("object", "the mask"), ("backward", "the backward pass of attention")]
)
def test_ranks_that_fall_out_of_step_all_fail(run, what, phrase):
    assert_all_fail(run(jobs.mix_up, 3, what), phrase)


@pytest.mark.parametrize("ranks_per_row", [4, 2])
def test_the_example_trains_as_one_process_would(run, monkeypatch, ranks_per_row):
    monkeypatch.syspath_prepend(EXAMPLES)
    import context_parallel as example

    model = example.make_model("eager").double()
    rows = example.make_rows(700, jobs.RANKS // ranks_per_row)
    documents = [torch.tensor(document) for row in rows for document in row]
    losses = [
        -model(x[None]).logits[0].log_softmax(-1)[range(len(x) - 1), x[1:]] for x in documents
    ]
    loss = torch.cat(losses).mean()
    wanted = torch.autograd.grad(loss, list(model.parameters()))
    for (first, second), gradients in run(jobs.train_example, 4, str(EXAMPLES), ranks_per_row):
        assert first == pytest.approx(loss.item(), abs=1e-6)
        assert second < first
        # Transformers' norms and rotations round to float32.
        torch.testing.assert_close(gradients, list(wanted), rtol=0, atol=1e-5)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_a_model_shares_prefixes_on_each_rank(run, wrapper):
    answers = run(jobs.share_prefixes_in_parallel, 2, wrapper)
    assert [saved for _, _, saved in answers] == [32, 0]
    for found, wanted, _ in answers:
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


def test_a_lost_rank_fails_the_others(ranks):
    """This comes last, because it ends one of the processes that the tests share."""
    *errors, _ = ranks.run(jobs.lose_a_rank, "stalls", 3)
    assert all(errors)

    *others, dead = (process.submit(jobs.lose_a_rank, "dies", 3) for process in ranks.processes)
    assert all(other.result() for other in others)
    assert isinstance(dead.exception(), BrokenProcessPool)
