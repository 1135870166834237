"""A bad argument raises an error that names it, and the next call works."""

import math

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import maskwise as mw

B, H, LQ, LK, D = 2, 4, 5, 7, 8


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def inputs(convert=np.asarray, **changes):
    arguments = {"q": ones(B, H, LQ, D), "k": ones(B, H, LK, D), "v": ones(B, H, LK, D)} | changes
    return {name: convert(x) if type(x) is np.ndarray else x for name, x in arguments.items()}


def assert_refused(message, convert=np.asarray, **changes):
    with pytest.raises((ValueError, TypeError), match=message):
        mw.attention(**inputs(convert, **changes))
    np.testing.assert_allclose(np.asarray(mw.attention(**inputs(convert))), 1, rtol=1e-6)


BAD_ARGUMENTS = {
    r"q has shape \(5, 8\).*expects 4 axes": {"q": ones(LQ, D)},
    r"q has shape \(\)": {"q": ones()},
    r"k has shape \(4, 7, 8\).*expects 4 axes": {"k": ones(H, LK, D)},
    r"\bv has .*5 axes|\bv has shape \(1, 2, 4, 7, 8\)": {"v": ones(1, B, H, LK, D)},
    "'thd' expects 3 axes": {"layout": "thd"},
    "k has head size 9 but q has 8": {"k": ones(B, H, LK, 9)},
    "v has 6 tokens but k has 7": {"v": ones(B, H, 6, D)},
    "v has 2 heads but k has 4": {"v": ones(B, 2, LK, D)},
    "k has 3 heads.*divide.*4": {"k": ones(B, 3, LK, D), "v": ones(B, 3, LK, D)},
    "k has 0 heads": {"k": ones(B, 0, LK, D), "v": ones(B, 0, LK, D)},
    "k has batch size 3 but q has 2": {"k": ones(3, H, LK, D)},
    "v has batch size 3 but q has 2": {"v": ones(3, H, LK, D)},
    "head size 4097.*4096": {"v": ones(B, H, LK, 4097)},
    "q has dtype int32; expected float32": {"q": ones(B, H, LQ, D, dtype=np.int32)},
    "q has dtype complex64; expected": {"q": ones(B, H, LQ, D, dtype=np.complex64)},
    "float32, float64 and float32; expected one dtype": {"k": ones(B, H, LK, D, dtype=float)},
    r"\bv (is )?a NoneType": {"v": None},
    "layout is 'hbsd'; expected": {"layout": "hbsd"},
    "scale is nan; expected a finite": {"scale": math.nan},
    "scale is inf; expected a finite": {"scale": math.inf},
    "scale is 'big'; expected a number": {"scale": "big"},
    "dropout is -0.1; expected.*0 to 1": {"dropout": -0.1},
    "dropout is 1.5; expected.*0 to 1": {"dropout": 1.5},
    "dropout is nan": {"dropout": math.nan},
    "dropout is None; expected a number": {"dropout": None},
    "seed is 1.5; expected an integer": {"dropout": 0.5, "seed": 1.5},
    "softcap is 0; expected a positive": {"softcap": 0},
    "softcap is -1; expected a positive": {"softcap": -1},
    "softcap is nan": {"softcap": math.nan},
    r"sinks has shape \(3,\); expected \(4,\)": {"sinks": ones(3)},
    "sinks has dtype int64": {"sinks": ones(H, dtype=np.int64)},
    r"bias has shape \(7, 5\).*broadcast to \(2, 4, 5, 7\)": {"bias": ones(LK, LQ)},
    "bias has dtype bool.*goes in mask": {"bias": ones(LQ, LK, dtype=bool)},
    r"(?s)mask has shape \(2, 7\).*\(2, 4, 5, 7\).*mask\[:, None, None, :\]": {"mask": ones(B, LK)},
    "mask has .*5 axes": {"mask": ones(1, 1, 1, 1, LK)},
    "mask has dtype complex64": {"mask": ones(LK, dtype=np.complex64)},
    "mask is a str; expected a Mask or an array": {"mask": "causal"},
    "mask is a function": {"mask": mw.causal},
}

