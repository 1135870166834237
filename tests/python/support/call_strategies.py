"""Hypothesis strategies for whole calls: shapes, strides, dtypes, threads and options."""

import math

import torch
from hypothesis import strategies as st

from calls import DTYPES, LAYOUTS, Call, normal
from mask_strategies import broadcast_shapes, masks
from oracle import sum_type

SHORT = st.integers(0, 40) | st.sampled_from([17, 33, 16, 1])
# Around the edges of 16-row strips, 96-key tiles and 256-row blocks.
LONG = st.sampled_from([97, 64, 96, 129, 193, 255, 256, 257, 300, 530]) | st.integers(41, 400)
LENGTHS = SHORT | LONG
HEAD_SIZES = st.sampled_from([8, 16, 1, 3, 7, 17, 24, 32, 33, 64, 80])

sometimes = st.sampled_from([False, False, True])


@st.composite
def shapes(draw, queries=LENGTHS, keys=LENGTHS, most_pairs=400_000):
    """(B, H, Lq, Lk), with as many batch rows and heads as `most_pairs` leaves room for."""
    length = draw(queries)
    key_length = length if queries is keys and draw(st.booleans()) else draw(keys)
    room = max(1, most_pairs // max(1, length * key_length))
    heads = draw(st.sampled_from([h for h in (2, 1, 3, 4, 6) if h <= room]))
    return draw(st.integers(1, min(3, room // heads))), heads, length, key_length


@st.composite
def tensors(draw, name, shape, dtype):
    """Normal numbers, in any order in memory, and perhaps sliced or expanded.

    The name is part of the seed, since Hypothesis likes to draw one number twice.
    """
    x = normal(*shape, dtype=dtype, seed=(draw(st.integers(0, 2**32)), *name.encode()))
    kind = draw(st.sampled_from(["plain", "plain", "permuted", "sliced", "stepped", "expanded"]))
    if kind == "plain" or x.numel() == 0 or not shape:
        return x
    axis = draw(st.integers(0, len(shape) - 1))
    if kind == "expanded":
        return x.narrow(axis, 0, 1).expand(shape)
    if kind == "permuted":
        order = draw(st.permutations(range(len(shape))))
        return torch.empty_permuted(shape, order, dtype=dtype).copy_(x)
    # NaN surrounds the view, so that reading past its edge shows.
    room = [2 * size + 1 if index == axis else size for index, size in enumerate(shape)]
    part = slice(1, None, 2) if kind == "stepped" else slice(1, 1 + shape[axis])
    return torch.full(room, math.nan, dtype=dtype)[(slice(None),) * axis + (part,)].copy_(x)


@st.composite
def calls(
    draw, shapes, masks=lambda shape: masks(shape) | st.none(), head_sizes=HEAD_SIZES, dtype=None
):
    shape = batch, heads, queries, keys = draw(shapes)
    mask = draw(masks(shape))
    dtype = dtype or draw(st.sampled_from([torch.float32, *DTYPES]))
    key_heads = draw(st.sampled_from([n for n in range(heads, 0, -1) if heads % n == 0]))
    size = draw(head_sizes)
    value_size = draw(head_sizes) if draw(sometimes) else size
    key_batch, value_batch = (1 if draw(sometimes) else batch for _ in "kv")
    call = Call(
        q=draw(tensors("q", (batch, heads, queries, size), dtype)),
        k=draw(tensors("k", (key_batch, key_heads, keys, size), dtype)),
        v=draw(tensors("v", (value_batch, key_heads, keys, value_size), dtype)),
        out_gradient=draw(tensors("out_gradient", (batch, heads, queries, value_size), dtype)),
        mask=mask,
        layout=draw(st.sampled_from(LAYOUTS if batch == 1 else LAYOUTS[:3])),
        threads=draw(st.integers(1, 5)),
        planned=draw(sometimes),
        return_lse=draw(st.booleans()),
    )
    other_dtypes = st.sampled_from([dtype, sum_type(dtype)])
    if draw(sometimes):
        call.bias = draw(tensors("bias", draw(broadcast_shapes(shape)), draw(other_dtypes)))
    if draw(sometimes):
        call.sinks = draw(tensors("sinks", (heads,), draw(other_dtypes)))
    if call.return_lse and draw(st.booleans()):
        call.lse_gradient = draw(tensors("lse_gradient", shape[:3], sum_type(dtype)))
    if draw(sometimes):
        call.scale = draw(st.sampled_from([0.5, -1.0, 2.0, 0.0])) / math.sqrt(size)
    if draw(sometimes):
        call.softcap = draw(st.sampled_from([2.0, 0.5, 30.0]))
    if draw(sometimes):
        call.dropout = draw(st.sampled_from([0.5, 0.1, 0.9]))
        call.seed = draw(st.integers(0, 2**64 - 1))
    return call
