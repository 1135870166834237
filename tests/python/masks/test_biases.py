"""`alibi` and `relative_bias` equal the arrays that they stand for, the table's gradient too."""

import functools
import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskwise as mw
from call_strategies import calls, shapes, tensors
from calls import DTYPES, make_call, normal, run, run_forward, threads
from effort import examples
from gpus import moved
from mask_gallery import GALLERY, PATHS, SHAPE, mask_for_path
from mask_specs import distances
from mask_strategies import alignments
from oracle import ABSOLUTE, Oracle

X = np.ones((1, 2, 8, 4), np.float32)


def _distances(call, align):
    return torch.tensor(distances(call.mask, call.shape, align)).expand(call.shape)


def check_table(call, table, align="top_left"):
    reach = table.shape[-1] // 2
    entries = _distances(call, align).clamp(-reach, reach) + reach
    by_row = table.double()[..., None, :].expand(*call.shape[:3], -1)
    formula = functools.partial(mw.relative_bias, align=align)
    results = run(replace(call, bias=table, formula=formula, planned=False))
    found = results.pop("dbias").double()
    with threads(1):
        oracle = Oracle(replace(call, bias=by_row.gather(3, entries)))
    oracle.check(results)

    def summed(pairs):
        return (
            torch.zeros(by_row.shape)
            .double()
            .scatter_add(3, entries, pairs.double())
            .sum(2)
            .sum_to_size(table.shape)
        )

    exact, plain = (summed(x["dbias"]) for x in (oracle.exact, oracle.plain))
    # The terms of an entry nearly cancel, and each feels the rounding of the stored output.
    noise = (call.out_gradient * oracle.exact["out"]).square().sum(-1, True)
    size = max(1, exact.abs().max(), summed(oracle.weights * noise).max().sqrt())
    unit = ABSOLUTE[call.dtype] + ABSOLUTE[table.dtype] + oracle.bias_rounding
    assert (found - exact).abs().max() <= 3 * (plain - exact).abs().max() + 2 * unit * size


def check_slopes(call, slopes, align="top_left"):
    array = -slopes.double()[..., None, None] * _distances(call, align).abs()
    formula = mw.alibi(moved(slopes), align)
    results = run(replace(call, bias=None, formula=lambda _: formula, planned=False))
    with threads(1):
        Oracle(replace(call, bias=array)).check(results)


@pytest.mark.parametrize(
    "name",
    ["window", "padding", "ragged", "scattered documents", "window in a tree", "sparse bool"],
)
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_positions_count_as_for_causal(isa, name, align):
    call = make_call((*SHAPE, 16), GALLERY[name], key_heads=1)
    check_table(call, normal(2, 41), align)
    check_slopes(call, normal(2, 2).abs() / 8, align)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_every_kernel_with_other_options(isa, path, dtype):
    shape = (1, 2, 64, 600)
    options = {"dropout": 0.2, "softcap": 3.0, "sinks": normal(2)}
    call = make_call((*shape, 32), mask_for_path(path, shape), dtype=dtype, **options)
    check_table(call, normal(2, 201, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("table_dtype", DTYPES)
def test_a_table_may_have_any_float_type(isa, dtype, table_dtype):
    call, table = make_call((1, 2, 9, 9, 8), dtype=dtype), normal(2, 5, dtype=table_dtype)
    given, widened = (
        run_forward(replace(call, bias=x, formula=mw.relative_bias))["out"]
        for x in (table, table.to(dtype))
    )
    assert torch.equal(given, widened)


@examples(25)
@given(st.data())
def test_any_call(isa, data):
    call, align = data.draw(calls(shapes(most_pairs=60_000))), data.draw(alignments)
    leading = data.draw(st.sampled_from([call.shape[1:2], call.shape[:2]]))
    if data.draw(st.booleans()):
        check_slopes(call, normal(*leading).abs() / 16, align)
        return
    entries = data.draw(st.sampled_from([9, 1, 3, 33, 257]))
    dtype = data.draw(st.sampled_from([call.dtype, torch.float32]))
    check_table(call, data.draw(tensors("table", (*leading, entries), dtype)), align)


def _reference():
    call = make_call((2, 2, 20, 20, 8))
    inputs = [x.requires_grad_() for x in (call.q, call.k, call.v, normal(2, 7))]
    places = torch.arange(20)
    array = inputs[3][:, (places - places[:, None]).clamp(-3, 3) + 3]
    out = (
        torch.softmax(
            call.q @ call.k.mT / 8**0.5 + array + torch.full((20, 20), -torch.inf).triu(1), -1
        )
        @ call.v
    )
    return inputs, out.detach(), torch.autograd.grad(out.square().sum(), inputs[3])[0]


def _attend(q, k, v, table):
    return mw.attention(q, k, v, mw.causal(), bias=mw.relative_bias(table))


def _loss(*inputs):
    return (_attend(*inputs) ** 2).sum()


def test_every_framework_and_transform():
    inputs, out, gradient = _reference()
    arrays = [x.detach().numpy() for x in inputs]
    close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4)
    close(_attend(*arrays[:3], arrays[3].tolist()), out)
    close(
        mw.attention(
            *arrays[:3], mw.causal(), bias=pickle.loads(pickle.dumps(mw.relative_bias(arrays[3])))
        ),
        out,
    )
    close(jax.jit(jax.grad(_loss, 3))(*map(jax.numpy.asarray, arrays)), gradient)
    tables = np.stack([arrays[3]] * 3)
    close(jax.vmap(jax.grad(_loss, 3), (None, None, None, 0))(*arrays[:3], tables)[2], gradient)
    close(torch.func.grad(_loss, 3)(*inputs).detach(), gradient)
    compiled = torch.compile(_loss, backend="aot_eager", fullgraph=True)
    close(torch.autograd.grad(compiled(*inputs), inputs[3])[0], gradient)
    assert _attend(*(x.to("meta") for x in inputs)).shape == out.shape
    assert _attend(*(x[:0] for x in inputs[:3]), inputs[3]).shape == (0, 2, 20, 8)
    assert mw.explain(*arrays[:3], mw.causal(), bias=mw.relative_bias(arrays[3])).visible == 0.525


def test_a_table_for_a_long_row_needs_no_square():
    x, table = np.ones((1, 1, 200_000, 1), np.float32), np.array([[0, 0, 1]], np.float32)
    _, lse = mw.attention(
        x * 0, x, x, mw.window(2, 2), bias=mw.relative_bias(table), return_lse=True
    )
    np.testing.assert_allclose(lse[0, 0, 2:-2], np.log(3 + 2 * np.e), rtol=1e-6)


def _learned(*shape):
    return torch.ones(shape, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mw.relative_bias(np.ones((2, 4))), r"table has shape \(2, 4\)"),
        (lambda: mw.relative_bias(np.ones(5)), r"table has shape \(5,\)"),
        (lambda: mw.relative_bias(np.ones((2, 5), int)), "table has dtype int64"),
        (lambda: mw.relative_bias(np.ones((2, 5)), "left"), "align is 'left'"),
        (lambda: mw.attention(X, X, X, bias=mw.relative_bias(np.ones((3, 5)))), "table is for"),
        (lambda: mw.attention(X, X, X, bias=mw.alibi([1, 2, 3])), r"slopes has shape \(3,\)"),
        (
            lambda: mw.attention(*[_learned(*X.shape)] * 3, bias=mw.alibi(_learned(2))),
            "slopes requires",
        ),
        (
            lambda: mw.attention(
                *[_learned(*X.shape)] * 3, _learned(8, 8), bias=mw.relative_bias(_learned(2, 1))
            ),
            "only the table",
        ),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
