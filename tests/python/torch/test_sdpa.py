"""The drop-in for scaled_dot_product_attention keeps PyTorch's contract."""

import math
import sys

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import maskwise as mw
import maskwise.torch
from calls import normal
from maskwise.torch import scaled_dot_product_attention as sdpa
from processes import run_script

L, S = 5, 7
LOWER = torch.ones(L, S).tril().bool()


def leaves(*shapes):
    return [
        normal(*shape, dtype=torch.float64, seed=seed).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


def inputs(q=(2, 4), k=None, v=None):
    k = q if k is None else k
    return leaves((*q, L, 4), (*k, S, 4), (*(k if v is None else v), S, 3))


def plain(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_bool else scores + attn_mask
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:]).tril().bool(), -math.inf)
    seen = (scores > -math.inf).any(-1, keepdim=True)
    return (scores.where(seen, 0).softmax(-1) * seen) @ v


def assert_same(out, expected, arguments):
    assert_close(out, expected)
    upstream = normal(*out.shape, dtype=out.dtype, seed=9)
    wanted = [x for x in arguments if x.requires_grad]
    assert_close(*(torch.autograd.grad(x, wanted, upstream) for x in (out, expected)))


def check(*arguments, function=sdpa, **options):
    assert_same(function(*arguments, **options), plain(*arguments, **options), arguments)


def test_the_public_names():
    names = {name for name in vars(maskwise.torch) if not name.startswith("_")}
    assert names == {"flex_attention", "patch_sdpa", "scaled_dot_product_attention", "varlen_attn"}


# The leading axes of q, k, v and the mask.
SHAPES = [
    ((), (), (), ()),
    ((3,), (3,), (3,), (3,)),
    ((3,), (), (1,), ()),
    ((), (3,), (2, 1), (3,)),
    ((2, 4), (2, 4), (2, 4), (4,)),
    ((2, 4), (1, 4), (2, 1), (2, 1)),
    ((1, 1), (2, 4), (4,), (1, 4)),
    ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 3, 1)),
    ((2, 3, 4), (2, 3, 4), (4,), (2, 1, 1)),
    ((2, 1, 4), (1, 3, 1), (3, 4), (3, 4)),
    ((2, 1, 3, 2), (2, 2, 1, 2), (1,), (2, 1, 1)),
    ((0, 4), (1, 4), (1, 4), ()),
    ((2, 0, 4), (2, 1, 4), (4,), (2, 1, 1)),
]


@pytest.mark.parametrize("kind", ["none", "bool", "float"])
@pytest.mark.parametrize("leading", SHAPES, ids=str)
def test_any_rank_and_broadcasting(leading, kind):
    (array,) = leaves((*leading[3], L, S))
    masks = {"none": [], "bool": [array > 0], "float": [array]}[kind]
    for is_causal in (False, True):
        check(*inputs(*leading[:3]), *masks, is_causal=is_causal, scale=0.7)


@pytest.mark.parametrize("shape", [(), (S,), (L, 1), (2, 1, 1, S)], ids=str)
def test_masks_that_broadcast_over_tokens(shape):
    check(*inputs(), *leaves(shape))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
@pytest.mark.parametrize(("key_heads", "value_heads"), [(3, 3), (2, 3), (1, 6), (12, 4)])
def test_grouped_heads(batch, key_heads, value_heads):
    q, k, v = inputs((*batch, 12), (*batch, key_heads), (*batch, value_heads))
    check(q, k, v, *leaves((12, L, S)), enable_gqa=True)


def test_pytorchs_causal_biases():
    q, k, v = inputs()
    lower_right = torch.ones(L, S).tril(S - L).bool()
    for bias, visible in ((causal_upper_left, LOWER), (causal_lower_right, lower_right)):
        assert_same(sdpa(q, k, v, bias(L, S)), plain(q, k, v, visible), (q, k, v))


