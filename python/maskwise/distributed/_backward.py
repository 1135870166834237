"""The backward pass of one rank.

Given the merged output and statistics, the kernels' backward pass over a piece yields exactly that
piece's terms of each gradient. Keys and values are fetched again, so that between the passes a rank
holds only its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch import _native
from . import _softmax
from ._call import Call
from ._schedule import Piece, with_keys


class Upstream(NamedTuple):
    out: Tensor
    statistics: Tensor
    out_gradient: Tensor
    lse_gradient: Tensor | None

    def of(self, piece: Piece, axis: int) -> "Upstream":
        return Upstream(
            piece.rows.take(self.out, axis),
            piece.rows.take(self.statistics, 2),
            piece.rows.take(self.out_gradient, axis),
            None if self.lse_gradient is None else piece.rows.take(self.lse_gradient, -1),
        )


def backward(
    call: Call, inputs: _native.Inputs, upstream: Upstream, for_bias: bool
) -> _native.Inputs:
    """The gradients may be of a wider dtype than their inputs."""
    q, own_k, own_v, bias, sinks = inputs
    wide = upstream.statistics.dtype
    by_key = for_bias and bias is not None and bias.shape[-1] != 1
    dbias = torch.zeros_like(bias, dtype=wide) if by_key and bias is not None else None
    returns: list[Callable[[], None]] = []
    for piece, k, v in with_keys(call.pieces, own_k, own_v, call.axis):
        operands = call.operands(piece, q, k, v, bias)
        q_part, k_part, v_part, bias_part, _ = _differentiate(
            call, piece, operands, upstream.of(piece, call.axis), by_key
        )
        del k, v, operands  # Their memory serves the next stage.
        if dbias is not None and bias_part is not None:
            _add_to_bias(piece, dbias, bias_part)
        if piece.exchange is None:
            dq, dk, dv = q_part, k_part, v_part
            continue
        dq, dk, dv = dq.to(wide), dk.to(wide), dv.to(wide)
        piece.rows.add(dq, call.axis, q_part)
        while returns:  # The last stage's gradients have travelled during this one's work.
            returns.pop(0)()
        returns.append(piece.exchange.give_back(k_part, call.axis, dk))
        returns.append(piece.exchange.give_back(v_part, call.axis, dv))
        del q_part, k_part, v_part
    while returns:
        returns.pop(0)()

    to_sinks = None
    if sinks is not None:
        of_sinks = _softmax.of_sinks(sinks, upstream.statistics)
        to_sinks = _logit_gradient(call, upstream, of_sinks, None)
    if for_bias and bias is not None and not by_key:
        dbias = _row_sums(upstream, to_sinks).sum_to_size(bias.shape)
    return dq, dk, dv, dbias, None if to_sinks is None else to_sinks.sum((0, 2, 3))


def _differentiate(
    call: Call, piece: Piece, operands: _native.Inputs, upstream: Upstream, for_bias: bool
) -> _native.Inputs:
    settings = piece.plan, call.options, call.seed
    # The kernels take a bias with one key for a constant over the whole row.
    is_lone_key = for_bias and len(piece.keys) == 1
    arguments: Any = (*settings, *upstream, for_bias and not is_lone_key, False)
    dq, dk, dv, dbias, _ = _native.backward(operands, *arguments)
    if is_lone_key:
        out, _, statistics, _ = _native.forward(operands, *settings, False, True)
        assert statistics is not None
        assert operands[3] is not None
        dbias = _logit_gradient(call, upstream, statistics, out).sum_to_size(operands[3].shape)
    return dq, dk, dv, dbias, None


def _logit_gradient(call: Call, upstream: Upstream, part: Tensor, value: Tensor | None) -> Tensor:
    """Of one key's score in each row, as `[B, H, L, 1]`. `part` holds that key's statistics."""
    pull = -upstream.out.to(part.dtype)
    if value is not None:
        pull += value
    slope = call.by_rows(pull.mul_(upstream.out_gradient)).sum(-1, keepdim=True)
    if upstream.lse_gradient is not None:
        slope += upstream.lse_gradient.unsqueeze(-1)
    gradient = _softmax.share(part, upstream.statistics) * slope
    return gradient.where(_softmax.sees_keys(part).unsqueeze(-1), 0)


def _row_sums(upstream: Upstream, to_sinks: Tensor | None) -> Tensor:
    """The gradients of a row's scores add up to that of its log-sum-exp, less the sink's part."""
    sums = torch.zeros_like(upstream.statistics[..., :1])
    if upstream.lse_gradient is not None:
        sums += upstream.lse_gradient.unsqueeze(-1)
    if to_sinks is not None:
        sums -= to_sinks
    return sums.where(_softmax.sees_keys(upstream.statistics).unsqueeze(-1), 0)


def _add_to_bias(piece: Piece, total: Tensor, part: Tensor) -> None:
    if total.shape[-2] != 1:
        all_rows = total.new_zeros((*total.shape[:-1], part.shape[-1]))
        piece.rows.add(all_rows, -2, part)
        part = all_rows
    piece.keys.add(total, -1, part)
