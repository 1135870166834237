"""Attention on NumPy arrays."""

import secrets

import numpy as np

from . import _core
from ._arrays import Array, describe, describe_optional, is_tensor, to_numpy
from ._masks import Mask
from ._options import Options, lse_shape
from ._plan import Plan, lower_argument
from ._threads import OWN_THREADS


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Plan | None,
    bias: Array | None,
    sinks: Array | None,
    options: Options,
    seed: int | None,
    return_lse: bool,
) -> Array:
    q, k, v = _input(q, "q"), _input(k, "k"), _input(v, "v")
    inputs = (
        describe(q, "q"),
        describe(k, "k"),
        describe(v, "v"),
        describe_optional(bias, "bias"),
        describe_optional(sinks, "sinks"),
    )
    layout, _, _, dropout = options
    if seed is None:
        seed = secrets.randbits(64) if dropout > 0 else 0
    native, _held = lower_argument(mask, q)
    out = np.empty(q.shape[:-1] + v.shape[-1:], q.dtype)
    sum_type = np.float64 if q.dtype == np.float64 else np.float32
    lse = np.empty(lse_shape(q.shape, layout), sum_type) if return_lse else None
    outputs = (describe(out, "out"), describe_optional(lse, "lse"), None)
    _core.forward(inputs, native, options, seed, OWN_THREADS, outputs)
    return (out, lse) if return_lse else out


def _input(value: Array, argument: str) -> Array:
    if is_tensor(value):
        raise TypeError(f"{argument} is a PyTorch tensor but q is not; expected one kind of array.")
    if not isinstance(value, np.ndarray | list | tuple):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{argument} is a {kind}; expected a NumPy, PyTorch or JAX array.")
    return to_numpy(value, argument)
