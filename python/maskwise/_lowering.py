"""Turns a Mask into the compiled library's own, for one call."""

from typing import TypeAlias

from . import _core
from ._arrays import Descriptor, describe_optional
from ._masks import ARRAY_ARGUMENTS, UNBOUNDED, Mask

Lowered: TypeAlias = tuple[_core.Mask | _core.Plan, object]
"""What the library takes as a mask, and an object to hold for as long as that is used."""

NO_MASK = (_core.Mask(), None)


def lower(mask: Mask) -> tuple[_core.Mask, object]:
    numbers = iter(mask._numbers)
    arrays = iter(mask._arrays)
    held: list[Descriptor | None] = []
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
        else:
            names = ("mask",) if step == "dense" else ARRAY_ARGUMENTS[step]
            arguments = [describe_optional(next(arrays), name) for name in names]
            held += arguments
            stack.append(getattr(_core, step)(*arguments))
    return stack[0], held


def _bound(distance: int) -> int | None:
    return None if distance == UNBOUNDED else distance
