"""Attention's weights as its output, in any framework: each key's value marks that key.

It takes time cubic in length, and so serves only where an adapter's `weights` can't.
"""

from collections.abc import Callable
from typing import Any

from .._base.arrays import Array, Inputs, is_tensor, to_numpy
from .._base.options import LAYOUTS, Options, row_shape

WIDEST = 4096  # Of a value.


def by_one_hot_values(
    attend: Callable[[Inputs], Array], functions: Any, inputs: Inputs, options: Options
) -> Array:
    """`functions` is the framework's module of NumPy's names."""
    q, k, _, bias, sinks = inputs
    k = k if hasattr(k, "shape") else to_numpy(k, "k")
    name = LAYOUTS[options.layout].replace("t", "s")
    keys = row_shape(k.shape, options.layout, "k")[2]
    tokens = functions.arange(max(keys, 1), **{"device": k.device} if is_tensor(k) else {})
    along_keys = tokens[:keys].reshape([keys if axis == "s" else 1 for axis in name])
    parts = []
    for first in range(0, len(tokens), WIDEST):
        marks = functions.asarray(along_keys == tokens[first : first + WIDEST], dtype=k.dtype)
        v = functions.broadcast_to(marks, (*k.shape[:-1], marks.shape[-1]))
        parts.append(attend((q, k, v, bias, sinks)))
    found = functions.concatenate(parts, -1)[..., :keys]
    if name == "shd":
        return found.swapaxes(0, 1)[None]
    found = found.swapaxes(0, 1) if name == "sbhd" else found
    return found if name == "bhsd" else found.swapaxes(1, 2)
