"""maskwise.flash_attn means what flash-attn 2 documents, by float64 math."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calls import DTYPES, make_call, normal, threads
from effort import examples
from mask_specs import Dense
from maskwise import flash_attn
from maskwise.flash_attn import flash_attn_func, flash_attn_varlen_func
from oracle import Oracle
from processes import run_script

SIDES = st.integers(-3, -1) | st.integers(0, 12) | st.integers(0, 200)
OPTIONS = st.fixed_dictionaries(
    {
        "softmax_scale": st.sampled_from([None, 0.5]),
        "causal": st.booleans(),
        "window_size": st.tuples(SIDES, SIDES),
        "softcap": st.sampled_from([0.0, 3.0]),
        "deterministic": st.booleans(),
    }
)
LENGTHS = st.integers(0, 20) | st.integers(0, 150)


def added(queries, keys, slopes, options):
    """[H, Lq, Lk] to add to the scores of one sequence."""
    distance = np.arange(keys) - (np.arange(queries)[:, None] + keys - queries)
    left, right = (math.inf if side < 0 else side for side in options["window_size"])
    shown = (-left <= distance) & (distance <= (0 if options["causal"] else right))
    return np.where(shown, -slopes.double().numpy()[:, None, None] * abs(distance), -math.inf)


def draw_slopes(data, rows):
    """The argument, and what it means for each row."""
    shape = data.draw(st.sampled_from([None, (4,), (rows, 4)]))
    slopes = None if shape is None else normal(*shape).abs() / 4
    return slopes, (torch.zeros(4) if slopes is None else slopes).expand(rows, 4)


def check(attend, array, options, data):
    """`attend` takes [B, L, H, D], and gives that and the log-sum-exp."""
    call = make_call(
        (*array.shape, 8),
        Dense(array),
        dtype=data.draw(st.sampled_from(DTYPES)),
        key_heads=data.draw(st.sampled_from([4, 2, 1])),
        scale=options["softmax_scale"],
        softcap=options["softcap"] or None,
    )
    leaves = [x.transpose(1, 2).requires_grad_() for x in (call.q, call.k, call.v)]
    out, lse = attend(*leaves)
    gradients = torch.autograd.grad(out, leaves, call.out_gradient.transpose(1, 2))
    names = ("out", "dq", "dk", "dv")
    results = {n: x.detach().transpose(1, 2) for n, x in zip(names, (out, *gradients), strict=True)}
    assert not (lse == -math.inf).any()
    with threads(1):
        Oracle(call).check(results | {"lse": lse.detach().where(lse != math.inf, -math.inf)})


@examples(40)
@given(st.data(), OPTIONS, LENGTHS, LENGTHS)
def test_batches(data, options, queries, keys):
    slopes, by_row = draw_slopes(data, 2)

    def attend(q, k, v):
        return flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options)[:2]

    check(attend, np.stack([added(queries, keys, row, options) for row in by_row]), options, data)


@examples(40)
@given(st.data(), OPTIONS, st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=4))
def test_variable_lengths(data, options, lengths):
    slopes, by_row = draw_slopes(data, len(lengths))
    offsets = np.cumsum([(0, 0), *lengths], 0)
    spare = data.draw(st.integers(0, 3))  # Tokens past the last sequence.
    array = np.full((1, 4, *(offsets[-1] + spare)), -math.inf)
    for ((q0, k0), (q1, k1)), row in zip(itertools.pairwise(offsets), by_row, strict=True):
        array[0, :, q0:q1, k0:k1] = added(q1 - q0, k1 - k0, row, options)

    def attend(q, k, v):
        sequences = *torch.tensor(offsets.T, dtype=torch.int32), *np.max(lengths, 0)
        out, lse, _ = flash_attn_varlen_func(
            q[0], k[0], v[0], *sequences, alibi_slopes=slopes, return_attn_probs=True, **options
        )
        return out[None], lse[None]

    check(attend, array, options, data)


COMMON = (
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs"
)
SEQUENCES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {COMMON}",
    "flash_attn_qkvpacked_func": f"qkv {COMMON}",
    "flash_attn_kvpacked_func": f"q kv {COMMON}",
    "flash_attn_varlen_func": f"q k v {SEQUENCES} {COMMON} block_table",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {COMMON}",
    "flash_attn_varlen_kvpacked_func": f"q kv {SEQUENCES} {COMMON}",
}


@pytest.mark.parametrize("name", SIGNATURES)
@pytest.mark.parametrize("causal", [False, True])
def test_every_form_agrees_with_the_plain_one(name, causal):
    function = getattr(flash_attn, name)
    parameters = list(inspect.signature(function).parameters)
    assert parameters == SIGNATURES[name].split()

    whole = normal(1, 9, 3, 2, 8).requires_grad_()
    qkv = whole[0] if "varlen" in name else whole
    given = dict(zip("qkv", qkv.unbind(-3), strict=True), qkv=qkv, kv=qkv[..., 1:, :, :])
    given |= {x: torch.tensor([0, 9]) if "cu_" in x else 9 for x in parameters if "seqlen" in x}
    options = 0.3, 0.6, causal, (3, 2), 2.0, torch.tensor([0.5, 0.1])
    torch.manual_seed(0)
    got = function(*(given[x] for x in parameters if x in given), *options).view(1, 9, 2, 8)
    torch.manual_seed(0)
    wanted = flash_attn_func(*whole.unbind(2), *options)
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), whole)) for x in (got, wanted)))


def test_dropout_keeps_its_share_and_scales_it():
    zeros = torch.zeros(1, 64, 2, 64)
    weights = flash_attn_func(zeros, zeros, zeros + torch.eye(64)[:, None], 0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 64 / 0.75])
    assert (weights > 0).float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_under_compile():
    x, offsets, slopes = normal(9, 2, 8), torch.tensor([0, 4, 9]), torch.tensor([0.5, 0.1])

    def attend(x):
        return flash_attn_varlen_func(
            x, x, x, offsets, offsets, 5, 5, causal=True, window_size=(2, 0), alibi_slopes=slopes
        )

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), attend(x))


def test_alibi_makes_no_square():
    pytest.importorskip("resource")
    grown = run_script("""
        import resource, sys, torch
        from maskwise.flash_attn import flash_attn_func

        def peak_after(length):
            x = torch.ones(1, length, 2, 4, requires_grad=True)
            out = flash_attn_func(x, x, x, window_size=(8, 8), alibi_slopes=torch.ones(2))
            out.sum().backward()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return peak * (1 if sys.platform == "darwin" else 1024)

        print(-peak_after(100) + peak_after(93_600))
    """)
    assert int(grown) < 93_600**2 / 64


X = torch.ones(6, 2, 4)
CUTS = torch.tensor([0, 2, 6])


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"block_table": CUTS}, ValueError, "block_table is given"),
        ({"dropout_p": 0.1, "return_attn_probs": True}, ValueError, "never stores"),
        ({"alibi_slopes": torch.ones(3, 2)}, ValueError, r"expected \(2,\) or \(2, 2\)"),
        ({"alibi_slopes": [0.5, 0.5]}, TypeError, "alibi_slopes is of type list"),
        ({"window_size": 4}, TypeError, "window_size is 4"),
        ({"q": X[None]}, ValueError, "q has shape .* expected 3 axes"),
        ({"k": X.numpy()}, TypeError, "k is a ndarray"),
        ({"cu_seqlens_q": CUTS.flip(0)}, ValueError, r"offsets\[1\]"),
        ({"cu_seqlens_k": CUTS + 1, "alibi_slopes": X[0, :, :2]}, ValueError, r"key_offsets\[2\]"),
    ],
)
def test_mistakes(changes, kind, message):
    arguments = {"q": X, "k": X, "v": X, "cu_seqlens_q": CUTS, "cu_seqlens_k": CUTS}
    with pytest.raises(kind, match=message):
        flash_attn_varlen_func(**arguments | changes, max_seqlen_q=4, max_seqlen_k=4)


def test_a_packed_tensor_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"expected \[B, L, 3, H, D\]"):
        flash_attn.flash_attn_qkvpacked_func(torch.ones(1, 6, 2, 2, 4))
