"""Brings masks and plans to JAX arrays, which are all that XLA passes."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import _core
from .._base.arrays import is_tensor, is_tracer, to_numpy
from .._base.options import Shape, read_layout, scores_shape
from .._base.threads import OWN_THREADS
from .._calls.checks import check_mask
from .._calls.plan import Plan, check_shape
from .._masks import Mask, as_mask, lower, map_arrays, window
from .._masks.pytrees import refuse_wrapping
from .._masks.sparse import is_sparse, with_entries
from ._predicates import bits_of, evaluate


@jax.tree_util.register_pytree_node_class
class ArrayPlan(Plan):
    """Holds a checked mask, in arrays that can't change and with its predicates evaluated."""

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
    shape = scores_shape(np.shape(q), np.shape(k), read_layout(layout))
    return ArrayPlan(_settled(window(None, None) if mask is None else mask, shape), shape)


def as_operand(mask: Mask | Plan, shape: Shape) -> Mask:
    """As the handler reads it: a predicate holds its bits, and a sparse matrix its entries."""
    in_entries = with_entries(_settled(mask, shape))
    return map_arrays(in_entries, lambda x: bits_of(x) if callable(x) else _as_array(x))


def _settled(mask: Any, shape: Shape) -> Mask:
    if isinstance(mask, ArrayPlan):
        check_shape(mask, shape)
        return mask._mask
    if isinstance(mask, Plan):
        raise TypeError(
            "mask is a Plan for NumPy or PyTorch inputs, which XLA can't read. Make it from the "
            "JAX arrays, or pass its Mask."
        )
    checked = as_mask(mask)
    check_mask(checked, shape, _is_on_host)  # The handler clamps the indices that this can't read.
    return map_arrays(checked, partial(_settle, shape=shape))


def _is_on_host(array: Any) -> bool:
    if not isinstance(array, Array):
        return True
    if is_tracer(array) or not array.is_fully_addressable:
        return False
    return all(device.platform == "cpu" for device in array.devices())


def _settle(array: Any, shape: Shape) -> Any:
    if callable(array):
        return evaluate(array, shape)
    if not is_sparse(array):
        return _as_array(array)
    if is_tensor(array) or array.ndim != 2:
        raise TypeError(
            f"mask is a sparse {type(array).__name__} of shape {tuple(array.shape)}; with JAX "
            "inputs, expected a SciPy matrix with two axes. For more, use select()."
        )
    return array.copy()


def _as_array(array: Any) -> Array:
    if isinstance(array, Array):
        return array
    array = to_numpy(array, "mask")
    refuse_wrapping(array)
    return jnp.array(array)  # A copy, since the call may run after the original has changed.
