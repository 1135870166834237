"""Gradients of masks, function transforms, checkpointing, and both modes of autograd."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import maskwise as mw
from calls import normal

LOWER = torch.ones(6, 6).tril().bool()


def doubles(*shape, seed=0):
    return normal(*shape, dtype=torch.float64, seed=seed)


def inputs(*leading):
    return [doubles(*leading, 2, 2, 6, 4, seed=seed).requires_grad_() for seed in (1, 2, 3)]


def plain(q, k, v, visible=None, bias=0):
    scores = q @ k.mT / 2 + bias
    return (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1) @ v


def assert_same_with_gradients(out, expected, leaves):
    assert_close(out, expected)
    upstream = doubles(*out.shape, seed=9)
    assert_close(*(torch.autograd.grad(x, leaves, upstream) for x in (out, expected)))


class Recorder(TorchDispatchMode):
    """Like every dispatch mode, it sends attention through the operator."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(function.name())
        return function(*arguments, **(options or {}))


@pytest.fixture(params=["direct", "operator"])
def attention(request):
    def through_operator(*arguments, **options):
        with Recorder() as recorder:
            out = mw.attention(*arguments, **options)
        assert "maskwise::attention" in recorder.names
        return out

    return mw.attention if request.param == "direct" else through_operator


def test_eager_calls_use_no_operator():
    q, k, v = inputs()
    with torch.autograd.profiler.profile() as profile:
        mw.attention(q, k, v, mw.causal()).sum().backward()
        with torch.inference_mode():
            mw.attention(q, k, v)
    names = {event.name for event in profile.function_events}
    assert "aten::empty_like" in names
    assert not any(name.startswith("maskwise::") for name in names)


def test_a_float_mask_as_the_only_leaf(attention):
    q, k, v = (x.detach() for x in inputs())
    array = doubles(6, 6).masked_fill(~LOWER, -math.inf).requires_grad_()
    assert_same_with_gradients(attention(q, k, v, array), plain(q, k, v, bias=array), [array])


def test_float_masks_among_other_masks_and_a_bias(attention):
    leaves = [doubles(*shape).requires_grad_() for shape in [(6, 6), (2, 1, 1, 6), (2, 6, 1)]]
    first, second, bias = leaves
    fixed = doubles(6, seed=4)
    mask = (first & (mw.causal() | mw.prefix(2))) & (mw.dense(fixed) & second & mw.padding([6, 4]))
    keys = torch.arange(6)
    visible = (LOWER | (keys < 2)) & (keys < torch.tensor([6, 4]).view(2, 1, 1, 1))
    q, k, v = inputs()
    expected = plain(q, k, v, visible, first + second + bias + fixed)
    assert_same_with_gradients(attention(q, k, v, mask, bias=bias), expected, [q, *leaves])


@pytest.mark.parametrize(
    ("build", "operator"),
    [(lambda x: (x & mw.causal()) | mw.prefix(1), r"\|"), (lambda x: mw.causal() & ~x, "~")],
)
def test_a_gradient_under_or_and_not_is_refused(attention, build, operator):
    mask = build(mw.dense(doubles(6, 6).requires_grad_()))
    with pytest.raises(ValueError, match=f"requires a gradient under {operator}"):
        attention(*inputs(), mask)
    with torch.no_grad():
        assert attention(*inputs(), mask).isfinite().all()


def test_a_float_mask_changed_before_backward_is_an_error(attention):
    array = doubles(6, 6)
    out = attention(*inputs(), mw.causal() & array)
    array.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_numpy_mask_changed_before_backward_does_no_harm(attention):
    q, k, v = inputs()
    array = doubles(6, 6).numpy()
    out = attention(q, k, v, array)
    array *= 2
    assert_same_with_gradients(out, plain(q, k, v, bias=doubles(6, 6)), [q, k, v])


def test_an_inference_mask_changed_before_backward_does_no_harm():
    q, k, v = inputs()
    with torch.inference_mode():
        array = doubles(6, 6)
    out = mw.attention(q, k, v, array)
    with torch.inference_mode():
        array *= 2
    assert_same_with_gradients(out, plain(q, k, v, bias=doubles(6, 6)), [q, k, v])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_dropout_pattern(attention, reentrant):
    def block(q, v, array):
        return attention(q, q, v, mw.causal() & array * 2, dropout=0.5)

    torch.manual_seed(0)
    q, upstream = doubles(1, 1, 65, 4), doubles(1, 1, 65, 65)
    v = torch.eye(65, dtype=torch.float64)[None, None].requires_grad_()
    out = checkpoint(block, q, v, doubles(65), use_reentrant=reentrant)  # The kept weights.
    out.backward(upstream)
    assert_close(v.grad, out.mT @ upstream)


@pytest.mark.parametrize("planned", [False, True], ids=["Mask", "Plan"])
def test_vmap_over_some_inputs_and_other_axes(planned):
    (q, _, v), k = inputs(3), inputs()[1]
    mask = mw.plan(mw.causal(), k, k) if planned else mw.causal()
    out = torch.vmap(mw.attention, (2, None, 0, None))(q.movedim(0, 2), k, v, mask)
    assert_same_with_gradients(out, plain(q, k, v, LOWER), [q, k, v])


