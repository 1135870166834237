"""Makes masks pytrees of JAX: their arrays are the leaves, and the expression is static."""

import sys
import threading
from typing import Any

import numpy as np

from .._base.arrays import Array, is_compiling

_lock = threading.Lock()
_registered: set[type] = set()


def register_pytree(kind: type) -> None:
    """Does nothing until the program has imported JAX, so each new mask tries again."""
    jax = sys.modules.get("jax")
    if jax is None or is_compiling() or kind in _registered or not hasattr(jax, "tree_util"):
        return

    def flatten(mask: Any) -> tuple[list[Any], object]:
        return list(map(_child, mask._arrays)), mask._nodes

    with _lock:
        if kind not in _registered:
            jax.tree_util.register_pytree_node(
                kind, flatten, lambda nodes, x: kind(nodes, tuple(x))
            )
            _registered.add(kind)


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
