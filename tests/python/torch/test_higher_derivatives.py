"""Forward mode, and derivatives of second and higher order."""

import itertools
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func
from torch.autograd import forward_ad, functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import maskwise as mw
from calls import make_call, normal
from effort import examples
from mask_gallery import GALLERY, SHAPE
from mask_specs import Causal, Dense, Sparse, evaluate
from maskwise.torch import _strips, patch_sdpa
from processes import SETUP, run_script
from smooth_math import compare, ours, small_calls, with_formula

LOWER = torch.ones(5, 5).tril().bool()


def doubles(*shape, seed=0):
    return normal(*shape, dtype=torch.float64, seed=seed)


def drawn_like(tensors, seed):
    """Numbers that every dtype holds exactly."""
    return {
        name: normal(*x.shape, dtype=torch.bfloat16, seed=(seed, *name.encode()))
        .mul(8)
        .round()
        .div(8)
        .to(x)
        for name, x in tensors.items()
    }


def forward(function, seed=1):
    """The function's derivative along a drawn direction."""
    return lambda x: func.jvp(function, (x,), (drawn_like(x, seed),))[1]


def reverse(function, seed=2):
    """Its gradient. The upstream one depends on the results, as a loss's does."""

    def gradient(inputs):
        results, pull = func.vjp(function, inputs)
        drawn = drawn_like(results, seed)
        return pull({name: drawn[name] + x.tanh() for name, x in results.items()})[0]

    return gradient


def by_autograd(function, inputs):
    """A gradient penalty's gradient, by way of the eager passes."""
    leaves = [x.requires_grad_() for x in inputs.values()]
    results = function(inputs)
    for seed, curve in ((3, 0.5), (4, 0)):
        drawn = drawn_like(results, seed)
        loss = sum((x * (drawn[name] + curve * x)).sum() for name, x in results.items())
        found = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        results = dict(zip(inputs, found, strict=True))
    return results


def in_order(modes):
    def derive(function, inputs):
        for seed, mode in enumerate(modes):
            function = mode(function, seed)
        return function(inputs)

    return derive


