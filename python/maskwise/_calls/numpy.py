"""Attention on NumPy arrays."""

import secrets

import numpy as np

from .. import _core
from .._base.arrays import (
    Array,
    Inputs,
    describe,
    describe_inputs,
    describe_optional,
    is_tensor,
    to_numpy,
)
from .._base.options import Options, lse_shape
from .._base.threads import OWN_THREADS
from .._masks import Mask
from .checks import LARGE
from .plan import Plan, lower_argument


def attend(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None, return_lse: bool
) -> Array:
    q, k, v = _input(inputs[0], "q"), _input(inputs[1], "k"), _input(inputs[2], "v")
    described = describe_inputs((q, k, v, inputs[3], inputs[4]))
    if seed is None:
        seed = secrets.randbits(64) if options.dropout > 0 else 0
    native, _held = lower_argument(mask, q)
    if not 0 < q.size * v.size <= LARGE:
        _core.check(described, options, native)
    out = np.empty(q.shape[:-1] + v.shape[-1:], q.dtype)
    sum_type = np.float64 if q.dtype == np.float64 else np.float32
    lse = np.empty(lse_shape(q.shape, options.layout), sum_type) if return_lse else None
    outputs = (describe(out, "out"), describe_optional(lse, "lse"), None)
    _core.forward(described, native, options, seed, OWN_THREADS, outputs)
    return (out, lse) if return_lse else out


def _input(value: Array, argument: str) -> Array:
    if type(value) is not np.ndarray and is_tensor(value):
        raise TypeError(f"{argument} is a PyTorch tensor but q is not; expected one kind of array.")
    if not isinstance(value, (np.ndarray, list, tuple)):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{argument} is a {kind}; expected a NumPy, PyTorch or JAX array.")
    return to_numpy(value, argument)
