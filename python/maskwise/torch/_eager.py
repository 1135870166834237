"""Attention on ordinary tensors in eager mode, where every microsecond of overhead shows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._lowering import Lowered
from .._masks import Mask
from .._options import Options
from .._plan import Plan, lower_argument
from . import _native


def attend(
    inputs: _native.Inputs,
    mask: Mask | Plan | None,
    options: Options,
    seed: int | None,
    return_lse: bool,
) -> Any:
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if options[3] > 0 else 0
    lowered = lower_argument(mask)
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return _Attention.apply(*inputs, (mask, lowered, options, seed, return_lse))
    out, lse, _, _ = _native.forward(inputs, lowered[0], options, seed, return_lse, False)
    return (out, lse) if return_lse else out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        settings: tuple[Mask | Plan | None, Lowered, Options, int, bool],
    ) -> Any:
        mask, (native, ctx.held), ctx.options, ctx.seed, return_lse = settings
        inputs = (q, k, v, bias, sinks)
        out, lse, statistics, ctx.plan = _native.forward(
            inputs, native, ctx.options, ctx.seed, return_lse, True
        )
        ctx.save_for_backward(*inputs, out, statistics)
        if return_lse:
            ctx.set_materialize_grads(False)
            return out, lse
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor | None, lse_gradient: Tensor | None = None) -> Any:
        q, k, v, bias, sinks, out, statistics = ctx.saved_tensors
        if out_gradient is None:
            out_gradient = out.new_zeros(()).expand_as(out)
        gradients = _native.backward(
            (q, k, v, bias, sinks),
            ctx.plan,
            ctx.options,
            ctx.seed,
            out,
            statistics,
            out_gradient,
            lse_gradient,
            *ctx.needs_input_grad[3:5],
        )
        return *gradients, None