def with_every_option(mask, shape=(2, 4, 9, 11, 3), **fields):
    bias, sinks = doubles(*shape[1:4], seed=5), doubles(shape[1], seed=6)
    options = {"bias": bias, "sinks": sinks, "softcap": 2.0, "dropout": 0.3, "seed": 2**63 + 7}
    sizes = {"key_heads": shape[1] // 2, "value_size": 2}
    return make_call(shape, mask, dtype=torch.float64, **sizes, **options | fields)


@pytest.fixture
def small_strips(monkeypatch):
    for name, value in (("PAIRS_FOR_EACH_THREAD", 100), ("PAIRS_ON_A_GPU", 100), ("_QUERIES", 12)):
        monkeypatch.setattr(_strips, name, value)


DERIVATIONS = [by_autograd, in_order([forward]), in_order([reverse, forward])]


@pytest.mark.usefixtures("small_strips")
@examples(80)
@given(small_calls(), st.sampled_from(DERIVATIONS))
def test_drawn_calls(call, derive):
    compare(call, derive)


@pytest.mark.usefixtures("cuda", "small_strips")
@examples(40)
@given(small_calls(), st.sampled_from(DERIVATIONS))
def test_drawn_calls_on_a_gpu(call, derive):
    compare(call, derive)


@pytest.mark.parametrize(
    "modes",
    [x for order in (1, 2, 3) for x in itertools.product((forward, reverse), repeat=order)],
    ids=lambda modes: "-".join(mode.__name__ for mode in modes),
)
def test_every_order_of_modes(modes):
    compare(with_every_option(Causal("bottom_right"), layout="sbhd"), in_order(modes))


@pytest.mark.usefixtures("small_strips")
@pytest.mark.parametrize("kind", ["table", "slopes"])
@pytest.mark.parametrize("name", ["ragged", "scattered documents", "window in a tree"])
def test_biases_by_distance(kind, name):
    call = with_formula(with_every_option(GALLERY[name], (*SHAPE, 3)), kind, "bottom_right")
    compare(call, by_autograd)
    compare(call, in_order([forward, reverse]))


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("kind", [None, "table", "slopes"])
@pytest.mark.parametrize("name", ["scattered documents", "bias with holes", "sparse floats"])
def test_what_a_gpus_plan_adds(kind, name):
    floats = GALLERY["bias with holes"].array
    stored = torch.tensor(floats).nan_to_num(neginf=0).to_sparse()
    mask = Sparse(floats, stored) if name == "sparse floats" else GALLERY[name]
    call = with_every_option(mask, (*SHAPE, 3), planned=True)
    compare(call if kind is None else with_formula(call, kind, "top_left"), by_autograd)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
@pytest.mark.parametrize("modes", [[forward, forward], [reverse, reverse], [forward, reverse]])
def test_one_input_alone(name, modes):
    def derive(function, inputs):
        return in_order(modes)(lambda x: function(inputs | x), {name: inputs[name]})

    compare(with_every_option(Causal()), derive)


@pytest.mark.usefixtures("small_strips")
@pytest.mark.parametrize("name", GALLERY)
def test_nan_where_nothing_is_seen_reaches_no_derivative(name):
    call = with_every_option(GALLERY[name], (*SHAPE, 3), bias=None)
    compare(call, by_autograd)
    visible = torch.tensor(evaluate(call.mask, call.shape)[0])
    blind, unseen = ~visible.any(3)[..., None], ~visible.any(2).any(1)[:, None, :, None]
    spoiled = replace(
        call,
        q=call.q.masked_fill(blind, math.nan),
        k=call.k.masked_fill(unseen, math.inf),
        v=call.v.masked_fill(unseen, math.nan),
    )
    assert_close(*(by_autograd(ours(x), x.differentiable()) for x in (spoiled, call)))


def test_nan_in_a_visible_value_reaches_the_rows_that_see_it():
    q, k, v = (doubles(1, 1, 5, 2, seed=seed) for seed in range(3))

    def tangent(v):
        return func.jvp(lambda q: mw.attention(q, k, v, mw.causal()), (q,), (k,))[1]

    found = tangent(v.index_fill(2, torch.tensor(3), math.nan))
    assert_close(found[:, :, :3], tangent(v)[:, :, :3])
    assert found[:, :, 3:].isnan().all()


def test_a_row_of_lowest_floats_has_the_derivatives_of_its_output():
    mask = torch.zeros(5, 5, dtype=torch.float64).index_fill(0, torch.tensor(2), torch.finfo().min)
    compare(make_call((1, 1, 5, 5, 2), Dense(mask.numpy()), dtype=torch.float64), by_autograd)


def attention_math(q, k, v, added):
    return (q @ k.mT / q.shape[-1] ** 0.5 + added).where(LOWER, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("modes", list(itertools.product((forward, reverse), repeat=2)))
@pytest.mark.parametrize("inner", ["x", "mask", "bias"])
def test_a_float_mask_that_one_transform_or_both_follow(modes, inner):
    inputs = {"x": doubles(1, 2, 5, 3), "mask": doubles(5, 5, seed=1), "bias": doubles(2, 1, 5)}

    def derive(attend):
        def first(outer):
            given = inputs | outer
            return modes[0](lambda x: {"out": attend(**given | x)})({inner: given[inner]})

        return modes[1](first, 9)({"mask": inputs["mask"]})

    assert_close(
        derive(lambda x, mask, bias: mw.attention(x, x, x, mw.causal() & mask, bias=bias)),
        derive(lambda x, mask, bias: attention_math(x, x, x, mask + bias)),
    )


def test_a_tangent_of_a_mask_is_followed_or_refused():
    x, array = doubles(1, 2, 5, 3), doubles(5, 5)
    lower = mw.predicate(lambda b, h, i, j: j <= i)

    def tangent(function):
        return func.jvp(function, (array,), (array.T,))[1]

    wanted = tangent(lambda array: attention_math(x, x, x, array))
    assert_close(tangent(lambda array: mw.attention(x, x, x, lower & array)), wanted)
    with pytest.raises(ValueError, match=r"under \|"):
        tangent(lambda array: mw.attention(x, x, x, mw.causal() | array))
    with pytest.raises(ValueError, match="has a tangent"):
        tangent(lambda array: mw.attention(x, x, x, mw.plan(array, x, x)))
    with pytest.raises(ValueError, match=r"has a tangent|requires a gradient"):
        tangent(lambda array: func.grad(lambda x: mw.attention(x, x, x, lower & array).sum())(x))


def test_a_float_mask_must_not_change_before_the_second_backward_pass():
    x, mask = doubles(1, 1, 5, 3).requires_grad_(), doubles(5, 5)
    (gradient,) = torch.autograd.grad(mw.attention(x, x, x, mask).sum(), x, create_graph=True)
    mask += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("modes", [[forward, reverse], [reverse, reverse]])
def test_a_tangent_of_the_upstream_gradient_alone(modes):
    def derive(function, inputs):
        def second(weights):
            def scaled(x):
                return {"out": function(x)["out"] * weights["out"]}

            return in_order(modes)(scaled, inputs)

        return forward(second)(drawn_like({"out": function(inputs)["out"]}, 5))

    compare(with_every_option(Causal()), derive)


def test_pytorchs_numerical_checks():
    shapes = [(1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 1), (3, 4), (2,)]
    leaves = [doubles(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]

    def function(q, k, v, bias, sinks):
        options = {"softcap": 1.5, "dropout": 0.2, "seed": 1, "return_lse": True}
        return mw.attention(q, k, v, mw.window(1, 1), bias=bias, sinks=sinks, **options)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(
        function, leaves, check_fwd_over_rev=True, check_batched_grad=True
    )


def dual_tangent(loss, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x.cos()))).tangent


TOOLS = {
    "dual tensors": dual_tangent,
    "jvp": lambda loss, x: func.jvp(loss, (x,), (x.cos(),)),
    "hessian": lambda loss, x: func.hessian(loss)(x),
    "jacfwd twice": lambda loss, x: func.jacfwd(func.jacfwd(loss))(x[:, :1]),
    "vectorized hessian": lambda loss, x: functional.hessian(loss, x, vectorize=True),
    "hvp": lambda loss, x: functional.hvp(loss, x, x.cos()),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("error:maskwise")
def test_pytorchs_tools_under_the_patch(tool):
    def loss(x):
        return sdpa(x, x.flip(2), x, is_causal=True).sin().sum()

    x = doubles(1, 2, 4, 2)
    with patch_sdpa() as patch:
        found = TOOLS[tool](loss, x)
    assert (patch.calls, patch.left) == (1, {})
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(found, TOOLS[tool](loss, x))


def test_a_compiled_jvp():
    def tangent(x, lengths):
        mask = mw.padding(lengths) & mw.causal()
        return func.jvp(lambda x: mw.attention(x, x, x, mask, layout="bshd"), (x,), (x.cos(),))

    arguments = doubles(2, 5, 2, 3), torch.tensor([5, 3])
    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*arguments), tangent(*arguments))