BAD_MASKS = {
    r"offsets\[2\] is 2, below the 3": mw.ragged([0, 3, 2]),
    r"offsets\[1\] is 6; expected 0 to 5": mw.ragged([0, 6]),
    r"offsets\[0\] is -1": mw.ragged([-1, 5]),
    r"offsets\[1\] is \d{19,}": mw.ragged(np.array([0, 2**64 - 1], np.uint64)),
    r"key_offsets\[1\] is 8; expected 0 to 7": mw.ragged([0, 5], [0, 8]),
    r"key_offsets has shape \(2,\); expected 3": mw.ragged([0, 2, 5], [0, 7]),
    r"offsets has shape \(0,\)": mw.ragged([]),
    r"lengths\[1\] is 4; expected 0 to 3": mw.ragged([0, 2, 5], lengths=[2, 4]),
    r"key_lengths\[0\] is -1; expected 0 to 5": mw.ragged([0, 5], key_lengths=[-1]),
    r"lengths has shape \(2,\); expected 1": mw.ragged([0, 5], lengths=[1, 1]),
    r"key_lengths\[1\] is 8; expected 0 to 7": mw.padding([7, 8]),
    r"key_lengths\[0\] is -1; expected 0 to 7": mw.padding([-1, 7]),
    r"query_lengths\[1\] is 6; expected 0 to 5": mw.padding([7, 7], [5, 6]),
    r"key_lengths has shape \(3,\).*batch size is 2": mw.padding([1, 2, 3]),
    r"key_lengths has shape \(2, 7\).*None, None": mw.padding(ones(B, LK, dtype=int)),
    "key_lengths has dtype bool; expected integers": mw.padding([True, False]),
    r"ids has shape \(4,\).*5 queries": mw.documents([0] * 4),
    "7 keys.*key_ids": mw.documents([0] * LQ),
    r"key_ids has shape \(6,\).*7 keys": mw.documents([0] * LQ, [0] * 6),
    r"ids has shape \(3, 5\).*batch size is 2": mw.documents([[0] * LQ] * 3, [0] * LK),
    r"prefix: lengths\[1\] is -2": mw.prefix([1, -2]),
    r"key_lengths\[1\] is 9": mw.causal() | ~(mw.prefix(0) & mw.padding([7, 9])),
}

BAD_CONSTRUCTIONS = {
    "left is -1; expected 0 or more": lambda: mw.window(-1, 0),
    "right is -1; expected 0 or more": lambda: mw.window(0, -1),
    "left is 1.5; expected an integer": lambda: mw.window(1.5, 0),
    "align is 'left'; expected 'top_left' or 'bottom_right'": lambda: mw.causal("left"),
    "key_lengths has dtype float64; expected integers": lambda: mw.padding([1.0]),
    "ids has dtype torch.float32; expected integers": lambda: mw.documents(torch.ones(3)),
    "ids can't be read as an array": lambda: mw.documents([[0], [0, 1]]),
    "offsets is None": lambda: mw.ragged(None),
    "no truth value": lambda: mw.causal() and mw.prefix(1),
    "mask is a NoneType": lambda: mw.causal() & None,
}

each_framework = pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["np", "torch"])


@each_framework
@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument(message, convert):
    assert_refused(message, convert, **BAD_ARGUMENTS[message])


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("message", BAD_MASKS)
def test_a_mask_that_does_not_fit(message):
    assert_refused(message, mask=BAD_MASKS[message])
    with pytest.raises(ValueError, match=message):
        mw.plan(BAD_MASKS[message], inputs()["q"], inputs()["k"])


