"""Attention on PyTorch tensors: prepares the operands, and picks the route."""

from typing import Any

import torch
from torch import Tensor

from .._base import torch_private
from .._base.arrays import Array, Inputs, to_numpy
from .._base.options import LAYOUTS, Options, scores_shape
from .._calls.checks import check_inputs, check_mask
from .._calls.plan import Plan, check_shape
from .._masks import Mask, arrays_of
from .._masks.expression import is_opaque
from . import _eager, _ops, _planning
from ._mode import PLAIN_TYPES, is_eager


def attend(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None, return_lse: bool
) -> Any:
    q, k, v, bias, sinks = inputs
    # The usual call, with the fewest questions asked.
    if (
        type(q) is type(k) is type(v) is Tensor
        and bias is None
        and sinks is None
        and is_eager()
        and not (q.is_meta or torch_private.is_any_autocast_enabled())
    ):
        return _eager.attend(inputs, mask, options, seed, return_lse)
    inputs = prepare(inputs)
    if is_eager() and PLAIN_TYPES.issuperset(map(type, inputs)) and not q.is_meta:
        return _eager.attend(inputs, mask, options, seed, return_lse)
    call = operator_call(inputs, mask, options, seed)
    out, lse, _ = _ops.operators_for(call)[0](*call)
    return (out, lse) if return_lse else out


def prepare(inputs: Inputs) -> Inputs:
    """Makes tensors of them all, and follows autocast."""
    q, k, v, bias, sinks = inputs
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(
            f"q is a PyTorch tensor, but k is a {type(k).__name__} and v a {type(v).__name__}; "
            "expected one kind of array."
        )
    if bias is not None and not isinstance(bias, Tensor):
        bias = as_tensor(bias, "bias").to(q.device)
    if sinks is not None and not isinstance(sinks, Tensor):
        sinks = as_tensor(sinks, "sinks").to(q.device)
    return *autocast(q, k, v), bias, sinks


def operator_call(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None
) -> _ops.Call:
    """For compilers, tracers and function transforms."""
    q, k, v, bias, sinks = inputs
    if q.is_nested or k.is_nested or v.is_nested:
        raise TypeError(
            "q, k or v is a nested tensor; expected strided ones. Pass their values() with a "
            "ragged mask, or call maskwise.torch.scaled_dot_product_attention."
        )
    if isinstance(mask, Mask) and is_opaque(mask):
        mask, bias = _planning.plan_with_bias(mask, bias, q, k, LAYOUTS[options.layout])
    if not torch.compiler.is_dynamo_compiling() and (q.is_meta or type(q) not in PLAIN_TYPES):
        _check_without_values(inputs, mask, options)
    return _ops.write_call((q, k, v, bias, sinks), mask, options, seed)


def _check_without_values(inputs: Inputs, mask: Mask | Plan | None, options: Options) -> None:
    """Meta and fake tensors never reach the library. Symbolic sizes wait for the graph to run."""
    arrays = arrays_of(mask) if isinstance(mask, Mask) else ()
    if any(type(n) is not int for x in (*inputs, *arrays) if x is not None for n in x.shape):
        return
    check_inputs(inputs, options, mask)
    shape = scores_shape(inputs[0].shape, inputs[1].shape, options.layout)
    if isinstance(mask, Plan):
        check_shape(mask, shape)
    elif mask is not None and arrays:
        check_mask(mask, shape, lambda x: not isinstance(x, Tensor))


def as_tensor(value: Array, argument: str) -> Tensor:
    is_readable = isinstance(value, Tensor) or torch.compiler.is_dynamo_compiling()
    return _ops.to_tensor(value if is_readable else to_numpy(value, argument))


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not ((q.is_cpu or q.is_cuda) and torch.is_autocast_enabled(q.device.type)):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = (
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)
    )
    return q, k, v
