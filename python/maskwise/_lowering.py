"""Turns a Mask into the compiled library's own, for one call."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from . import _core
from ._arrays import Array, Descriptor, describe, describe_on_host
from ._masks import ARRAY_ARGUMENTS, UNBOUNDED, Mask
from ._predicates import evaluator_for, find_evaluator
from ._sparse import describe_sparse

Lowered: TypeAlias = tuple[_core.Mask | _core.Plan, object]
"""What the library takes as a mask, and an object to hold for as long as that is used."""

NO_MASK = (_core.Mask(), None)


def lower(mask: Mask, like: Array | None) -> tuple[_core.Mask, object]:
    """Predicates get indices like `like`. Without it, the mask is for planning on the CPU."""
    if mask._steps == "dense" and like is not None:  # The usual mask, with the fewest questions.
        descriptor = describe(mask._arrays[0], "mask")
        return _core.dense(descriptor), descriptor
    read = describe_on_host if like is None or is_opaque(mask) else describe
    numbers = iter(mask._numbers)
    arrays = iter(mask._arrays)
    held: list[object] = []
    stack: list[_core.Mask] = []
    for step in mask._steps.split():
        if step == "window":
            left, right, bottom_right = next(numbers), next(numbers), next(numbers)
            stack.append(_core.window(_bound(left), _bound(right), bool(bottom_right)))
        elif step == "~":
            stack.append(~stack.pop())
        elif step in "&|":
            second = stack.pop()
            stack.append(stack.pop() & second if step == "&" else stack.pop() | second)
        elif step == "alibi":
            held.append(slopes := read(next(arrays), "slopes"))
            stack.append(_core.alibi(slopes, bool(next(numbers))))
        elif step == "predicate":
            stack.append(_lower_predicate(next(arrays), like))
        elif step == "sparse":
            entries = describe_sparse(next(arrays))
            held.append(entries)
            stack.append(_core.sparse(*entries))
        else:
            names = ("mask",) if step == "dense" else ARRAY_ARGUMENTS[step]
            arguments = [
                None if array is None else read(array, name)
                for name, array in zip(names, arrays, strict=False)
            ]
            held += arguments
            stack.append(getattr(_core, step)(*arguments))
    return stack[0], held


def is_opaque(mask: Mask) -> bool:
    """Whether it has a leaf that only the CPU can plan, and that no operator can take."""
    return "predicate" in mask._steps or "sparse" in mask._steps


def _lower_predicate(predicate: Array, like: Array | None) -> _core.Mask:
    evaluate = find_evaluator(predicate) if like is None else evaluator_for(like)

    def answer(first: Sequence[int], size: Sequence[int]) -> Descriptor:
        indices = [np.arange(at, at + count) for at, count in zip(first, size, strict=True)]
        return describe_on_host(evaluate(predicate, indices), "the predicate's answer")

    return _core.predicate(answer)


def _bound(distance: int) -> int | None:
    return None if distance == UNBOUNDED else distance
