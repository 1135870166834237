"""BlockMask as a mask, and the drop-ins for flex_attention and varlen_attn."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen
from torch.testing import assert_close

import maskwise as mw
from calls import make_call, normal
from effort import examples
from gpus import moved
from mask_specs import Causal, Dense, Ragged, Window
from maskwise._base import torch_private
from maskwise.torch import flex_attention, scaled_dot_product_attention, varlen_attn
from oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

SHAPE = (2, 4, 50, 70)
IDS = torch.tensor([[0] * 30 + [1] * 40, [0] * 9 + [1] * 61])
MASK_MODS = {
    "causal": lambda b, h, i, j: j <= i,
    "documents and heads": flex.and_masks(
        lambda b, h, i, j: IDS[b, i] == IDS[b, j], lambda b, h, i, j: torch.abs(i - j) < 9 * h
    ),
    "everything": flex.noop_mask,
}


def block_mask_and_pairs(name, block_size=16):
    made = flex.create_block_mask(MASK_MODS[name], *SHAPE, "cpu", BLOCK_SIZE=block_size)
    return made, flex.create_mask(MASK_MODS[name], *SHAPE, "cpu")


def check_with_gradients(call, attend):
    """`attend` gives the output and the log-sum-exp."""
    leaves = [moved(x).detach().requires_grad_() for x in (call.q, call.k, call.v)]
    out, lse = attend(*leaves)
    found = out, lse, *torch.autograd.grad(out, leaves, moved(call.out_gradient))
    names = ("out", "lse", "dq", "dk", "dv")
    Oracle(call).check({name: x.detach().cpu() for name, x in zip(names, found, strict=True)})


@pytest.mark.parametrize(
    ("ours", "theirs"), [(flex_attention, flex.flex_attention), (varlen_attn, varlen.varlen_attn)]
)
@pytest.mark.skipif(torch.__version__ < "2.16", reason="They follow the newest signatures.")
def test_the_signatures_are_pytorchs(ours, theirs):
    def read(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert read(ours) == read(theirs)


@pytest.mark.parametrize("name", MASK_MODS)
def test_both_passes_of_flex_attention(isa, name):
    block_mask, pairs = block_mask_and_pairs(name, (16, 8))
    call = make_call((*SHAPE, 8), Dense(pairs.numpy()), key_heads=2, value_size=5, scale=0.3)
    options = {"block_mask": block_mask, "scale": 0.3, "enable_gqa": True, "return_lse": True}
    check_with_gradients(call, lambda *inputs: flex_attention(*inputs, **options))


def test_auxiliary_results(isa):
    block_mask, pairs = block_mask_and_pairs("documents and heads")
    q, k = normal(2, 4, 50, 8), normal(1, 4, 70, 8, seed=1) * torch.linspace(0.5, 2, 70)[:, None]
    request = flex.AuxRequest(lse=True, max_scores=True)
    _, aux = flex_attention(moved(q), moved(k), moved(k), None, block_mask, return_aux=request)
    scores = (q @ k.mT / 8**0.5).where(pairs, -math.inf)
    assert_close([x.cpu() for x in aux], [scores.logsumexp(-1), scores.amax(-1)])


def test_it_agrees_with_pytorchs_on_rows_that_see_nothing_too():
    block_mask, _ = block_mask_and_pairs("documents and heads")
    inputs = [normal(2, 4, length, 8, seed=length) for length in (50, 70, 70)]
    options = {"block_mask": block_mask, "return_aux": flex.AuxRequest(lse=True)}
    ours, theirs = (x(*inputs, **options) for x in (flex_attention, flex.flex_attention))
    assert type(ours[1]) is flex.AuxOutput
    assert_close(ours, theirs)


@examples(30)
@given(st.data())
def test_drawn_blocks_are_full_or_partial_as_listed(data):
    lengths, sizes = (data.draw(st.tuples(*[st.integers(1, most)] * 2)) for most in (40, 9))
    leading = data.draw(st.tuples(st.sampled_from([1, 2]), st.sampled_from([1, 3])))
    blocks = [math.ceil(length / size) for length, size in zip(lengths, sizes, strict=True)]
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    kinds = torch.tensor(rng.integers(0, data.draw(st.integers(2, 3)), (*leading, *blocks)))
    partial, full = (
        ((kinds == kind).sum(-1).int(), (kinds != kind).int().argsort(-1).int()) for kind in (1, 2)
    )
    table = torch.tensor(rng.random((2, 3, *lengths)) < 0.5)
    block_mask = flex.BlockMask.from_kv_blocks(
        *partial,
        *(full if full[0].any() else (None, None)),
        sizes,
        lambda b, h, i, j: table[b, h, i, j],
        lengths,
        compute_q_blocks=False,
    )
    kinds = kinds.repeat_interleave(sizes[0], 2).repeat_interleave(sizes[1], 3)
    kinds = kinds[..., : lengths[0], : lengths[1]]
    found = mw.dense(block_mask).to_dense(*lengths, batch=2, heads=3)
    np.testing.assert_array_equal(found, (kinds == 2) | ((kinds == 1) & table))


def test_the_mask_mod_is_asked_only_around_partial_blocks():
    length, size, asked = 2**15, 128, []

    def causal(b, h, i, j):
        answers = j <= i
        while torch_private.is_batched(answers):
            answers = torch_private.unwrap(answers)
        asked.append(answers.numel())
        return j <= i

    rows = torch.arange(length // size, dtype=torch.int32)[None, None]
    lists = torch.ones_like(rows), rows[..., None], rows, rows[:, :, None].expand(1, 1, 256, 256)
    block_mask = flex.BlockMask.from_kv_blocks(*lists, size, causal, (length, length), False)
    x = torch.empty(2, 3, length, 1)
    assert mw.explain(x, x, x, block_mask).visible == pytest.approx(0.5, abs=1e-4)
    assert length * size <= sum(asked) < 8 * length * size  # Of 256 times as many pairs.


def test_a_block_mask_is_taken_wherever_a_mask_is():
    block_mask, pairs = block_mask_and_pairs("documents and heads")
    q, k = normal(2, 4, 50, 8), normal(2, 4, 70, 8, seed=1)
    options = {"dropout": 0.2, "seed": 3}
    wanted = mw.attention(q, k, k, pairs, **options)
    for mask in (block_mask, mw.plan(block_mask, q, k), block_mask | ~mw.window(None, None)):
        assert_close(mw.attention(q, k, k, mask, **options), wanted)
    arrays = q.numpy(), k.numpy(), k.numpy()
    assert_close(torch.tensor(mw.attention(*arrays, block_mask, **options)), wanted)
    for run in (
        lambda mask: mw.attention(q, k, k, mw.causal() & mask),
        lambda mask: mw.attention_weights(q, k, mask),
        lambda mask: scaled_dot_product_attention(q, k, k, mask, is_causal=True),
        lambda mask: torch.func.jvp(lambda q: mw.attention(q, k, k, mask), (q,), (q,)),
    ):
        assert_close(run(block_mask), run(pairs))
    jax = pytest.importorskip("jax")
    found = jax.jit(lambda *inputs: mw.attention(*inputs, block_mask, **options))(*arrays)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_code_that_compiles_flex_attention_keeps_working():
    block_mask, pairs = block_mask_and_pairs("causal")
    q, k = normal(2, 4, 50, 8), normal(2, 4, 70, 8, seed=1)
    compiled = torch.compile(flex_attention, backend="aot_eager")
    assert_close(compiled(q, k, k, block_mask=block_mask), mw.attention(q, k, k, pairs))


def test_other_lengths_are_refused():
    block_mask, x = block_mask_and_pairs("causal")[0], normal(2, 4, 70, 8)
    with pytest.raises(ValueError, match=r"block_mask has shape \(2, 4, 50, 70\).*\(51, 70\)"):
        flex_attention(x[:, :, :51], x, x, block_mask=block_mask)
    with pytest.raises(ValueError, match=r"mask has shape \(50, 70\)"):
        mw.attention(x[:, :, :51], x, x, block_mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda score, b, h, i, j: score}, "score_mod.*softcap.*relative_bias"),
        ({"kernel_options": {"BLOCK_M": 16}}, "kernel_options"),
        ({"return_lse": True, "return_aux": flex.AuxRequest()}, "return_lse and return_aux"),
        ({"block_mask": MASK_MODS["causal"]}, "block_mask is a function"),
        ({"query": normal(1, 4, 3, 8)}, "enable_gqa=True"),
        ({"value": normal(2, 3, 8)}, r"value has shape \(2, 3, 8\)"),
    ],
)
def test_what_flex_attention_refuses(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        flex_attention(**dict.fromkeys(("query", "key", "value"), normal(1, 2, 3, 8)) | options)


OFFSETS, KEY_OFFSETS = [0, 9, 9, 30, 37], [0, 20, 24, 40, 60]


@pytest.mark.parametrize(
    ("window_size", "band", "used"),
    [
        ((-1, -1), Window(None, None), None),
        ((-1, 0), Causal("bottom_right"), None),
        ((3, 1), Window(3, 1, "bottom_right"), [11, 4, 0, 20]),
    ],
)
def test_both_passes_of_varlen_attn(isa, window_size, band, used):
    mask = Ragged(OFFSETS, KEY_OFFSETS, None, used) & band
    call = make_call((1, 4, 37, 60, 8), mask, key_heads=2, scale=0.3)
    offsets, key_offsets, used = (
        x and moved(torch.tensor(x).int()) for x in (OFFSETS, KEY_OFFSETS, used)
    )
    options = {"scale": 0.3, "window_size": window_size, "enable_gqa": True, "seqused_k": used}

    def attend(*inputs):
        arguments = *(x[0].transpose(0, 1) for x in inputs), offsets, key_offsets, 21, 20
        out, lse = varlen_attn(*arguments, return_aux=varlen.AuxRequest(lse=True), **options)
        assert_close(varlen_attn(*arguments, **options), out)
        assert not lse.isneginf().any()
        return out.transpose(0, 1)[None], lse.where(lse != math.inf, -math.inf)[None]

    check_with_gradients(call, attend)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_table": torch.zeros(1, 1)}, "block_table.*seqused_k"),
        ({"num_splits": 1}, "num_splits"),
        ({"cu_seq_k": None}, "cu_seq_k is None"),
        ({"scale": -1.0}, "scale"),
        ({"window_size": 3}, "window_size"),
        ({"query": normal(3, 4, 8)}, "enable_gqa=True"),
        ({"key": normal(1, 3, 2, 8)}, "key has shape"),
    ],
)
def test_what_varlen_attn_refuses(options, message):
    arguments = dict.fromkeys(("query", "key", "value"), normal(3, 2, 8))
    arguments |= dict.fromkeys(("cu_seq_q", "cu_seq_k"), torch.tensor([0, 3]))
    with pytest.raises((ValueError, TypeError), match=message):
        varlen_attn(**arguments | options, max_q=3, max_k=3)