@pytest.mark.parametrize("leading", [(6, 4), (2, 3, 4)], ids=str)
def test_a_mask_or_plan_numbers_all_batch_axes_together(leading):
    q, k, v = inputs(leading, (*leading[1:-1], 4))
    lengths = torch.tensor([1, 7, 3, 0, 5, 2])
    visible = LOWER & (torch.arange(S) < lengths.view(*leading[:-1], 1, 1, 1))
    plan = mw.plan(mw.padding(lengths) & mw.causal(), q.flatten(0, -4), torch.empty(6, 4, S, 4))
    for out in (sdpa(q, k, v, mw.padding(lengths), is_causal=True), sdpa(q, k, v, plan)):
        assert_same(out, plain(q, k, v, visible), (q, k, v))


def test_a_sparse_mask():
    q, k, v = inputs((3,))
    visible = normal(3, L, S) > 0
    out = sdpa(q, k, v, visible.to_sparse(), is_causal=True)
    assert_same(out, plain(q, k, v, visible & LOWER), (q, k, v))


def test_dropout_draws_from_the_generator():
    q, v = torch.zeros(2, 3, 1, 32, 8), torch.eye(32)
    k = q[:, :1]  # The batch axes are walked.
    torch.manual_seed(0)
    kept = sdpa(q, k, v, dropout_p=0.25)
    assert_close(kept.unique(), torch.tensor([0, 1 / 32 / 0.75]))
    assert abs((kept == 0).float().mean() - 0.25) < 0.03
    assert not torch.equal(kept[0], kept[1])
    torch.manual_seed(0)
    assert torch.equal(kept, sdpa(q, k, v, dropout_p=0.25))


def test_autocast_casts_all_but_float64():
    q, k, v = inputs((3,))
    with torch.autocast("cpu"):
        assert sdpa(q, k, v).dtype == torch.float64
        out = sdpa(q.float(), k.half(), v.bfloat16(), normal(L, S))
    assert out.dtype == torch.bfloat16
    assert_close(out.double(), plain(q, k, v, normal(L, S)), atol=0.03, rtol=0)


def test_vmap():
    check(*inputs((3, 2)), *leaves((3, 1, L, S)), function=torch.vmap(sdpa), is_causal=True)


def test_one_graph_for_all_lengths():
    torch.compiler.reset()
    function = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=True)
    options = {"function": function, "is_causal": True, "enable_gqa": True}
    check(*inputs((2, 3, 6), (2, 3, 2), (3,)), *leaves((L, S)), **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*leaves((2, 3, 6, 9, 4), (2, 3, 2, 11, 4), (3, 11, 3)), *leaves((9, 11)), **options)


def test_a_causal_bias_in_a_graph():
    torch.compiler.reset()
    q, k, v = inputs()
    out = torch.compile(sdpa, backend="eager", fullgraph=True)(q, k, v, causal_lower_right(L, S))
    assert_close(out, plain(q, k, v, torch.ones(L, S).tril(S - L).bool()))


def jagged(values, offsets, lengths=None):
    """[B, H, j, D] from [T, H, D], or [B, j, D] from [T, D]."""
    lengths = None if lengths is None else torch.tensor(lengths)
    nested = torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), lengths)
    return nested.transpose(1, 2) if values.dim() == 3 else nested


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
@pytest.mark.parametrize("key_lengths", [None, [1, 4, 2]], ids=["packed", "gaps"])
def test_jagged_tensors(heads, is_causal, key_lengths):
    q, k, v = leaves((9, *heads, 4), (11, *heads, 4), (11, *heads, 3))
    nested = [jagged(q, [0, 3, 4, 9]), *(jagged(x, [0, 2, 7, 11], key_lengths) for x in (k, v))]
    out = sdpa(*nested, is_causal=is_causal)
    assert out.shape == (*nested[0].shape[:-1], 3)
    sequences = zip(*(x.unbind() for x in nested), strict=True)
    expected = [plain(*sequence, is_causal=is_causal) for sequence in sequences]
    assert_close(list(out.unbind()), expected)
    pieces = zip((0, 3, 4), (3, 4, 9), (0, 2, 7), key_lengths or (2, 5, 4), strict=True)
    rows = [(q[a:b], k[c : c + n], v[c : c + n]) for a, b, c, n in pieces]
    expected = [plain(*(x.movedim(0, -2) for x in row), is_causal=is_causal) for row in rows]
    assert_same(out.values(), torch.cat(expected, -2), (q, k, v))


