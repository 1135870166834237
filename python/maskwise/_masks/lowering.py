"""Turns an expression into the compiled library's own mask, for one call."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from .. import _core
from .._base.arrays import Array, Descriptor, describe, describe_blank, describe_on_host
from .expression import DENSE, KINDS, Expression, Nodes, is_opaque, nodes_with_arrays
from .predicates import evaluator_for, find_evaluator
from .sparse import with_entries

NO_MASK = (_core.Mask(), None)


def lower(mask: Expression, like: Array | None) -> tuple[_core.Mask, object]:
    """Returns it with an object to hold for as long as it is used.

    Predicates get indices like `like`. Without it, the mask is for planning on the CPU.
    """
    if not mask._arrays:
        return _lower_plain_value(mask._nodes)
    held: list[Descriptor | _core.Mask | None] = []
    if mask._nodes is DENSE and like is not None:  # The usual mask, with the fewest questions.
        held.append(describe(mask._arrays[0], "mask"))
    elif like is not None and (names := _array_names(mask._nodes)):
        for array in mask._arrays:
            held.append(None if array is None else describe(array, names[len(held)]))
    else:
        mask = with_entries(mask)
        for array in mask._arrays:
            if callable(array):
                held.append(_lower_predicate(array, like))
            else:
                held.append(None if array is None else describe_on_host(array, "mask"))
    return _core.mask(mask._nodes, held), held


def lower_stand_in(
    mask: Expression, is_at_hand: Callable[[Array], bool]
) -> tuple[_core.Mask, object]:
    """It has the mask's shapes, and those of its indices that are at hand. It asks no predicate."""
    mask = with_entries(mask)
    held: list[Descriptor | _core.Mask | None] = []
    for node, arrays in nodes_with_arrays(mask):
        kind = KINDS[node.name]
        is_read = not node.name.startswith("dense") and all(map(is_at_hand, arrays))
        for array in arrays:
            if array is None or callable(array):
                held.append(None if array is None else _core.Mask())
            elif is_read:
                held.append(describe_on_host(array, "mask"))
            else:
                held.append(describe_blank(array, "mask", kind.blank))
    return _core.mask(mask._nodes, held), held


@lru_cache(maxsize=64)
def _lower_plain_value(nodes: Nodes) -> tuple[_core.Mask, None]:
    return _core.mask(nodes, []), None


@lru_cache(maxsize=64)
def _array_names(nodes: Nodes) -> list[str] | None:
    """None if a leaf is opaque."""
    if is_opaque(Expression(nodes, ())):
        return None
    return [name for node in nodes for name in KINDS[node.name].arrays]


def _lower_predicate(predicate: Array, like: Array | None) -> _core.Mask:
    evaluate = find_evaluator(predicate) if like is None else evaluator_for(like)

    def answer(indices: Sequence[Array], listed: bool = True) -> Descriptor:
        answers = evaluate(predicate, indices, listed=listed)
        return describe_on_host(answers, "the predicate's answer")

    def answer_region(first: Sequence[int], size: Sequence[int]) -> Descriptor:
        indices = [np.arange(at, at + count) for at, count in zip(first, size, strict=True)]
        return answer(indices, listed=False)

    return _core.predicate(answer_region, answer)
