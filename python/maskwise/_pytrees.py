"""Makes masks pytrees of JAX: their arrays are the leaves, and the expression is static."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import Array

if TYPE_CHECKING:
    from ._masks import Mask

_lock = threading.Lock()
_is_registered = False


def register_pytree(kind: type[Mask]) -> None:
    """Does nothing until the program has imported JAX, so each new mask tries again."""
    global _is_registered
    if _is_registered or not hasattr(sys.modules.get("jax"), "tree_util"):
        return

    def unflatten(expression: tuple[str, tuple[int, ...]], arrays: Any) -> Mask:
        return kind(*expression, tuple(arrays))

    with _lock:
        if not _is_registered:
            sys.modules["jax"].tree_util.register_pytree_node(kind, _flatten, unflatten)
            _is_registered = True


def _flatten(mask: Mask) -> tuple[list[Any], tuple[str, tuple[int, ...]]]:
    return [_child(array) for array in mask._arrays], (mask._steps, mask._numbers)


def _child(array: Array) -> Any:
    """A Partial holds a predicate as static data, and its bound arguments as leaves."""
    jax = sys.modules["jax"]
    if callable(array) and not isinstance(array, jax.tree_util.Partial):
        return jax.tree_util.Partial(array)
    refuse_wrapping(array)
    return array


def refuse_wrapping(array: Array) -> None:
    """Without its 64-bit mode, JAX drops the upper half of each integer, and says nothing."""
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size):
        return
    narrow = np.iinfo(sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype))
    if narrow.bits < 8 * array.itemsize:
        for value in (array.max(), array.min()):
            if not narrow.min <= value <= narrow.max:
                raise ValueError(
                    f"mask holds {value}, which doesn't fit JAX's {narrow.dtype}. Use smaller "
                    "numbers, or turn jax_enable_x64 on."
                )
