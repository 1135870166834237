"""Masks given as a function of batch row, head, query and key."""

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

import maskwise as mw
from calls import check, make_call, normal, run_numpy
from mask_specs import Causal, Dense, Documents, Predicate, Window
from oracle import Oracle

SHAPE = (2, 4, 37, 70, 8)
FUNCTIONS = {
    "causal": lambda b, h, i, j: j <= i,
    "band": lambda b, h, i, j: abs(i - j) < 5,
    "batch alone": lambda b, h, i, j: b == 1,
    "head alone": lambda b, h, i, j: h % 2 == 0,
    "query alone": lambda b, h, i, j: i % 3 > 0,
    "key alone": lambda b, h, i, j: j % 3 > 0,
    "all four": lambda b, h, i, j: (b + 2 * h + 3 * i + 5 * j) % 7 < 2,
    "one pair of one head": lambda b, h, i, j: (b == 1) & (h == 3) & (i == 36) & (j == 69),
    "nothing": lambda b, h, i, j: j < 0,
}
each_framework = pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["np", "torch"])


def attend(function, convert=torch.tensor):
    x = convert(normal(2, 3, 5, 8).numpy())
    return mw.attention(x, x, x, mw.predicate(function))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_of_any_of_the_indices(function):
    call = make_call(SHAPE, Predicate(function), key_heads=2, dropout=0.2)
    check(call)
    Oracle(call).check(run_numpy(call))


@each_framework
def test_a_mask_too_large_for_one_strip(convert):
    def function(b, h, i, j):
        return (j <= i) & ((i // 700 + j) % (b + h + 2) == 0)

    shape = (2, 2, 2100, 2050)
    q, k = (convert(np.zeros((2, 2, tokens, 1), np.float32)) for tokens in shape[2:])
    found = mw.plan(mw.predicate(function), q, k).to_dense()
    assert np.array_equal(found, function(*np.indices(shape, sparse=True)))


@each_framework
def test_a_dependence_on_the_head_that_starts_late(convert):
    def function(b, h, i, j):
        return (j <= i) & ((i < 2999) | (h == 0))

    x = convert(np.zeros((1, 2, 3000, 1), np.float32))
    found = mw.plan(mw.predicate(function), x, x).to_dense()
    assert found[0, :, -1].sum(-1).tolist() == [3000, 0]


def test_flex_attention_mask_mods_work_as_they_are():
    ids = torch.tensor(np.random.default_rng(0).integers(0, 3, (2, 70)))
    reach = torch.tensor([1, 5, 20, 0])
    mods = [
        lambda b, h, i, j: ids[b][i] == ids[b][j],
        lambda b, h, i, j: ids[b, i] == ids[b, j],
        lambda b, h, i, j: torch.where(
            i > 9, (i - j).abs() <= reach[h], j.new_ones((), dtype=bool)
        ),
        lambda b, h, i, j: torch.stack([i > 3, j > 5]).all(),
        flex_attention.noop_mask,
    ]
    mods += [flex_attention.and_masks(*mods[:3]), flex_attention.or_masks(*mods[1:3])]
    for mod in mods:
        call = make_call(SHAPE, Dense(flex_attention.create_mask(mod, *SHAPE[:4], device="cpu")))
        out = mw.attention(call.q, call.k, call.v, mw.predicate(mod))
        Oracle(call).check({"out": out})


@each_framework
def test_the_indices_are_integers_of_the_inputs_framework(convert):
    def function(*indices):
        for index in indices:
            assert isinstance(index, type(convert(0)))
            assert "int" in str(index.dtype)
        return indices[2] - indices[3] < 0

    torch.testing.assert_close(attend(function, convert), attend(lambda b, h, i, j: i < j, convert))


@each_framework
def test_indices_are_wide_enough_to_multiply(convert):
    x = convert(np.zeros((1, 1, 100_000, 1), np.float32))
    plan = mw.plan(mw.predicate(lambda b, h, i, j: j * j > 50_000**2), x[:, :, :1], x)
    assert plan.to_dense().sum() == 49_999


def test_indices_count_in_the_whole_array_under_any_operator():
    first, second = Predicate(FUNCTIONS["all four"]), Predicate(FUNCTIONS["band"])
    documents = Documents(np.arange(37) // 12, np.arange(70) // 20)
    for mask in (second & documents & Causal(), first | Window(2, 2), ~first, first & ~second):
        check(make_call(SHAPE, mask))


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_every_layout(layout):
    check(make_call((1, *SHAPE[1:]), Predicate(FUNCTIONS["all four"]), layout=layout))


@pytest.mark.parametrize("axis", range(4))
def test_a_size_of_zero(axis):
    call = make_call((*SHAPE[:axis], 0, *SHAPE[axis + 1 :]), Predicate(FUNCTIONS["all four"]))
    check(call)
    Oracle(call).check(run_numpy(call))


def test_what_a_function_captured_is_read_anew_but_not_by_a_plan():
    x, chosen = normal(1, 1, 4, 8), torch.tensor(0)
    mask = mw.predicate(lambda b, h, i, j: j == chosen)
    plan = mw.plan(mask, x, x)
    mw.attention(x, x, x, mask)
    chosen += 2
    torch.testing.assert_close(mw.attention(x, x, x, mask), x[:, :, [2] * 4])
    torch.testing.assert_close(mw.attention(x, x, x, plan), x[:, :, [0] * 4])


@each_framework
def test_a_function_that_changes_its_indices_in_place(convert):
    def function(b, h, i, j):
        i += 1
        return j <= i

    x = convert(np.zeros((2, 2, 3000, 1), np.float32))
    found = mw.plan(mw.predicate(function), x, x).to_dense()
    assert (found == np.tri(3000, k=1, dtype=bool)).all()


@each_framework
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda b, h, i, j: (j <= i) * 1.0, id="floats"),
        pytest.param(lambda b, h, i, j: i - j, id="integers"),
        pytest.param(lambda b, h, i, j: None, id="None"),
        pytest.param(lambda b, h, i, j: "causal", id="str"),
        pytest.param(lambda b, h, i, j: (j <= i, j > 0), id="tuple"),
        pytest.param(lambda b, h, i, j: mw.causal(), id="Mask"),
    ],
)
def test_a_result_that_is_not_boolean(function, convert):
    with pytest.raises((TypeError, ValueError), match=r"(?s)predicate.*bool"):
        attend(function, convert)


