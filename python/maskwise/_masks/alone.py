"""Plans a mask when there are no inputs to give its shape."""

import numpy as np

from .. import _core
from .._base.arrays import Array, describe
from .._base.options import Shape, read_count
from .._base.threads import OWN_THREADS
from .expression import Expression, arrays_of
from .lowering import lower
from .predicates import find_evaluator


def plan_alone(
    mask: Expression,
    query_length: int,
    key_length: int,
    batch: int | None,
    heads: int | None,
    caller: str,
) -> tuple[_core.Plan, Shape]:
    """Returns the plan and its shape. Missing sizes are the least that the mask allows."""
    queries = read_count(query_length, f"{caller}: query_length")
    keys = read_count(key_length, f"{caller}: key_length")
    native, _held = lower(mask, None)
    implied = _core.smallest_shape(native, queries, keys)
    sizes = []
    for axis, (given, argument) in enumerate(((batch, "batch"), (heads, "heads"))):
        if given is None and implied[axis] == 1:
            for predicate in filter(callable, arrays_of(mask)):
                _refuse_if_read(predicate, axis, argument, caller)
        sizes.append(implied[axis] if given is None else read_count(given, f"{caller}: {argument}"))
    shape = (sizes[0], sizes[1], queries, keys)
    return _core.plan(native, shape, OWN_THREADS), shape


def _refuse_if_read(predicate: Array, axis: int, argument: str, caller: str) -> None:
    """A predicate that ignores an index gives an answer that is broadcast along its axis."""
    indices = [np.zeros(2 if other == axis else 1, np.int64) for other in range(4)]
    _, _, _, strides, _ = describe(find_evaluator(predicate)(predicate, indices), "the answer")
    if strides[axis] != 0:
        raise ValueError(
            f"{caller}: the predicate reads its {'bh'[axis]} index, and nothing in the mask says "
            f"how far that runs. Pass {argument}=."
        )
