"""Masks that list each query's keys, as top-k and graph attention do."""

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import check, explain, make_call, normal, path
from mask_specs import Causal, Dense, Documents, Padding, Select, Window

pytestmark = pytest.mark.usefixtures("isa")

SHAPE = (2, 4, 33, 120, 8)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def indices(*shape, low=-20, high=120):
    return np.random.default_rng(0).integers(low, high, shape)


@pytest.mark.parametrize(
    "rows", [(33,), (1,), (4, 33), (1, 33), (2, 1, 33), (1, 4, 33), (2, 4, 33), (2, 1, 1)], ids=str
)
@pytest.mark.parametrize("count", [0, 1, 5, 500])
def test_leading_axes_broadcast(rows, count):
    check(make_call(SHAPE, Select(indices(*rows, count)), key_heads=2, dropout=0.2))


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["np", "torch"])
def test_any_integer_width(name, convert):
    listed = indices(33, 6, low=0).astype(name)
    listed[::2, 2] = np.iinfo(name).min
    check(make_call(SHAPE, Select(convert(listed))))


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(np.ndarray.tolist, id="list"),
        pytest.param(np.asfortranarray, id="transposed"),
        pytest.param(lambda x: x[::-1, ::-2], id="reversed"),
        pytest.param(lambda x: x.astype(">i4"), id="swapped"),
        pytest.param(lambda x: torch.tensor(x).expand(2, 4, 33, 6), id="expanded"),
        pytest.param(lambda x: torch.tensor(x[:, :1]).expand(33, 6), id="one key expanded"),
    ],
)
def test_any_arrangement_in_memory(form):
    check(make_call(SHAPE, Select(form(indices(33, 6)))))


def test_a_repeat_counts_once_and_a_blank_not_at_all():
    call = make_call((1, 1, 2, 5, 8), Select([[3, 3, -1, 1, 3], [-1, -2, -5, -1, -9]]), scale=0.0)
    out = check(call)["out"][0, 0]
    torch.testing.assert_close(out[0], call.v[0, 0, [1, 3]].mean(0))
    assert not out[1].any()
    assert explain(call).visible == pytest.approx(2 / 10)


def test_top_k_attention_runs_on_the_row_kernel():
    call = make_call((1, 2, 64, 2000, 32))
    call.mask = Select((call.q @ call.k.mT).topk(3).indices)
    assert path(call) == "sparse"
    check(call)


def test_indices_count_in_the_whole_array_under_any_operator():
    listed = Select(indices(2, 1, 33, 30))
    documents = Documents(np.arange(33) // 12, np.arange(120) // 40)
    for mask in (
        listed & documents & Causal("bottom_right"),
        listed | Window(3, 3),
        ~listed & Padding([100, 7]),
        listed & Select(indices(4, 33, 50)),
        listed | Select(indices(1, 3)),
        listed & Dense(normal(33, 120)),
    ):
        check(make_call(SHAPE, mask))


def test_indices_changed_in_place_are_read_anew_but_not_by_a_plan():
    x, listed = normal(1, 1, 4, 8), torch.zeros(4, 1, dtype=torch.int64)
    mask = mw.select(listed)
    plan = mw.plan(mask, x, x)
    mw.attention(x, x, x, mask)
    listed += 2
    torch.testing.assert_close(mw.attention(x, x, x, mask), x[:, :, [2] * 4])
    torch.testing.assert_close(mw.attention(x, x, x, plan), x[:, :, [0] * 4])


@pytest.mark.parametrize(
    ("value", "dtype"), [(120, "int8"), (2**32 + 1, "int64"), (2**63 - 1, "uint64")]
)
def test_an_index_out_of_range_is_named(value, dtype):
    call, listed = make_call(SHAPE), np.zeros((4, 33, 6), dtype)
    listed[3, 17, 5] = value
    with pytest.raises(ValueError, match=rf"(?s)indices\[3, 17, 5\] is {value}\b.*1(19|20)"):
        mw.attention(call.q, call.k, call.v, mw.select(listed))


def test_the_largest_unsigned_index_is_no_blank():
    call = make_call(SHAPE)
    with pytest.raises(ValueError, match=r"indices\[0, 0\]"):
        mw.attention(call.q, call.k, call.v, mw.select(np.full((33, 1), 2**64 - 1, np.uint64)))


@pytest.mark.parametrize("shape", [(), (32, 6), (3, 33, 6), (3, 4, 33, 6), (1, 2, 4, 33, 6)])
def test_a_shape_that_does_not_fit(shape):
    call = make_call(SHAPE)
    with pytest.raises(ValueError, match=r"indices has .*(shape|axes)"):
        mw.attention(call.q, call.k, call.v, mw.select(np.zeros(shape, int)))


@pytest.mark.parametrize("listed", [np.zeros((33, 2)), torch.ones(33, 120) > 0, None])
def test_indices_that_are_not_integers(listed):
    call = make_call(SHAPE)
    with pytest.raises((TypeError, ValueError), match=r"indices.*expected integers"):
        mw.attention(call.q, call.k, call.v, mw.select(listed))
