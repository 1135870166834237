"""Attention under torch.compile and torch.export, and on tensors that hold no data."""

import gc
import io
import shutil
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import maskwise as mw
from calls import make_call, normal
from mask_specs import Causal, Dense, Padding, Window
from oracle import Oracle
from processes import run_script

LACKS_MSVC = sys.platform == "win32" and shutil.which("cl") is None
INDUCTOR = pytest.param("inductor", marks=pytest.mark.skipif(LACKS_MSVC, reason="It needs MSVC."))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def check_function(call, function, *further):
    """`function` takes the call's differentiable tensors, and returns the output and lse."""
    leaves = {name: x.detach().requires_grad_() for name, x in call.differentiable().items()}
    out, lse = function(*leaves.values(), *further)
    loss = (out * call.out_gradient).sum()
    if call.lse_gradient is not None:
        loss = loss + (lse * call.lse_gradient).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    results = {"d" + name: x for name, x in zip(leaves, gradients, strict=True)}
    Oracle(call).check(results | {"out": out.detach(), "lse": lse.detach()})


def attend(q, k, v, mask):
    return mw.attention(q, k, v, mask, return_lse=True)


def call_with_everything(batch, queries, keys, seed):
    return make_call(
        (batch, 4, queries, keys, 8),
        Padding([keys - 2] * batch) & Window(6, 1),
        key_heads=2,
        value_size=6,
        bias=normal(4, queries, keys, seed=5),
        sinks=normal(4, seed=6),
        lse_gradient=normal(batch, 4, queries, seed=7),
        scale=0.3,
        softcap=4.0,
        dropout=0.25,
        seed=seed,
    )


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_every_option_in_one_graph_for_all_shapes_and_seeds(backend):
    def function(q, k, v, bias, sinks, lengths, seed):
        mask = mw.padding(lengths) & mw.window(6, 1)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"scale": 0.3, "softcap": 4.0, "dropout": 0.25, "seed": seed, "layout": "bshd"}
        out, lse = mw.attention(q, k, v, mask, bias=bias, sinks=sinks, return_lse=True, **options)
        return out.transpose(1, 2), lse

    counter = CompileCounterWithBackend(backend)
    function = compiled(function, counter, dynamic=True)
    for batch, queries, keys, seed in [(3, 11, 13, 77), (5, 19, 18, 2**40 + 1)]:
        call = call_with_everything(batch, queries, keys, seed)
        check_function(call, function, torch.full((batch,), keys - 2), seed)
    assert counter.frame_count == 1