def test_a_jagged_batch_axis():
    (values,) = leaves((6, L, 4))
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 6]))
    assert_same(sdpa(x, x, x).values(), plain(values, values, values), [values])


def test_jagged_tensors_in_a_graph():
    torch.compiler.reset()
    (values,) = leaves((9, 2, 4))
    x = jagged(values, [0, 3, 9])
    function = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    outputs = [f(x, x, x, mw.window(1, 0)).values() for f in (function, sdpa)]
    assert_close(*outputs)


def refusals():
    q, k, v = inputs()
    x, other = jagged(normal(9, 2, 4), [0, 3, 9]), jagged(normal(9, 2, 4), [0, 4, 9])
    return {
        "2 axes or more": lambda: sdpa(q[0, 0, 0], k, v),
        "enable_gqa=True": lambda: sdpa(*inputs((2, 4), (2, 2))),
        "to divide those of query": lambda: sdpa(*inputs((2, 4), (2, 3)), enable_gqa=True),
        "leading axes to broadcast": lambda: sdpa(*inputs((2, 4), (3, 4))),
        r"attn_mask has shape \(2, 4, 5, 7\)": lambda: sdpa(*inputs((4,)), normal(2, 4, L, S)),
        r"mask has shape \(2, 5, 7\)": lambda: sdpa(q, k, v, normal(2, L, S)),
        "attn_mask has dtype torch.int64": lambda: sdpa(q, k, v, LOWER.long()),
        "attn_mask is a list": lambda: sdpa(q, k, v, [True] * S),
        r"causal_lower_right\(2, 7\)": lambda: sdpa(q, k, v, causal_lower_right(2, S)),
        "joined to a Plan": lambda: sdpa(q, k, v, mw.plan(None, q, k), is_causal=True),
        "is_causal is 'no'": lambda: sdpa(q, k, v, is_causal="no"),
        "dropout is 2": lambda: sdpa(q, k, v, dropout_p=2),
        "ndarray": lambda: sdpa(q, k.detach().numpy(), v),
        "one dtype": lambda: sdpa(q, k.float(), v),
        "torch.jagged for all three": lambda: sdpa(x, k, v),
        "nested inputs": lambda: sdpa(x, x, x, LOWER),
        "key and value have different offsets": lambda: sdpa(x, x, other),
        "CausalBias; expected causal": lambda: mw.attention(q, k, v, causal_upper_left(L, S)),
        "mask is PyTorch's CausalBias": lambda: mw.plan(causal_upper_left(L, S), q, k),
        "PyTorch's CausalBias": lambda: mw.causal() & causal_upper_left(L, S),
        "is a nested tensor": lambda: mw.attention(x, x, x),
    }


@pytest.mark.parametrize("message", refusals())
def test_what_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        refusals()[message]()


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_no_rank_copies_its_mask_or_inputs():
    script = """
        import re
        from pathlib import Path
        import torch
        from maskwise.torch import scaled_dot_product_attention as sdpa

        def mebibytes(field):
            status = Path("/proc/self/status").read_text()
            return int(re.search(field + r":\\s*(\\d+)", status)[1]) / 1024

        mask = torch.zeros(2, 1, 1, 2048, 2048, dtype=torch.bool)  # 4 MiB for each of the two.
        mask[..., :8] = True
        q = torch.ones(2, 16, 1, 2048, 1)
        keys = torch.ones(2, 1, 1, 2**16, 32)  # 8 MiB for each of the two.
        few = keys[..., :1, :].expand(2, 16, 1, 1, 32)
        sdpa(q[:, :2], q[:, :2], q[:, :2], mask)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = mebibytes("VmRSS")
        sdpa(*[q[0, :, 0]] * 3, mask[0, 0, 0])
        sdpa(q, q, q, mask)
        sdpa(few, keys, keys)
        sdpa(few[0, :, 0], keys[0, 0, 0], keys[0, 0, 0])
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(script)) < 32
