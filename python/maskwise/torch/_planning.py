"""Makes plans for tensors, out of sight of whatever is tracing or transforming the caller."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base import torch_private
from .._base.arrays import Array, to_host
from .._calls.plan import Plan, make_plan
from .._masks import Mask, as_mask, map_arrays
from .._masks.predicates import Predicate, with_tensors
from ._learned_masks import has_tangent, move_to_bias
from ._mode import in_forward_mode, is_eager, outside_graphs


def plan(mask: Mask | Array | None, q: Tensor, k: Array, layout: str) -> Plan:
    if is_eager():
        return _with_tensor_ticket(make_plan(mask, q, k, layout, q))
    _leave_graph()
    return _plan_on_values(mask, q, k, layout)


def _with_tensor_ticket(made: Plan) -> Plan:
    if not isinstance(made._ticket, Tensor):
        # In inference mode, torch.compile fails on NumPy inputs; autograd, on tensors made there.
        with torch.inference_mode(False):
            made._ticket = torch.from_numpy(made._ticket)
    return made


def plan_with_bias(
    mask: Mask, bias: Tensor | None, q: Tensor, k: Tensor, layout: str
) -> tuple[Plan, Tensor | None]:
    """A plan passes no gradient on, so the arrays that need one join the bias first."""
    _leave_graph()
    rest, bias = move_to_bias(mask, bias)
    return _plan_on_values(rest, q, k, layout), bias


def _leave_graph() -> None:
    if torch.compiler.is_dynamo_compiling():
        torch_private.graph_break(
            msg="maskwise can't plan, or read a predicate or a sparse mask, inside a graph. Call "
            "mw.plan outside the compiled function, and pass the Plan in."
        )


@outside_graphs
def _plan_on_values(mask: Mask | Array | None, q: Tensor, k: Array, layout: str) -> Plan:
    with torch_private.clear_transforms() as transforms, torch_private.disable_modes():

        def bare(x: Array) -> Array:
            return partial(_ask, x, transforms, q.device) if callable(x) else _unwrap(x, transforms)

        if mask is not None and not isinstance(mask, Plan):
            mask = map_arrays(as_mask(mask), bare)
        return _with_tensor_ticket(make_plan(mask, q, k, layout, np.empty(0)))


def _ask(
    predicate: Predicate, transforms: list[Any], device: torch.device, *indices: Array
) -> Array:
    """A predicate runs under the caller's transforms, to which tensors that it holds may belong."""
    listed = indices[0].shape[3] > 1  # In a region, only the keys lie along that axis.
    with torch_private.restore_transforms(transforms):
        answer = with_tensors(predicate, [axis.ravel() for axis in indices], device, listed)
    answers = to_host(_unwrap(answer, transforms)).numpy()
    return answers.reshape(1, 1, 1, -1) if listed else answers


def _unwrap(array: Array, transforms: list[Any]) -> Array:
    """torch.func.grad wraps every tensor that is made under it, constants too."""
    while isinstance(array, Tensor) and not array.requires_grad:
        if torch_private.is_batched(array) or torch_private.is_fake(array):
            raise ValueError(
                "plan: mask holds a tensor that is traced or mapped by vmap; expected one with "
                "values to read. Plan outside the transform, or give attention the Mask itself, "
                "without predicates and sparse arrays."
            )
        if _has_tangent(array, transforms):
            raise ValueError(
                "plan: mask holds a float array that has a tangent, which a plan's copy can't "
                "pass on. Give it to attention as bias, or detach it."
            )
        if not torch_private.is_tracking_gradients(array):
            break
        array = torch_private.unwrap(array)
    return array


def _has_tangent(array: Tensor, transforms: list[Any]) -> bool:
    """A tangent shows only while its own transform is the innermost, which is the first."""
    if not (array.is_floating_point() and in_forward_mode()):
        return False
    level = max(torch_private.level_of(array), 0)
    with torch_private.restore_transforms(transforms[len(transforms) - level :]):
        return has_tangent(array)
