"""Attention through the registered operator, for compilers, tracers and function transforms."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import Array
from .._lowering import is_opaque
from .._masks import Mask
from .._options import LAYOUTS, Options
from .._plan import Plan
from . import _ops, _planning
from ._native import Inputs


def attend(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None, return_lse: bool
) -> Any:
    q, k, v, bias, sinks = inputs
    if q.is_nested or k.is_nested or v.is_nested:
        raise TypeError(
            "q, k or v is a nested tensor; expected strided ones. Pass their values() with a "
            "ragged mask, or call maskwise.torch.scaled_dot_product_attention."
        )
    if isinstance(mask, Mask) and is_opaque(mask):
        mask, bias = _planning.plan_with_bias(mask, bias, q, k, LAYOUTS[options[0]])
    out, lse, _ = _ops.attention(*arguments((q, k, v, bias, sinks), mask, options, seed))
    return (out, lse) if return_lse else out


def arguments(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | Tensor | None
) -> Any:
    """The fields of an `_ops.Call`."""
    flat: tuple[list[Tensor | None], str, tuple[int, ...]]
    if mask is None:
        flat = [], "", ()
    elif isinstance(mask, Plan):
        token = mask._token  # Never a copy, which would not keep the plan alive.
        flat = [token if isinstance(token, Tensor) else torch.from_numpy(token)], _ops.PLAN, ()
    else:
        flat = (
            [None if x is None else to_tensor(x) for x in mask._arrays],
            mask._steps,
            mask._numbers,
        )
    return (
        *inputs,
        _seed_tensor(seed, inputs[0].device) if options[3] > 0 else None,
        *flat,
        *options,
    )


def to_tensor(array: Array) -> Tensor:
    """Copies a NumPy array, since autograd would not notice a change to it before backward."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array).clone()
    return torch.from_numpy(array.copy())


def draw_seed(device: torch.device) -> Tensor:
    """From the device's own generator, so that each replay of a CUDA graph draws anew."""
    return torch.randint(2**63 - 1, (), device=device)


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if isinstance(seed, Tensor):
        return seed
    if seed is None:
        return draw_seed(device)
    if not -(2**63) <= seed < 2**63:
        seed = (seed + 2**63) % 2**64 - 2**63
    return torch.full((), seed, dtype=torch.int64, device=device)
