"""Inputs that have broken other attention libraries. Shapes are (B, H, Lq, Lk, D)."""

import math
import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import maskwise as mw
from calls import DTYPES, assert_identical, check, explain, make_call, normal, run
from mask_specs import Blocks, Causal, Dense, Documents, Padding, Ragged, Select, Window

pytestmark = pytest.mark.usefixtures("isa")


def test_a_row_that_is_all_false():
    shown = torch.ones(6, 10, dtype=torch.bool)
    shown[-1] = False
    call = make_call((1, 2, 6, 10, 8), Dense(shown))
    results = check(call)
    assert not results["out"][:, :, -1].any()
    assert not results["dq"][:, :, -1].any()
    shorter = replace(call, q=call.q[:, :, :5], out_gradient=call.out_gradient[:, :, :5], mask=None)
    for name in ("dk", "dv"):
        assert_close(results[name], run(shorter)[name])


@pytest.mark.parametrize("value", [torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("keys", [10, 200])
def test_a_row_of_huge_negative_values_gives_the_mean(value, keys):
    mask, upstream = torch.zeros(6, keys), torch.zeros(1, 2, 6, 8)
    mask[3], upstream[:, :, 3] = value, 1
    call = make_call((1, 2, 6, keys, 8), Dense(mask), out_gradient=upstream)
    results = check(call)
    assert_close(results["out"][:, :, 3], call.v.mean(2))
    assert_close(results["dv"], torch.full_like(call.v, 1 / keys))


def test_padding_filled_with_nan():
    call = make_call((2, 2, 20, 20, 8), Padding([13, 5]))
    padded = (torch.arange(20) >= torch.tensor([[13], [5]]))[:, None, :, None]
    zeros, nans = (
        replace(call, k=call.k.masked_fill(padded, fill), v=call.v.masked_fill(padded, fill))
        for fill in (0, math.nan)
    )
    assert_close(run(nans), check(zeros))


def test_a_row_whose_first_tiles_are_all_hidden():
    i, j = np.indices((640, 640))
    mask = np.where((j <= i) & (j > i - 10), 0, -np.inf).astype(np.float32)
    check(make_call((1, 1, 640, 640, 4), Dense(mask)))


@pytest.mark.cpu  # Tensor cores round the weights, each by its tile's maximum.
def test_causal_documents_as_an_array_in_float16():
    shown = torch.block_diag(torch.ones(130, 130), torch.ones(126, 126)).tril().bool()
    call = make_call((1, 2, 256, 256, 16), Dense(shown), dtype=torch.float16)
    out = check(call)["out"]
    for part in (slice(0, 130), slice(130, 256)):
        alone = mw.attention(*(x[:, :, part] for x in (call.q, call.k, call.v)), mw.causal())
        assert_close(out[:, :, part], alone)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_huge_equal_scores(dtype):
    q, k = (torch.full((1, 1, tokens, 8), 1e4, dtype=dtype) for tokens in (4, 6))
    call = make_call((1, 1, 4, 6, 8), dtype=dtype, q=q, k=k, out_gradient=torch.ones_like(q))
    assert_close(run(call)["dv"], torch.full_like(k, 4 / 6))


@pytest.mark.parametrize("upstream", ["transposed", "stride 0"])
def test_views_act_as_contiguous_copies(upstream):
    views = {
        "q": normal(2, 40, 3, 4, 8)[:, :, 0].transpose(1, 2),
        "k": normal(2, 1, 40, 8, seed=1).expand(2, 4, 40, 8),
        "v": normal(2, 1, 40, 8, seed=2).expand(2, 4, 40, 8),
        "out_gradient": normal(2, 4, 8, 40, seed=3).mT,
    }
    if upstream == "stride 0":
        views["out_gradient"] = torch.ones(()).expand(2, 4, 40, 8)
    call = make_call((2, 4, 40, 40, 8), Causal(), **views)
    assert_close(check(call), run(replace(call, **{n: x.contiguous() for n, x in views.items()})))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_float32_mask_with_other_inputs(dtype):
    mask = normal(33, 50).masked_fill(normal(33, 50, seed=9) > 0.5, -math.inf)
    check(make_call((2, 2, 33, 50, 8), Dense(mask), dtype=dtype))


def spread_out(x, axis):
    """A copy whose last index on `axis` lies past 2**31 elements, in memory mostly untouched."""
    strides = list(x.stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) + x.numel()
    size = (strides[axis] * x.shape[axis]) * x.element_size()
    try:
        memory = mmap.mmap(-1, size)
    except OSError:
        pytest.skip("This machine won't lend that much address space.")
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v", "out_gradient", "bias", "mask"])
@pytest.mark.parametrize("density", [0.03, 0.8])
def test_offsets_past_two_to_the_31(name, axis, density):
    shown = torch.tensor(np.random.default_rng(0).random((2, 2, 20, 40)) < density)
    shown[..., -1, -1] = True
    bias = normal(2, 2, 20, 40, dtype=torch.float16)
    call = make_call((2, 2, 20, 40, 8), Dense(shown), dtype=torch.float16, bias=bias)
    if name == "mask":
        call.mask = Dense(spread_out(shown, axis))
    else:
        setattr(call, name, spread_out(getattr(call, name), axis))
    check(call)


@pytest.mark.large
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_65536_batch_rows_or_heads(batch, heads):
    check(make_call((batch, heads, 2, 2, 4), Causal(), dropout=0.25))


def test_a_bias_that_alone_needs_a_gradient():
    call = make_call((2, 3, 4, 4, 8), bias=normal(4, 4))
    bias = call.bias.clone().requires_grad_()
    mw.attention(call.q, call.k, call.v, bias=bias).backward(call.out_gradient)
    assert_close(bias.grad, check(call)["dbias"])


@pytest.mark.parametrize("length", [65, 129])
def test_causal_dropout(length):
    check(make_call((1, 2, length, length, 16), Causal(), dropout=0.5, seed=7))


@pytest.mark.parametrize("length", [65, 129])
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_gradient_checkpointing(length, reentrant):
    call = make_call((1, 2, length, length, 16))

    def layer(q, k, v):
        return mw.attention(q, k, v, mw.causal(), dropout=0.5)

    def results(function):
        torch.manual_seed(0)
        q, k, v = (x.clone().requires_grad_() for x in (call.q, call.k, call.v))
        out = function(q, k, v)
        torch.rand(3)  # The generator moves on between the passes.
        out.backward(call.out_gradient)
        return {"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}

    checkpointed = results(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=reentrant))
    assert_identical(checkpointed, results(layer))


@pytest.mark.bfloat16
def test_a_distance_bias_in_bfloat16():
    bias = (torch.arange(129)[:, None] - torch.arange(129)).bfloat16()
    check(make_call((1, 2, 129, 129, 16), Causal(), dtype=torch.bfloat16, bias=bias))


def test_tokens_after_the_last_offset():
    results = check(make_call((1, 2, 10, 10, 8), Ragged([0, 3, 8]), layout="thd"))
    assert not any(results[name][:, :, 8:].any() for name in ("out", "dq", "dk", "dv"))


def test_sequences_with_no_query():
    results = check(make_call((1, 2, 3, 9, 8), Ragged([0, 0, 3, 3], [0, 2, 5, 9]), layout="thd"))
    for name in ("dk", "dv"):
        assert results[name].any(-1)[0, 0].tolist() == [False] * 2 + [True] * 3 + [False] * 4


def test_a_gap_holding_nan():
    call = make_call((1, 2, 5, 5, 8), layout="thd")
    slotted = {
        name: torch.nn.functional.pad(getattr(call, name), (0, 0, 0, 3), value=math.nan)
        for name in ("q", "k", "v", "out_gradient")
    }
    results = run(replace(call, mask=Ragged([0, 8], lengths=[5]), **slotted))
    assert_close({name: x[:, :, :5] for name, x in results.items()}, check(call))
    assert not any(results[name][:, :, 5:].any() for name in ("out", "dq", "dk", "dv"))


def test_one_causal_query():
    call = make_call((1, 2, 1, 5, 8))
    assert_close(check(replace(call, mask=Causal()))["out"], call.v[:, :, :1])
    assert_close(check(replace(call, mask=Causal("bottom_right"))), run(call))


@pytest.mark.parametrize("scale", [0, -1])
@pytest.mark.parametrize("length", [3, 130])
def test_causal_with_a_scale_that_is_not_positive(scale, length):
    check(make_call((1, 2, length, length, 8), Causal(), scale=scale))


@pytest.mark.parametrize("axis", ["B", "H", "Lq", "Lk", "D", "Dv"])
@pytest.mark.parametrize("kind", ["none", "window", "array", "documents", "options"])
def test_a_size_of_zero(axis, kind):
    *shape, value_size = ({"B": 2, "H": 2, "Lq": 5, "Lk": 7, "D": 8, "Dv": 4} | {axis: 0}).values()
    fields = {
        "none": {},
        "window": {"mask": Window(1, 1, "bottom_right"), "planned": True},
        "array": {"mask": Dense(normal(*shape[:4]) > 0)},
        "documents": {"mask": Documents([0] * shape[2], [0] * shape[3])},
        "options": {"bias": normal(shape[3]), "sinks": normal(shape[1]), "dropout": 0.5},
    }[kind]
    check(make_call(shape, value_size=value_size, **fields))


@pytest.mark.parametrize("axis", range(4))
def test_masks_that_are_scanned_take_a_size_of_zero(axis):
    shape = [0 if index == axis else size for index, size in enumerate((2, 2, 400, 400))]
    small = [*shape[:2], shape[2] // 8, shape[3] // 8]
    masks = [
        Blocks(Dense(np.ones(small, bool)), (8, 8)),
        Blocks(Select(np.full((*small[:3], 2), -1)), (8, 8)),
        Select(np.full((*shape[:3], 2), -1)),
        Dense(np.ones(shape, bool)),
    ]
    square = Dense(np.ones(shape[2:], bool))
    for mask in masks:
        for joined in (mask, mask & square, Causal() & (square | ~mask)):
            check(make_call((*shape, 1), joined))


def test_dropout_of_one():
    results = check(make_call((1, 2, 40, 40, 8), Causal(), dropout=1.0))
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


def test_a_float_mask_of_zeros_and_ones_is_a_bias():
    mask = torch.ones(20, 20).tril()
    call = make_call((1, 2, 20, 20, 8), Dense(mask))
    assert_close(check(call)["out"], mw.attention(call.q, call.k, call.v, bias=mask))
    assert explain(call).visible == 1


@pytest.mark.parametrize("through", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("wrap", [lambda x: x, mw.dense], ids=["array", "Mask"])
def test_a_mask_changed_in_place(through, wrap):
    call = make_call((1, 2, 20, 20, 8), Padding([7]))
    shown = torch.ones(20, 20, dtype=torch.bool)
    mask = wrap(shown)
    mw.attention(call.q, call.k, call.v, mask)
    through(shown)[:, 7:] = False
    assert_close(mw.attention(call.q, call.k, call.v, mask), check(call)["out"])
