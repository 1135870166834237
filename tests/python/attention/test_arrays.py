"""The kinds of array that inputs, masks and indices may come in."""

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import DTYPES, LAYOUTS, explain, make_call, normal, run_numpy, to_numpy
from mask_specs import Causal, Dense
from oracle import Oracle

pytestmark = pytest.mark.usefixtures("isa")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
INDEX_FORMS = {
    "tuple": tuple,
    "reversed": lambda x: np.array(x[::-1])[::-1],
    "swapped": lambda x: swapped(np.array(x, np.int32)),
    "stepped tensor": lambda x: torch.tensor(x).repeat_interleave(2, -1)[..., ::2],
    **{f"numpy {name}": lambda x, name=name: np.array(x, name) for name in INTEGERS},
    **{
        f"torch {name}": lambda x, name=name: torch.tensor(x, dtype=getattr(torch, name))
        for name in INTEGERS
    },
}


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def field_of_a_record(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize("form", INDEX_FORMS.values(), ids=INDEX_FORMS)
def test_indices_of_any_type_mean_what_lists_do(form):
    def masks(x):
        return [
            mw.padding(x([127, 3]), x([100, 126])),
            mw.prefix(x([127, 0])),
            mw.documents(x([[0, 127, 5] * 50, [1] * 150]), x([127, 1] * 75)),
            mw.ragged(x([0, 9, 127]), x([1, 100, 120]), lengths=x([4, 99]), key_lengths=x([9, 20])),
        ]

    x = normal(2, 1, 150, 4)
    for mask, from_lists in zip(masks(form), masks(list), strict=True):
        assert torch.equal(mw.attention(x, x, x, mask), mw.attention(x, x, x, from_lists))


@pytest.mark.parametrize("name", INTEGERS)
def test_the_largest_value_of_each_width_is_not_negative(name):
    x = normal(1, 1, 6, 4)
    largest = np.array([np.iinfo(name).max], name)
    assert torch.equal(mw.attention(x, x, x, mw.prefix(largest)), mw.attention(x, x, x))


@pytest.mark.parametrize("name", INTEGERS)
def test_any_bit_of_an_integer_mask_shows_its_pair(name):
    rng, x = np.random.default_rng(0), normal(1, 1, 100, 4)
    shown = rng.random((100, 100)) < 0.5
    bits = rng.integers(0, np.iinfo(name).bits, shown.shape).astype(name)
    mask = shown.astype(name) << bits
    assert torch.equal(mw.attention(x, x, x, mask), mw.attention(x, x, x, shown))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("prepare", [np.asfortranarray, read_only, unaligned, field_of_a_record])
def test_numpy_inputs(dtype, layout, prepare):
    call = make_call((1, 2, 20, 30, 8), Causal(), dtype=dtype, layout=layout)
    call.bias, call.sinks = normal(20, 30, dtype=dtype), normal(2, dtype=dtype)
    Oracle(call).check(run_numpy(call, prepare))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_byte_swapped_numpy_inputs(dtype):
    mask = Dense(swapped(to_numpy(normal(20, 30, dtype=dtype))))
    call = make_call((1, 2, 20, 30, 8), mask, dtype=dtype, sinks=normal(2))
    Oracle(call).check(run_numpy(call, swapped))


@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_a_numpy_mask_with_negative_strides(dtype):
    mask = normal(40, 150).masked_fill(normal(40, 150, seed=8) > 0, -torch.inf)
    mask = to_numpy(mask.isfinite() if dtype == torch.bool else mask.to(dtype))[::-1, ::-1]
    call = make_call((1, 2, 40, 150, 8), Dense(mask))
    Oracle(call).check(run_numpy(call))


def test_an_array_on_either_side_of_an_operator():
    x, shown = normal(1, 1, 9, 4), normal(9, 9) > 0
    lower = torch.ones(9, 9, dtype=torch.bool).tril()
    for array in (shown, shown.numpy()):
        for mask, expected in [
            (array & mw.causal(), shown & lower),
            (mw.causal() & array, shown & lower),
            (array | mw.causal(), shown | lower),
            (mw.causal() | array, shown | lower),
        ]:
            torch.testing.assert_close(mw.attention(x, x, x, mask), mw.attention(x, x, x, expected))


@pytest.mark.cpu
def test_the_instruction_set_asked_for_is_the_one_that_runs(isa):
    assert explain(make_call((1, 1, 64, 64, 16))).kernel == f"cpu {isa} tiled"
