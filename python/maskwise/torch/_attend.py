"""Attention on PyTorch tensors: prepares the operands, and picks the route."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import Array, to_numpy
from .._masks import Mask
from .._options import Options
from .._plan import Plan
from . import _eager, _planning, _traced
from ._mode import PLAIN_TYPES, is_eager


def attend(
    q: Tensor,
    k: Array,
    v: Array,
    mask: Mask | Plan | None,
    bias: Array | None,
    sinks: Array | None,
    options: Options,
    seed: int | None,
    return_lse: bool,
) -> Any:
    # The usual call, with the fewest questions asked.
    if (
        type(q) is type(k) is type(v) is Tensor
        and bias is None
        and sinks is None
        and is_eager()
        and not (q.is_meta or torch._C._is_any_autocast_enabled())
    ):
        return _eager.attend((q, k, v, None, None), mask, options, seed, return_lse)
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(
            f"q is a PyTorch tensor, but k is a {type(k).__name__} and v a {type(v).__name__}; "
            "expected one kind of array."
        )
    if bias is not None and not isinstance(bias, Tensor):
        bias = _to_tensor(bias, "bias").to(q.device)
    if sinks is not None and not isinstance(sinks, Tensor):
        sinks = _to_tensor(sinks, "sinks").to(q.device)
    if (q.is_cpu or q.is_cuda) and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
    inputs = (q, k, v, bias, sinks)
    if is_eager() and PLAIN_TYPES.issuperset(map(type, inputs)) and not q.is_meta:
        return _eager.attend(inputs, mask, options, seed, return_lse)
    return _traced.attend(inputs, mask, options, seed, return_lse)


def plan(mask: Mask | Array | None, q: Tensor, k: Array, layout: str) -> Plan:
    return (_planning.plan if is_eager() else _planning.plan_untraced)(mask, q, k, layout)


def _to_tensor(value: Array, argument: str) -> Tensor:
    compiling = torch.compiler.is_dynamo_compiling()
    return _traced.to_tensor(value if compiling else to_numpy(value, argument))


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(dtype)
    return tensor