@each_framework
@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 1, 1, 1, 1)])
def test_a_result_of_the_wrong_shape(convert, shape):
    with pytest.raises((TypeError, ValueError), match=r"(?s)predicate.*shape"):
        attend(lambda b, h, i, j: convert(np.ones(shape, bool)), convert)


@each_framework
def test_a_function_that_branches(convert):
    with pytest.raises(TypeError, match=r"predicate.*use &, \| and ~"):
        attend(lambda b, h, i, j: j <= i and j > 0, convert)


def test_a_numpy_table_read_with_tensor_indices():
    table = np.arange(100) // 2
    with pytest.raises(TypeError, match=r"predicate.*torch\.as_tensor"):
        attend(lambda b, h, i, j: table[i] == table[j], torch.tensor)


@pytest.mark.parametrize("function", [None, np.ones((5, 5), bool)])
def test_something_that_cannot_be_called(function):
    with pytest.raises(TypeError, match=r"predicate.*expected"):
        mw.predicate(function)


@each_framework
@pytest.mark.parametrize("kind", [KeyError, ValueError, RuntimeError, KeyboardInterrupt])
def test_an_exception_propagates_and_the_next_call_works(convert, kind):
    raised = kind("from the function")

    def function(b, h, i, j):
        raise raised

    with pytest.raises(kind) as caught:
        attend(function, convert)
    assert caught.value is raised
    assert np.isfinite(np.asarray(attend(FUNCTIONS["causal"], convert))).all()
