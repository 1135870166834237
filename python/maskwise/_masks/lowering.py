"""Turns an expression into the compiled library's own mask, for one call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from .. import _core
from .._base.arrays import Array, Descriptor, describe, describe_on_host
from .expression import KINDS, Expression, Node, Nodes, arrays_of, fold, is_opaque
from .predicates import evaluator_for, find_evaluator
from .sparse import with_entries

Reader: TypeAlias = Callable[[Array, str], Descriptor]

NO_MASK = (_core.Mask(), None)


def lower(mask: Expression, like: Array | None) -> tuple[_core.Mask, object]:
    """Returns it with an object to hold for as long as it is used.

    Predicates get indices like `like`. Without it, the mask is for planning on the CPU.
    """
    nodes = mask._nodes
    if len(nodes) == 1 and nodes[0].name == "dense" and like is not None:  # The fewest questions.
        descriptors = (describe(nodes[0].arrays[0], "mask"),)
        return _core.leaf("dense", (), descriptors), descriptors
    if not arrays_of(mask):
        return _lower_plain_value(nodes), None
    read = describe_on_host if like is None or is_opaque(mask) else describe
    held: list[object] = []
    return fold(mask, lambda leaf: lower_leaf(leaf, read, held, like)), held


@lru_cache(maxsize=64)
def _lower_plain_value(nodes: Nodes) -> _core.Mask:
    return fold(Expression(nodes), lambda leaf: _core.leaf(*leaf))


def lower_leaf(leaf: Node, read: Reader, held: list[object], like: Array | None) -> _core.Mask:
    if leaf.name == "predicate":
        return _lower_predicate(leaf.arrays[0], like)
    names = KINDS[leaf.name].arrays
    if leaf.name == "sparse":
        leaf = with_entries(leaf)
        names *= len(leaf.arrays)
    arrays = [
        None if x is None else read(x, name) for x, name in zip(leaf.arrays, names, strict=True)
    ]
    held += arrays
    return _core.leaf(leaf.name, leaf.numbers, arrays)


def _lower_predicate(predicate: Array, like: Array | None) -> _core.Mask:
    evaluate = find_evaluator(predicate) if like is None else evaluator_for(like)

    def answer(first: Sequence[int], size: Sequence[int]) -> Descriptor:
        indices = [np.arange(at, at + count) for at, count in zip(first, size, strict=True)]
        return describe_on_host(evaluate(predicate, indices), "the predicate's answer")

    return _core.predicate(answer)