@pytest.mark.parametrize("seed", [0, -5, 2**64 - 3])
def test_explicit_seeds_mean_what_they_do_in_eager_mode(seed):
    def function(q, k, v):
        return mw.attention(q, k, v, dropout=0.5, seed=seed, return_lse=True)

    call = make_call((1, 2, 9, 9, 4), dropout=0.5, seed=seed)
    check_function(call, compiled(function))
    check_function(call, function)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_dropout_draws_a_fresh_pattern_from_the_generator(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def function(q, v):
        return mw.attention(q, q, v, dropout=0.5), mw.attention(q, q, v, dropout=0.5)

    q, v = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    first, second = function(q, v)  # The outputs are the kept weights.
    assert not torch.equal(first, second)
    assert not torch.equal(first, function(q, v)[0])
    torch.manual_seed(0)
    assert torch.equal(first, function(q, v)[0])
    upstream = normal(1, 1, 16, 16)
    assert_close(torch.autograd.grad(first, v, upstream)[0], first.mT @ upstream)


ROWS = np.array([[0, 0, 0, 1, 1, 1, 1, -1], [0, 0, 1, 1, 2, 2, 2, 2]])
PAIRS = normal(8, 8) > 0
MASKS = {
    "none": lambda: None,
    "causal": lambda: mw.causal("bottom_right"),
    "lists": lambda: mw.padding([5, 8], (6, 7)) & mw.causal(),
    "one int": lambda: mw.causal() | mw.prefix(3),
    "NumPy": lambda: mw.documents(ROWS) & ~mw.window(0, 0),
    "ragged": lambda: mw.ragged([0, 3, 8], lengths=torch.tensor([2, 5])),
    "array": lambda: PAIRS,
    "array on the left": lambda: PAIRS & mw.causal(),
    "array on the right": lambda: mw.window(1, 1) | PAIRS,
    "select": lambda: mw.select([[0, 5, -1]]) & mw.causal(),
    "NumPy array": lambda: mw.dense(ROWS[:, None, None]),
}


@pytest.mark.parametrize("build", MASKS.values(), ids=MASKS)
def test_masks_built_inside_and_outside_with_one_tensor_as_q_k_and_v(build):
    x = normal(2, 2, 8, 4).requires_grad_()
    inside = compiled(lambda x: mw.attention(x, x, x, build()))(x)
    outside = compiled(lambda x, mask: mw.attention(x, x, x, mask))(x, build())
    expected = mw.attention(x, x, x, build())
    for out in (inside, outside):
        assert torch.equal(out, expected)
        gradients = [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (out, expected)]
        assert_close(*gradients)


def test_new_lists_of_lengths_stop_recompiling():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(lambda q, k, v, lengths: attend(q, k, v, mw.padding(lengths)), counter)
    for lengths in ([3, 4], [5, 6], [7, 2], [8, 8]):
        check_function(make_call((2, 1, 8, 8, 4), Padding(lengths)), function, lengths)
    assert counter.frame_count <= 2


def test_a_float_mask_gets_its_gradient():
    call = make_call((2, 2, 8, 8, 4), Causal(), bias=normal(8, 8))
    check_function(call, compiled(lambda q, k, v, array: attend(q, k, v, mw.causal() & array)))


def test_a_new_plan_does_not_recompile_and_lives_until_backward():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(attend, counter)

    def with_temporary_plan(q, k, v, spec):
        results = function(q, k, v, mw.plan(spec.build(), q, k))
        gc.collect()
        return results

    for spec in (Causal(), Window(1, 2), Dense(normal(8, 8))):
        check_function(make_call((2, 2, 8, 8, 4), spec), with_temporary_plan, spec)
    assert counter.frame_count == 1


def test_a_plan_in_inference_mode():
    x = normal(1, 2, 8, 4)
    plan = mw.plan(mw.causal(), x, x)
    with torch.inference_mode():
        assert_close(compiled(attend)(x, x, x, plan), attend(x, x, x, mw.causal()))


def test_a_plan_from_numpy_arrays_or_inference_mode_serves_training():
    call = make_call((1, 2, 8, 8, 4), Causal())
    with torch.inference_mode():
        plans = [mw.plan(mw.causal(), x, x) for x in (call.q, call.q.numpy())]
    for plan in plans:
        check_function(call, compiled(attend), plan)


def test_a_plan_is_freed_with_its_last_user():
    x = normal(1, 2, 8, 4)
    gc.collect()
    before = set(mw._calls.plan._by_ticket)
    compiled(attend)(x, x, x, mw.plan(mw.causal(), x, x))
    gc.collect()
    assert set(mw._calls.plan._by_ticket) <= before


def test_planning_inside_breaks_the_graph_and_says_why():
    def function(q, k, v):
        return attend(q, k, v, mw.plan(mw.causal(), q, k))

    call = make_call((1, 2, 8, 8, 4), Causal())
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"mw\.plan outside the compiled"):
        compiled(function)(call.q, call.k, call.v)
    torch.compiler.reset()
    check_function(call, torch.compile(function, backend="aot_eager"))


@pytest.mark.parametrize("kind", ["predicate", "sparse"])
def test_leaves_that_no_graph_can_hold_break_it_and_say_why(kind):
    call = make_call((1, 2, 8, 8, 4), Dense(PAIRS))
    if kind == "sparse":
        mask = mw.dense(PAIRS.to_sparse())
    else:
        mask = mw.predicate(lambda b, h, i, j: PAIRS[i, j])
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"mw\.plan outside the compiled"):
        compiled(attend)(call.q, call.k, call.v, mask)
    torch.compiler.reset()
    check_function(call, torch.compile(attend, backend="aot_eager"), mask)


def test_checkpointing_inside_a_graph_keeps_the_dropout_pattern():
    def block(q, v):
        return mw.attention(q, q, v, mw.causal(), dropout=0.5)

    q, v = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    out = compiled(lambda q, v: checkpoint(block, q, v, use_reentrant=False))(q, v)
    upstream = normal(1, 1, 16, 16)
    assert_close(torch.autograd.grad(out, v, upstream)[0], out.mT @ upstream)


