"""Runs the library's checks in Python, where a bad argument can still raise a plain error."""

from typing import Any

import jax
import numpy as np

from .. import _core
from .._arrays import describe, describe_optional, is_tracer
from .._lowering import lower
from .._masks import Mask
from .._options import Options
from .._threads import OWN_THREADS
from ._masks import Shape, steps_with_arrays


def check_inputs(q: Any, k: Any, v: Any, bias: Any, sinks: Any, options: Options) -> None:
    """Reads shapes and dtypes only. A call that sees nothing is cheap to explain."""
    inputs = (
        describe(_zeros_like(q), "q"),
        describe(_zeros_like(k), "k"),
        describe(_zeros_like(v), "v"),
        describe_optional(_zeros_like(bias), "bias"),
        describe_optional(_zeros_like(sinks), "sinks"),
    )
    _core.explain(inputs, ~_core.Mask(), options, OWN_THREADS)


def check_mask(mask: Mask, shape: Shape) -> None:
    """Checks all shapes, and the indices that are at hand. The handler clamps the others."""
    arrays: list[Any] = []
    for step, own in steps_with_arrays(mask):
        if step == "predicate":
            own = [np.True_]
        elif step == "dense" or not all(map(_is_on_host, own)):
            own = list(map(_zeros_like, own))
        arrays += own
    stand_in = Mask(mask._steps.replace("predicate", "dense"), mask._numbers, tuple(arrays))
    native, _held = lower(stand_in, None)
    _core.plan(native, shape, OWN_THREADS)


def _is_on_host(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    if is_tracer(array) or not array.is_fully_addressable:
        return False
    return all(device.platform == "cpu" for device in array.devices())


def _zeros_like(array: Any) -> Any:
    """Takes no memory."""
    if array is None:
        return None
    dtype = array.dtype if isinstance(array, jax.Array) else np.asarray(array).dtype
    return np.broadcast_to(np.zeros((), dtype), np.shape(array))
