"""Brings SDPA's operands, of any rank and broadcast against each other, to [B, H, L, D]."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.options import Options
from .._calls.plan import Plan
from .._masks import Mask, arrays_of
from .._masks.expression import DENSE
from ._attend import attend


def attend_any_rank(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Plan | None,
    array: Tensor | None,
    options: Options,
    grouped: bool,
) -> Tensor:
    """`array` is a further mask, whose axes line up with those of the scores from the right."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and q_shape[1] == k_shape[1] == v_shape[1]
    ):
        return _attend((q, k, v) if array is None else (q, k, v, array), mask, options)

    leading = _leading_shape(q, k, v, grouped)
    if array is not None:
        _check_mask(array, (*leading, q_shape[-2], k_shape[-2]))
    rank = max(len(leading) + 2, 4)
    q, k, v = (_with_rank(x, rank) for x in (q, k, v))
    q = q.expand(*[1] * (rank - 2 - len(leading)), *leading, -1, -1)
    if k.shape[-3] != v.shape[-3]:
        heads = _common_multiple(k.shape[-3], v.shape[-3])
        k, v = _with_heads(k, heads), _with_heads(v, heads)
    operands = [q, k, v] if array is None else [q, k, v, _with_rank(array, rank)]
    out = _attend_batches(operands, mask, options)
    return out.view(*leading, *out.shape[-2:])


def _attend(operands: Sequence[Any], mask: Mask | Plan | None, options: Options) -> Tensor:
    """The operands are q, k, v and perhaps the array."""
    q, k, v = operands[:3]
    if len(operands) > 3:
        leaf = Mask(DENSE, (operands[3],))
        mask = leaf if mask is None else mask & leaf
    return attend((q, k, v, None, None), mask, options, None, False)  # type: ignore[no-any-return]


def _attend_batches(operands: Sequence[Any], mask: Mask | Plan | None, options: Options) -> Tensor:
    """All have one rank, and q has every batch axis in full."""
    batch = operands[0].shape[:-3]
    if len(batch) == 1:
        return _attend(operands, mask, options)
    # Where merging the batch axes would copy an operand, walk along the first of them instead. That
    # is not open to a mask that numbers the batch rows.
    counts_rows = isinstance(mask, Plan) or (mask is not None and len(arrays_of(mask)) > 0)
    if counts_rows or 0 in batch or all(_merges_freely(x, batch) for x in operands):
        out = _attend([_merge(x, batch) for x in operands], mask, options)
        return torch.unflatten(out, 0, batch)
    slices = [x.unbind() if len(x) == batch[0] else [x.squeeze(0)] * batch[0] for x in operands]
    return torch.stack([_attend_batches(x, mask, options) for x in zip(*slices, strict=True)])


def _merges_freely(x: Tensor, batch: Sequence[int]) -> bool:
    if math.prod(x.shape[:-3]) == 1:
        return True
    axes = [axis for axis, size in enumerate(batch) if size != 1]
    return x.shape[:-3] == batch and all(
        x.stride(axes[index - 1]) == x.stride(axes[index]) * x.shape[axes[index]]
        for index in range(1, len(axes))
    )


def _merge(x: Tensor, batch: Sequence[int]) -> Tensor:
    is_shared = math.prod(x.shape[:-3]) == 1
    return (x if is_shared else x.expand(*batch, -1, -1, -1)).flatten(0, -4)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]


def _common_multiple(first: int, second: int) -> int:
    """As math.lcm, which torch.compile can't apply to dynamic sizes."""
    multiple = first
    while second != 0 and multiple % second != 0:
        multiple += first
    return multiple if second != 0 else 0


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] in (1, heads):
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> list[int]:
    """The result's shape without its last two axes."""

    def refuse(expected: str) -> NoReturn:
        raise ValueError(
            f"query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and "
            f"{tuple(v.shape)}; expected {expected}."
        )

    if min(q.dim(), k.dim(), v.dim()) < 2:
        refuse("2 axes or more, ending in tokens and head size")
    leading = []
    for axis in range(-max(q.dim(), k.dim(), v.dim()), -2):
        sizes = [x.shape[axis] if x.dim() >= -axis else 1 for x in (q, k, v)]
        full = sizes[0]
        if axis == -3 and grouped:
            if any(size != full and (size == 0 or full % size != 0) for size in sizes):
                refuse("the heads of key and of value to divide those of query")
        else:
            for size in sizes:
                if full == 1:
                    full = size
                elif size != 1 and size != full:
                    advice = ". For grouped heads, pass enable_gqa=True" if axis == -3 else ""
                    refuse(f"their leading axes to broadcast{advice}")
        leading.append(full)
    return leading


def _check_mask(array: Tensor, scores: tuple[int, ...]) -> None:
    pairs = zip(array.shape[::-1], scores[::-1], strict=False)
    if array.dim() > len(scores) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"attn_mask has shape {tuple(array.shape)}; expected one that broadcasts to that of "
            f"the scores, {scores}. Axes line up from the right."
        )
