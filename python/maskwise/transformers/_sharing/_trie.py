"""Merges rows that begin alike into a forest, laid out depth first."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]


class Trie(NamedTuple):
    """A *slot* is a place in the batch, counted through its rows, and a *node* a distinct token."""

    parents: Integers
    """For each node an earlier one, or -1."""
    slots: Integers
    """For each node, one slot that holds it."""
    nodes: Integers
    """``[B, L]``: each slot's node, or -1 for one that is left out."""

    def with_roots(self, slots: Integers) -> "Trie":
        """Slots that were left out become trees of one node."""
        if len(slots) == 0:
            return self
        nodes = self.nodes.copy()
        nodes.flat[slots] = len(self.slots) + np.arange(len(slots))
        parents = np.append(self.parents, np.full(len(slots), -1))
        return Trie(parents, np.append(self.slots, slots), nodes)


def merge_rows(features: Sequence[Integers], starts: Integers, ends: Integers) -> Trie:
    """Row ``b`` runs from ``starts[b]`` to ``ends[b]``, and `features` are ``[B, L]``.

    Two tokens are alike if all their features are. In sorted order, a row has more in common with
    the one before it than with any earlier one, so only neighbours are compared.
    """
    batch, length = features[0].shape
    table = np.empty((batch, length, len(features)), np.int32)
    for index, feature in enumerate(features):
        table[..., index] = feature
    spans = list(zip(starts.tolist(), ends.tolist(), strict=True))
    rows = [table[row, start:end].tobytes() for row, (start, end) in enumerate(spans)]

    nodes = np.full((batch, length), -1)
    slots, branches, count = [], {}, 0
    previous, path = np.empty(0, np.int32), nodes[0, :0]
    for row in sorted(range(batch), key=rows.__getitem__):
        (start, end), current = spans[row], np.frombuffer(rows[row], np.int32)
        common = _common_length(previous, current) // len(features)
        nodes[row, start : start + common] = path[:common]
        if new := end - start - common:
            nodes[row, start + common : end] = np.arange(count, count + new)
            slots.append(np.arange(row * length + end - new, row * length + end))
            branches[count] = path[common - 1] if common else -1
        previous, path, count = current, nodes[row, start:end], count + new
    parents = np.arange(-1, count - 1)
    parents[list(branches)] = list(branches.values())
    return Trie(parents, np.concatenate(slots) if slots else parents, nodes)


def _common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
