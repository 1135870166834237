"""Plans for JAX arrays. XLA passes only arrays, so these hold a finished mask's."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from .. import _core
from .._lowering import lower
from .._masks import Mask, as_mask, window
from .._options import read_layout, row_shape
from .._plan import Plan
from .._threads import OWN_THREADS
from ._checks import check_mask
from ._masks import Shape, to_jax


@jax.tree_util.register_pytree_node_class
class ArrayPlan(Plan):
    def __init__(self, mask: Mask, shape: Shape) -> None:
        self._mask = mask
        self._shape = shape

    @cached_property
    def _native(self) -> _core.Plan:  # type: ignore[override]
        """For `to_dense`, `explain` and NumPy inputs."""
        native, _held = lower(self._mask, np.empty(0))
        return _core.plan(native, self._shape, OWN_THREADS)

    def tree_flatten(self) -> tuple[tuple[Mask], Shape]:
        return (self._mask,), self._shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, children: tuple[Mask]) -> "ArrayPlan":
        return cls(children[0], shape)


def plan(mask: Any, q: Any, k: Any, layout: str) -> Plan:
    shape = scores_shape(q, k, read_layout(layout))
    if isinstance(mask, Plan):
        return ArrayPlan(planned_mask(mask, shape), shape)
    mask = window(None, None) if mask is None else as_mask(mask)
    check_mask(mask, shape)
    return ArrayPlan(to_jax(mask, shape), shape)


def planned_mask(given: Plan, shape: Shape) -> Mask:
    if not isinstance(given, ArrayPlan):
        raise TypeError(
            "mask is a Plan for NumPy or PyTorch inputs, which XLA can't read. Make it from the "
            "JAX arrays, or pass its Mask."
        )
    if given._shape != shape:
        raise ValueError(f"mask is {given}, but these inputs need a plan for {shape}.")
    return given._mask


def scores_shape(q: Any, k: Any, layout: int) -> Shape:
    return *row_shape(np.shape(q), layout), row_shape(np.shape(k), layout, "k")[2]
