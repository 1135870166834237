"""Runs SDPA on jagged nested tensors, as one packed row under a ragged mask."""

from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from .._base.options import Options
from .._calls.plan import Plan
from .._masks import Mask, ragged
from ._broadcast import attend_any_rank


def attend_jagged(
    q: Any,
    k: Any,
    v: Any,
    mask: Mask | Plan | None,
    array: Tensor | None,
    options: Options,
    grouped: bool,
) -> Tensor:
    axis = _jagged_axis(q, k, v)
    if axis == q.dim() - 2:
        if array is not None or isinstance(mask, Plan):
            raise TypeError(
                "attn_mask is a tensor or a Plan, but the sequences of nested inputs differ in "
                "length. Pass is_causal or a Mask, such as window(left, right)."
            )
        sequences = ragged(q.offsets(), k.offsets(), lengths=q.lengths(), key_lengths=k.lengths())
        mask = sequences if mask is None else sequences & mask
    else:  # What varies is the number of batch rows, and each attends to itself.
        _expect_same_layout(q, k, "query and key")
    _expect_same_layout(k, v, "key and value")
    out = attend_any_rank(q.values(), k.values(), v.values(), mask, array, options, grouped)
    return torch.nested.nested_tensor_from_jagged(
        out, q.offsets(), q.lengths(), axis, *torch_private.jagged_length_bounds(q)
    )


def _jagged_axis(q: Any, k: Any, v: Any) -> int:
    if not all(x.layout == torch.jagged for x in (q, k, v)):
        raise TypeError(
            f"query, key and value have layouts {q.layout}, {k.layout} and {v.layout}; with "
            "nested tensors, expected torch.jagged for all three. Build them with that layout."
        )
    axis = torch_private.jagged_axis(q)
    if axis == q.dim() - 1 or any(
        x.dim() != q.dim() or torch_private.jagged_axis(x) != axis or x.size(0) != q.size(0)
        for x in (k, v)
    ):
        raise ValueError(
            f"query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and "
            f"{tuple(v.shape)}; expected one rank, batch size and jagged axis, as in [B, H, j, D]."
        )
    return axis


def _expect_same_layout(a: Any, b: Any, names: str) -> None:
    for first, second in ((a.offsets(), b.offsets()), (a.lengths(), b.lengths())):
        if first is second:
            continue
        message = f"{names} have different offsets or lengths; expected them to be packed alike."
        if first is None or second is None:
            raise ValueError(message)
        if torch.compiler.is_compiling():
            torch_private.assert_async((first == second).all(), message)
        elif not torch.equal(first, second):
            raise ValueError(message)
