"""Ties the two passes to autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._base.options import lse_shape
from ._backward import Upstream, backward
from ._call import Call
from ._forward import forward
from ._softmax import log_sum_exp


class Attention(torch.autograd.Function):
    """Takes a `Call`, and q, k, v, bias and sinks. Returns the output and the log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> tuple[Tensor, Tensor]:
        out, statistics = forward(call, inputs)
        ctx.call = call
        ctx.save_for_backward(*inputs, out, statistics)
        ctx.set_materialize_grads(False)
        return out, log_sum_exp(statistics).reshape(lse_shape(out.shape, call.options.layout))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor | None, lse_gradient: Tensor | None) -> Any:
        # Under checkpointing this repeats the forward pass, so it comes before the ranks meet.
        q, k, v, bias, sinks, out, statistics = ctx.saved_tensors
        ctx.call.before_backward()
        if out_gradient is None:
            out_gradient = out.new_zeros(()).expand_as(out)
        upstream = Upstream(out, statistics, out_gradient, lse_gradient)
        return None, *backward(ctx.call, (q, k, v, bias, sinks), upstream, ctx.needs_input_grad[4])
