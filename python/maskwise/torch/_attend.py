"""Attention on PyTorch tensors: prepares the operands, and picks the route."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import Array, to_numpy
from .._masks import Mask
from .._options import Options
from .._plan import Plan
from . import _eager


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
    if not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(
            f"q is a PyTorch tensor, but k is a {type(k).__name__} and v a {type(v).__name__}; "
            "expected one kind of array."
        )
    if bias is not None and not isinstance(bias, Tensor):
        bias = torch.tensor(to_numpy(bias, "bias").copy())
    if sinks is not None and not isinstance(sinks, Tensor):
        sinks = torch.tensor(to_numpy(sinks, "sinks").copy())
    if torch.is_autocast_enabled("cpu"):
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    return _eager.attend((q, k, v, bias, sinks), mask, options, seed, return_lse)


def _autocast(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype("cpu"))
    return tensor
