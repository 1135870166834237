"""Makes plans for tensors, out of sight of whatever is tracing or transforming the caller."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import (
    temporarily_clear_interpreter_stack,
    temporarily_restore_interpreter_stack,
)
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from .._arrays import Array, to_host
from .._masks import Mask
from .._plan import Plan, make_plan
from .._predicates import Predicate, with_tensors
from ._learned_masks import is_learned, move_to_bias


def plan(mask: Mask | Array | None, q: Tensor, k: Array, layout: str) -> Plan:
    return _with_tensor_token(make_plan(mask, q, k, layout, q))


def _with_tensor_token(made: Plan) -> Plan:
    if not isinstance(made._token, Tensor):
        # In inference mode, torch.compile fails on NumPy inputs; autograd, on tensors made there.
        with torch.inference_mode(False):
            made._token = torch.from_numpy(made._token)
    return made


def plan_untraced(mask: Mask | Array | None, q: Tensor, k: Array, layout: str) -> Plan:
    _leave_graph()
    made: Plan = _plan_on_values(mask, q, k, layout)
    return made


def plan_with_bias(
    mask: Mask, bias: Tensor | None, q: Tensor, k: Tensor, layout: str
) -> tuple[Plan, Tensor | None]:
    """A plan passes no gradient on, so the arrays that need one join the bias first."""
    _leave_graph()
    rest, bias = move_to_bias(mask, bias) if is_learned(mask) else (mask, bias)
    return _plan_on_values(rest, q, k, layout), bias


def _leave_graph() -> None:
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(
            msg="maskwise can't plan, or read a predicate or a sparse mask, inside a graph. Call "
            "mw.plan outside the compiled function, and pass the Plan in."
        )


@_disable_dynamo
def _plan_on_values(mask: Mask | Array | None, q: Tensor, k: Array, layout: str) -> Any:
    with temporarily_clear_interpreter_stack() as transforms, _disable_current_modes():
        if isinstance(mask, Mask):
            arrays = [
                partial(_ask, x, transforms, q.device) if callable(x) else x for x in mask._arrays
            ]
            mask = Mask(mask._steps, mask._numbers, tuple(map(_unwrap, arrays)))
        return _with_tensor_token(make_plan(_unwrap(mask), q, k, layout, np.empty(0)))


def _ask(
    predicate: Predicate, transforms: list[Any], device: torch.device, *indices: Array
) -> Array:
    """A predicate runs under the caller's transforms, to which tensors that it holds may belong."""
    with temporarily_restore_interpreter_stack(transforms):
        answer = with_tensors(predicate, [axis.ravel() for axis in indices], device)
    return to_host(_unwrap(answer)).numpy()


def _unwrap(array: Array) -> Array:
    """torch.func.grad wraps every tensor that is made under it, constants too."""
    functorch = torch._C._functorch
    while isinstance(array, Tensor) and not array.requires_grad:
        if functorch.is_batchedtensor(array) or is_fake(array):
            raise ValueError(
                "plan: mask holds a tensor that is traced or mapped by vmap; expected one with "
                "values to read. Plan outside the transform, or give attention the Mask itself, "
                "without predicates and sparse arrays."
            )
        if not functorch.is_gradtrackingtensor(array):
            break
        array = functorch.get_unwrapped(array)
    return array
