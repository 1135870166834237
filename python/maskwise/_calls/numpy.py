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
from .._base.options import Options, as_rows, for_each_batch_row, lse_shape, scores_shape
from .._base.threads import OWN_THREADS
from .._masks import Mask
from .checks import LARGE
from .plan import Plan, lower_argument


def attend(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None, return_lse: bool
) -> Array:
    q, k, v = _input(inputs[0], "q"), _input(inputs[1], "k"), _input(inputs[2], "v")
    described = describe_inputs((q, k, v, inputs[3], inputs[4]))
    native, _held = lower_argument(mask, q)
    if not 0 < q.size * v.size <= LARGE:
        _core.check(described, options, native)
    out = np.empty(q.shape[:-1] + v.shape[-1:], q.dtype)
    sum_type = np.float64 if q.dtype == np.float64 else np.float32
    lse = np.empty(lse_shape(q.shape, options.layout), sum_type) if return_lse else None
    outputs = (describe(out, "out"), describe_optional(lse, "lse"), None)
    _core.forward(described, native, options, _seed(seed, options), OWN_THREADS, outputs)
    return (out, lse) if return_lse else out


def weights(inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: int | None) -> Array:
    q, k = _input(inputs[0], "q"), _input(inputs[1], "k")
    bias, sinks = describe_optional(inputs[3], "bias"), describe_optional(inputs[4], "sinks")
    ones = np.ones((*k.shape[:-1], 1), k.dtype)
    operands = describe(q, "q"), describe(k, "k"), describe(ones, "v")
    native, _held = lower_argument(mask, q)
    _core.check((*operands, bias, sinks), options, native)
    shape = scores_shape(q.shape, k.shape, options.layout)
    sum_type = np.float64 if q.dtype == np.float64 else np.float32
    given = np.zeros((), sum_type) if bias is None else to_numpy(inputs[3], "bias")
    described = (*operands, describe(np.broadcast_to(given, shape), "bias"), sinks)
    call = options, _seed(seed, options), OWN_THREADS

    out, statistics = np.empty((*q.shape[:-1], 1), q.dtype), np.empty((*shape[:3], 2), sum_type)
    saved = describe(out, "out"), describe(statistics, "statistics")
    plan = _core.forward(described, native, *call, (saved[0], None, saved[1]))
    assert plan is not None
    lse_gradient = as_rows(out, options.layout).astype(sum_type)
    upstream = (*saved, describe(np.ones_like(out), "ones"), describe(lse_gradient, "lse"))
    dk, dv = (
        np.empty(for_each_batch_row(x.shape, q.shape, options.layout), q.dtype) for x in (k, ones)
    )
    found = np.empty(shape, sum_type)
    gradients = describe_inputs((np.empty(q.shape, q.dtype), dk, dv, found, None))
    _core.backward(described, plan, *call, upstream, gradients)
    return found.astype(q.dtype, copy=False)


def _seed(seed: int | None, options: Options) -> int:
    if seed is None:
        return secrets.randbits(64) if options.dropout > 0 else 0
    return seed


def _input(value: Array, argument: str) -> Array:
    if type(value) is not np.ndarray and is_tensor(value):
        raise TypeError(f"{argument} is a PyTorch tensor but q is not; expected one kind of array.")
    if not isinstance(value, (np.ndarray, list, tuple)):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{argument} is a {kind}; expected a NumPy, PyTorch or JAX array.")
    return to_numpy(value, argument)
