"""Attention through the registered operator, for compilers, tracers and function transforms."""

from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from .._arrays import Array
from .._masks import Mask
from .._options import LAYOUTS, Options
from .._plan import Plan, make_plan
from . import _ops
from ._learned_masks import is_learned, move_to_bias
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
        if is_learned(mask):
            mask, bias = move_to_bias(mask, bias)
        mask = plan(mask, q, k, LAYOUTS[options[0]])
    out, lse, _ = _ops.attention(*arguments((q, k, v, bias, sinks), mask, options, seed))
    return (out, lse) if return_lse else out


def arguments(inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None) -> Any:
    """The fields of an `_ops.Call`."""
    flat: tuple[list[Tensor | None], str, tuple[int, ...]]
    if mask is None:
        flat = [], "", ()
    elif isinstance(mask, Plan):
        flat = [torch.from_numpy(mask._token)], _ops.PLAN, ()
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


def plan(mask: Mask | Plan | Array | None, q: Tensor, k: Tensor, layout: str) -> Plan:
    """Plans on real data, out of sight of whatever is tracing or transforming the caller."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(
            msg="maskwise can't plan, or read a predicate or a sparse mask, inside a graph. Call "
            "mw.plan outside the compiled function, and pass the Plan in."
        )
    return _plan_untraced(mask, q, k, layout)  # type: ignore[no-any-return]


@torch._disable_dynamo
def _plan_untraced(mask: Mask | Plan | Array | None, q: Tensor, k: Tensor, layout: str) -> Plan:
    if isinstance(mask, Tensor):
        mask = _unwrap(mask)
    elif isinstance(mask, Mask):
        mask = Mask(mask._steps, mask._numbers, tuple(map(_unwrap, mask._arrays)))
    with temporarily_clear_interpreter_stack(), _disable_current_modes():
        return make_plan(mask, q, k, layout)


def _unwrap(array: Array) -> Array:
    """torch.func.grad wraps every tensor that is made under it, constants too."""
    functorch = torch._C._functorch
    while isinstance(array, Tensor) and not array.requires_grad:
        if functorch.is_batchedtensor(array) or torch._subclasses.fake_tensor.is_fake(array):
            raise ValueError(
                "plan: mask holds a tensor that is traced or mapped by vmap; expected one with "
                "values to read. Plan outside the transform, or give attention the Mask itself, "
                "without predicates and sparse arrays."
            )
        if not functorch.is_gradtrackingtensor(array):
            break
        array = functorch.get_unwrapped(array)
    return array


def _is_opaque(mask: Mask) -> bool:
    """Whether it has a leaf that can't be an operator's argument."""
    return "predicate" in mask._steps or "sparse" in mask._steps


def _seed_tensor(seed: int | None) -> Tensor:
    if seed is None:
        return draw_seed()
    if not -(2**63) <= seed < 2**63:
        seed = (seed + 2**63) % 2**64 - 2**63
    return torch.full((), seed, dtype=torch.int64, device="cpu")
