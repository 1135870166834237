"""Attention through the registered operator, for compilers, tracers and function transforms."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import Array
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
    if isinstance(mask, Mask) and _is_opaque(mask):
        mask, bias = _planning.plan_with_bias(mask, bias, q, k, LAYOUTS[options[0]])
    out, lse, _ = _ops.attention(*arguments((q, k, v, bias, sinks), mask, options, seed))
    return (out, lse) if return_lse else out


def arguments(inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None) -> Any:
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
    return *inputs, _seed_tensor(seed) if options[3] > 0 else None, *flat, *options


def to_tensor(array: Array) -> Tensor:
    """Copies a NumPy array, since autograd would not notice a change to it before backward."""
    if isinstance(array, Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array).clone()
    return torch.from_numpy(array.copy())


def draw_seed() -> Tensor:
    return torch.randint(2**63 - 1, (), device="cpu")


def _is_opaque(mask: Mask) -> bool:
    """Whether it has a leaf that can't be an operator's argument."""
    return "predicate" in mask._steps or "sparse" in mask._steps


def _seed_tensor(seed: int | None) -> Tensor:
    if seed is None:
        return draw_seed()
    if not -(2**63) <= seed < 2**63:
        seed = (seed + 2**63) % 2**64 - 2**63
    return torch.full((), seed, dtype=torch.int64, device="cpu")
