"""Attention on ordinary tensors in eager mode, where every microsecond of overhead shows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import torch_private
from .._base.arrays import Inputs
from .._base.options import LAYOUTS, Options, scores_shape
from .._calls.plan import Plan, lower_argument, make_plan
from .._masks import Mask, arrays_of
from .._masks.expression import needs_gradient
from . import _native, _ops, _transforms
from ._learned_masks import move_to_bias
from ._mode import is_eager


def attend(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: Any, return_lse: bool
) -> Any:
    if seed is not None:
        seed %= 2**64
    else:
        seed = _ops.draw_seed(inputs[0].device) if options.dropout > 0 else 0
    if torch.is_grad_enabled():
        if isinstance(mask, Mask) and needs_gradient(mask):
            mask, bias = move_to_bias(mask, inputs[3])
            inputs = (*inputs[:3], bias, inputs[4])
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return _Attention.apply(*inputs, (mask, options, seed, return_lse))
    native, _held = lower_argument(mask, inputs[0])
    out, lse, _, _ = _native.forward(inputs, native, options, seed, return_lse, False)
    return (out, lse) if return_lse else out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, k, v, bias, sinks, (mask, ctx.options, ctx.seed, return_lse) = arguments
        inputs = (q, k, v, bias, sinks)
        # Backward reads float masks where they lie. Those whose changes nothing counts are copied.
        ctx.versions = ()
        if isinstance(mask, Mask) and (arrays := arrays_of(mask)):
            floats: list[Any] = list(filter(_is_float, arrays))
            if all(isinstance(x, Tensor) and not x.is_inference() for x in floats):
                ctx.versions = [(x, torch_private.version(x)) for x in floats]
            else:
                mask = make_plan(mask, q, k, LAYOUTS[ctx.options.layout], q)
        native, ctx.held = lower_argument(mask, q)
        out, lse, statistics, ctx.plan = _native.forward(
            inputs, native, ctx.options, ctx.seed, return_lse, True
        )
        ctx.save_for_backward(*inputs, out, statistics)
        if return_lse:
            ctx.set_materialize_grads(False)
            return out, lse
        return out

    @staticmethod
    def backward(ctx: Any, out_gradient: Tensor | None, lse_gradient: Tensor | None = None) -> Any:
        q, k, v, bias, sinks, out, statistics = ctx.saved_tensors
        inputs = (q, k, v, bias, sinks)
        for array, version in ctx.versions:
            if torch_private.version(array) != version:
                raise RuntimeError(
                    f"mask, a float tensor of shape {tuple(array.shape)}, has been modified by an "
                    "inplace operation since the forward pass, and backward reads it again. "
                    "Change it after backward, or pass a clone or a Plan."
                )
        if out_gradient is None:
            out_gradient = out.new_zeros(()).expand_as(out)
        for_bias, for_sinks = ctx.needs_input_grad[3:5]
        upstream = (out, statistics, out_gradient, lse_gradient, for_bias, for_sinks)
        is_plain = _is_plain(out_gradient) and (lse_gradient is None or _is_plain(lse_gradient))
        if is_plain and is_eager() and not torch.is_grad_enabled():
            return *_native.backward(inputs, ctx.plan, ctx.options, ctx.seed, *upstream), None
        # The operator can be mapped, traced and differentiated. It saves its arrays, so behind the
        # plan's ticket go the float masks, which must not change until then either.
        plan = Plan(ctx.plan, scores_shape(q.shape, k.shape, ctx.options.layout), ctx.held)
        call = _ops.write_call(inputs, plan, ctx.options, ctx.seed)
        floats = [x.detach() for x, _ in ctx.versions if x.layout == torch.strided]
        call = call._replace(arrays=[*call.arrays, *floats])
        return *_transforms.gradients(call, *upstream), None


def _is_plain(gradient: Tensor) -> bool:
    """Autograd's is_grads_batched maps by an older vmap, which shows only in its tensors."""
    return type(gradient) is Tensor and not torch_private.is_legacy_batched(gradient)


def _is_float(array: object) -> bool:
    if isinstance(array, Tensor):
        return array.is_floating_point()
    return isinstance(array, np.ndarray) and array.dtype.kind not in "biu"