def test_autocast_leaves_the_strips_in_float32():
    x = normal(1, 2, 40, 8, dtype=torch.bfloat16)
    wanted = func.jvp(lambda x: mw.attention(x, x, x), (x,), (x,))
    with torch.autocast("cpu"):
        found = func.jvp(lambda x: mw.attention(x, x, x), (x,), (x,))
    assert_close(found, wanted, rtol=0, atol=0)


def test_hidden_blocks_are_skipped(monkeypatch):
    pairs, add_mask = [], _strips.Strip.add_mask
    monkeypatch.setattr(
        _strips.Strip,
        "add_mask",
        lambda x, scores: pairs.append(scores.numel()) or add_mask(x, scores),
    )
    x = normal(1, 2, 4096, 2)
    sinks = mw.window(64, 0) | (mw.prefix(4) & mw.causal())
    ids = np.arange(4096) // 100
    hiding_bias = torch.zeros(4096).index_fill(0, torch.arange(300, 4096), -math.inf)
    for options in ({"mask": sinks}, {"mask": mw.documents(ids)}, {"bias": hiding_bias}):
        pairs.clear()
        func.jvp(lambda x, options=options: mw.attention(x, x, x, **options), (x,), (x,))
        assert 0 < sum(pairs) < 0.15 * 2 * 4096**2


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_memory_is_linear_in_length():
    script = """
        import torch

        torch.set_num_threads(1)

        def differentiate(length, mask):
            x = torch.randn(1, 1, length, 2, requires_grad=True)
            attend = lambda x: mw.attention(x, x, x, mask)
            loss = torch.func.jvp(attend, (x,), (x.cos(),))[1].sum()
            gradient = torch.autograd.grad(attend(x).sum(), x, create_graph=True)[0]
            (loss + gradient.square().sum()).backward()
            assert x.grad.isfinite().all() and x.grad.any()

        differentiate(8, None)
        before = mebibytes("VmRSS")
        differentiate(30_000, mw.window(16, 0))
        differentiate(5000, mw.causal())  # A matrix of its scores would take 95 MiB.
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(SETUP, script)) < 50