def test_nested_vmap_over_masks_alone():
    q, k, v = inputs()
    lengths, arrays = torch.tensor([[1, 6], [4, 2], [5, 5]]), doubles(4, 6, 6).requires_grad_()

    def function(array, lengths):
        return mw.attention(q, k, v, mw.padding(lengths) & array)

    out = torch.vmap(torch.vmap(function, (None, 0)), (0, None))(arrays, lengths)
    visible = torch.arange(6) < lengths[..., None, None, None]
    expected = plain(q, k, v, visible, arrays[:, None, None, None])
    assert_same_with_gradients(out, expected, [q, arrays])


def test_vmap_follows_its_rule_for_randomness():
    def mapped(randomness):
        function = torch.vmap(lambda x: mw.attention(x, x, x, dropout=0.5), randomness=randomness)
        return function(doubles(1, 2, 6, 4).expand(2, -1, -1, -1, -1))

    torch.manual_seed(0)
    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


def test_per_sample_gradients():
    def ours(q, k, array):
        return mw.attention(q, k, k, mw.causal() & array).square().sum()

    def theirs(q, k, array):
        return plain(q, k, k, LOWER, array).square().sum()

    arguments = (doubles(3, 2, 2, 6, 4), doubles(2, 2, 6, 4, seed=1), doubles(6, 6))
    functions = [torch.vmap(torch.func.grad(f, (0, 1, 2)), (0, None, None)) for f in (ours, theirs)]
    assert_close(*(function(*arguments) for function in functions))


def test_planning_under_grad():
    def loss(x):
        return mw.attention(x, x, x, mw.plan(torch.ones(6, 6).tril() > 0, x, x)).square().sum()

    x = doubles(2, 2, 6, 4)
    expected = torch.func.grad(lambda x: plain(x, x, x, LOWER).square().sum())(x)
    assert_close(torch.func.grad(loss)(x), expected)


OPAQUE = {
    "predicate": lambda: mw.predicate(lambda b, h, i, j: j <= i),
    "predicate with a table": lambda: mw.predicate(lambda b, h, i, j: LOWER[i, j]),
    "table made inside": lambda: mw.predicate(partial(look_up, torch.ones(6, 6).tril() > 0)),
    "sparse": lambda: mw.dense(SPARSE),
}
SPARSE = LOWER.to_sparse()


def look_up(table, b, h, i, j):
    return table[i, j]


@pytest.mark.parametrize("build", OPAQUE.values(), ids=OPAQUE)
def test_predicates_and_sparse_masks_under_transforms(build):
    def ours(x, array):
        return mw.attention(x, x, x, build() & array).square().sum()

    def theirs(x, array):
        return plain(x, x, x, LOWER, array).square().sum()

    functions = [torch.vmap(torch.func.grad(f, (0, 1)), (0, None)) for f in (ours, theirs)]
    assert_close(*(function(doubles(3, 1, 2, 6, 4), doubles(6, 6)) for function in functions))


def test_planning_a_mapped_mask_is_refused():
    x = doubles(1, 1, 6, 4)
    with pytest.raises(ValueError, match="mapped by vmap"):
        torch.vmap(lambda array: mw.attention(x, x, x, mw.plan(array, x, x)))(LOWER[None])


def test_a_predicate_that_reads_a_mapped_tensor_is_refused():
    x = doubles(1, 1, 6, 4)

    def function(length):
        return mw.attention(x, x, x, mw.predicate(lambda b, h, i, j: j < length))

    with pytest.raises(ValueError, match="mapped by vmap"):
        torch.vmap(function)(torch.tensor([3]))


def vectorized_jacobian(function):
    return lambda x: torch.autograd.functional.jacobian(function, x, vectorize=True)


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, vectorized_jacobian])
def test_jacobians(jacobian):
    x = doubles(1, 1, 6, 4)
    expected = jacobian(lambda x: plain(x, x, x, LOWER))(x)
    assert_close(jacobian(lambda x: mw.attention(x, x, x, mw.causal()))(x), expected)


@pytest.mark.parametrize("argument", ["q", "v", "bias", "mask"])
def test_forward_mode(argument):
    x, array = doubles(1, 1, 6, 4), doubles(6, 6)
    arguments = {"q": x, "k": x, "v": x, "bias": array, "mask": array}
    value = arguments.pop(argument)

    def by_math(mask, bias, **inputs):
        return plain(**inputs, bias=bias + mask)

    def of_value(attend):
        return lambda value: attend(**arguments, **{argument: value})

    expected = torch.func.jvp(of_value(by_math), (value,), (value.cos(),))
    assert_close(torch.func.jvp(of_value(mw.attention), (value,), (value.cos(),)), expected)
    with forward_ad.dual_level():
        assert_close(of_value(mw.attention)(value), expected[0])
        dual = of_value(mw.attention)(forward_ad.make_dual(value, value.cos()))
        assert_close(tuple(forward_ad.unpack_dual(dual)), expected)


def test_double_backward_beside_other_terms(attention):
    q, k, v = inputs()

    def penalty(attend):
        (gradient,) = torch.autograd.grad(attend(q, k, v, LOWER).sum(), q, create_graph=True)
        return gradient.square() + q

    assert_same_with_gradients(penalty(attention), penalty(plain), (q, k, v))