@pytest.mark.parametrize("message", BAD_CONSTRUCTIONS)
def test_a_bad_argument_of_a_constructor(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CONSTRUCTIONS[message]()


@pytest.mark.parametrize("name", ["k", "v", "mask", "bias", "sinks"])
def test_a_tensor_on_another_device(name):
    shape = {"k": (B, H, LK, D), "v": (B, H, LK, D), "sinks": (H,)}.get(name, (LK,))
    elsewhere = torch.ones(shape, device="meta")
    assert_refused(rf"\b{name} is on device 'meta'", torch.tensor, **{name: elsewhere})


def test_mixed_frameworks():
    assert_refused("k is a PyTorch tensor but q is not", k=torch.ones(B, H, LK, D))
    assert_refused("q is a PyTorch tensor, but k is a ndarray", q=torch.ones(B, H, LQ, D))


def test_a_masked_array():
    assert_refused("v is a NumPy masked array", v=np.ma.ones((B, H, LK, D), np.float32))


def test_too_many_tokens():
    keys = np.broadcast_to(np.float32(1), (B, H, 2**31, D))
    assert_refused(f"{2**31}.*past the limit", k=keys, v=keys)


def test_an_expression_nested_too_deeply():
    mask = mw.causal()
    for _ in range(2000):
        mask = ~(mask & mw.prefix(3))
    assert_refused("nested more than", mask=mask)


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("MASKWISE_ISA", "avx3")
    with pytest.raises(ValueError, match=r"MASKWISE_ISA.*avx3.*scalar"):
        mw.attention(**inputs())


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("q_shape", "v_shape"),
    [
        ((1, 1, 2**30 + 1, 4096), (1, 1, 2**30 + 1, 4096)),
        ((2**16, 2**16, 2, 4096), (1, 1, 2, 4096)),
        ((1, 1, 2**10, 1), (1, 1, 1, 2**40)),
        ((1, 1, 2**30 + 1, 0), (1, 1, 1, 4096)),
        ((1, 1, 2**10, 1), (1, 1, 0, 2**40)),
    ],
    ids=["tokens", "rows", "head size", "empty q", "empty v"],
)
def test_a_size_past_a_limit_is_refused_before_the_result_is_allocated(framework, q_shape, v_shape):
    """No machine has the memory for these results."""
    expand = np.broadcast_to if framework == "numpy" else torch.broadcast_to
    one = ones() if framework == "numpy" else torch.ones(())
    q, k, v = (expand(one, x) for x in (q_shape, (*v_shape[:3], q_shape[3]), v_shape))
    with pytest.raises(ValueError, match="past the limit"):
        mw.attention(q, k, v, return_lse=True)


WITHOUT_VALUES = {
    "head sizes": lambda new: {"k": new(B, H, LK, D + 1)},
    "tokens": lambda new: {"v": new(B, H, LK + 1, D)},
    "heads": lambda new: {"k": new(B, 3, LK, D), "v": new(B, 3, LK, D)},
    "dtypes": lambda new: {"v": new(B, H, LK, D).half()},
    "bias": lambda new: {"bias": new(LQ, LQ)},
    "sinks": lambda new: {"sinks": new(H + 1)},
    "dropout": lambda new: {"dropout": 1.5},
    "array": lambda new: {"mask": new(LK, LK) > 0},
    "ids": lambda new: {"mask": mw.documents(new(LQ + 1).long())},
    "listed lengths": lambda new: {"mask": mw.padding([1, LK + 1])},
}


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
@pytest.mark.parametrize("name", WITHOUT_VALUES)
def test_tensors_without_values_get_the_errors_of_real_ones(name, context):
    def error():
        arguments = inputs(lambda x: torch.ones(x.shape)) | WITHOUT_VALUES[name](torch.ones)
        with pytest.raises(ValueError, match=r"\d") as caught:
            mw.attention(**arguments)
        return str(caught.value)

    wanted = error()
    with context():
        assert error() == wanted


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_indices_without_values_are_taken_to_be_in_range(dtype):
    x, indices = (
        torch.ones(B, H, LQ, D, device="meta"),
        torch.ones(LQ, 2, dtype=dtype, device="meta"),
    )
    assert mw.attention(x, x, x, mw.select(indices)).shape == x.shape