def test_autocast_inside_a_graph():
    def function(x):
        with torch.autocast("cpu"):
            return mw.attention(x, x, x)

    x = normal(1, 2, 8, 4)
    assert_close(compiled(function)(x), mw.attention(*[x.bfloat16()] * 3))


def test_function_transforms_inside_a_graph():
    function = torch.vmap(torch.func.grad(lambda x: mw.attention(x, x, x, mw.causal()).sum()))
    x = normal(3, 1, 2, 8, 4)
    assert_close(compiled(function)(x), function(x))


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
        import maskwise as mw
        import torch

        @torch.compile(backend="aot_eager", fullgraph=True)
        def first(x):
            return mw.attention(x, x, x, mw.padding([1]))

        x = torch.arange(6.0).reshape(1, 1, 3, 2).requires_grad_()
        first(x).sum().backward()
        print(x.grad.round(decimals=3).abs().flatten().tolist())
    """
    assert run_script(script) == "[3.0, 3.0, 0.0, 0.0, 0.0, 0.0]"


class Layer(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, q, k, v, lengths=None):
        return attend(q, k, v, self.mask if lengths is None else self.mask & mw.padding(lengths))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_serves_other_lengths(strict):
    example = make_call((2, 2, 8, 8, 4))
    tokens = {2: torch.export.Dim("tokens")}
    program = torch.export.export(
        Layer(mw.causal()),
        (example.q, example.k, example.v, torch.tensor([3, 8])),
        dynamic_shapes=(tokens, tokens, tokens, None),
        strict=strict,
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    call = make_call((2, 2, 13, 13, 4), Causal() & Padding([12, 5]))
    check_function(call, torch.export.load(file).module(), torch.tensor([12, 5]))


@pytest.mark.parametrize("planned", [False, True], ids=["Mask", "Plan"])
def test_export_of_a_module_that_holds_its_mask(planned):
    call = make_call((2, 2, 8, 8, 4), Padding([3, 7]))
    mask = mw.plan(call.mask.build(), call.q, call.k) if planned else call.mask.build()
    program = torch.export.export(Layer(mask), (call.q, call.k, call.v))
    check_function(call, program.module())


def test_a_graph_whose_plan_is_gone_says_so():
    x = normal(1, 1, 4, 4)
    ticket = mw.plan(mw.causal(), x, x)._ticket.clone()
    with pytest.raises(ValueError, match="Plan that no longer exists"):
        torch.ops.maskwise.attention(x, x, x, None, None, None, [ticket], "plan", [], 0, 1, None, 0)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_of_real_tensors_records_the_call(pre_dispatch):
    call = make_call((1, 2, 8, 8, 4), Causal())
    trace = make_fx(lambda q, k, v: attend(q, k, v, mw.causal()), pre_dispatch=pre_dispatch)
    check_function(call, trace(call.v, call.q, call.k))


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_data_give_shapes(context):
    with context():
        q = torch.empty(2, 9, 4, 8, dtype=torch.bfloat16, requires_grad=True)
        k, v = (torch.empty(1, 7, 2, n, dtype=q.dtype, requires_grad=True) for n in (8, 6))
        mask = mw.padding([3, 4])
        out, lse = mw.attention(q, k, v, mask, dropout=0.1, layout="bshd", return_lse=True)
        gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert (out.shape, out.dtype, out.device) == ((2, 9, 4, 6), q.dtype, q.device)
    assert (lse.shape, lse.dtype) == ((2, 4, 9), torch.float32)
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


def test_the_operator_passes_pytorchs_own_checks():
    q = normal(2, 8, 2, 4).transpose(1, 2).requires_grad_()
    k, bias = normal(1, 1, 8, 4).requires_grad_(), normal(8).requires_grad_()
    mask = ([torch.tensor([3, 8]), None], "padding window &", [-1, 0, 0])
    arguments = (q, k, k, bias, None, torch.tensor(3), *mask, 0, None, None, 0.5)
    torch.library.opcheck(torch.ops.maskwise.attention.default, arguments)
