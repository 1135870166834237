"""Cuts a call's pairs into small strips: some rows, and the keys that any of them sees."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _core
from .._base.options import Shape

# On a CPU, a strip's few matrices should stay in the caches. On a GPU, they must outweigh a launch.
PAIRS_FOR_EACH_THREAD, PAIRS_ON_A_GPU = 2**17, 2**24
_QUERIES = 64  # Fewer make the products slow, and more bring in keys that few of them see.

# Which of a strip's ranges lie along an array's four axes. A dot is an axis that is taken whole.
QUERIES, KEYS, PAIRS, TABLE = "bhi.", "bgj.", "bhij", "bh.."


class Strip:
    """Its matrices have the axes [batch row and key head, query head and query, key]."""

    def __init__(
        self, plan: _core.Plan, first: list[int], size: list[int], group: int, like: Tensor
    ) -> None:
        self._plan, self._first, self._group, self._like = plan, first, group, like
        self._keys, self._plain, self.has_blind_rows, self._distinct = _core.seen_keys(
            plan, first, size
        )
        self.shape = (*size, len(self._keys))

    def take(self, array: Tensor, axes: str) -> Tensor:
        """Its part of an array that broadcasts along these axes. A table's is by pair."""
        part = array[self._place(array, axes)]
        if axes != TABLE:
            return part
        return part.expand(*self.shape[:3], -1).gather(-1, self._entries(array))

    def matrices(self, array: Tensor, axes: str) -> Tensor:
        """The same, for the features of queries or of keys."""
        return self.folded(self.take(array, axes).expand(*self._rows(axes), -1))

    def add(self, array: Tensor, axes: str, matrices: Tensor) -> None:
        """The transpose of those two."""
        place = self._place(array, axes)
        part = array[place]
        added = self.unfolded(matrices, axes)
        if axes == TABLE:
            by_entry = part.new_zeros(*self.shape[:2], part.shape[3])
            by_entry.scatter_add_(-1, self._entries(array).flatten(2), added.flatten(2))
            added = by_entry[:, :, None]
        part += added.sum_to_size(part.shape)
        if any(isinstance(index, Tensor) for index in place):
            array[place] = part

    def folded(self, array: Tensor) -> Tensor:
        return array.reshape(self.shape[0] * self.shape[1] // self._group, -1, array.shape[-1])

    def unfolded(self, matrices: Tensor, axes: str = PAIRS) -> Tensor:
        return matrices.view(*self._rows(axes), -1)

    def add_mask(self, scores: Tensor) -> None:
        """Adds what the mask and ALiBi do, and -inf to the hidden pairs."""
        if len(keys := self._keys[self._plain :]):
            addends = torch.empty(*self._distinct, len(keys), dtype=scores.dtype, device="cpu")
            _core.write_addends(self._plan, self._first, keys, addends.numpy())
            self.unfolded(scores)[..., self._plain :].add_(addends.to(scores.device))

    def find_hidden(self) -> Tensor:
        scores = self.folded(self._like.new_zeros(self.shape))
        self.add_mask(scores)
        return scores.isneginf()

    def dropout_factors(self, dropout: float, seed: int) -> Tensor:
        kept = np.empty(self.shape, np.bool_)
        _core.write_kept(dropout, seed, self._first, self._keys, kept)
        factors = torch.from_numpy(kept.view(np.uint8)).to(self._like.device).to(self._like.dtype)
        return self.folded(factors.mul_(1 / (1 - dropout) if dropout < 1 else 0))

    def _entries(self, table: Tensor) -> Tensor:
        distances = np.empty((self.shape[0], 1, *self.shape[2:]), np.int64)
        _core.write_distances(self._plan, self._first, self._keys, distances)
        reach = table.shape[3] // 2
        entries = torch.from_numpy(distances).clamp_(-reach, reach).add_(reach)
        return entries.to(table.device).expand(self.shape)

    def _rows(self, axes: str) -> tuple[int, int, int]:
        batch, heads, queries, keys = self.shape
        return (batch, heads // self._group, keys) if axes == KEYS else (batch, heads, queries)

    def _place(self, array: Tensor, axes: str) -> tuple[Any, ...]:
        return tuple(
            slice(None) if size == 1 or axis == "." else self._range(axis)
            for axis, size in zip(axes, array.shape, strict=True)
        )

    def _range(self, axis: str) -> slice | Tensor:
        if axis == "j":
            keys = slice(int(self._keys[0]), int(self._keys[-1]) + 1)
            is_solid = keys.stop - keys.start == len(self._keys)
            return keys if is_solid else torch.from_numpy(self._keys).to(self._like.device)
        index, group = (1, self._group) if axis == "g" else ("bhi".index(axis), 1)
        first = self._first[index]
        return slice(first // group, (first + self.shape[index]) // group)


def strips(plan: _core.Plan, shape: Shape, group: int, like: Tensor) -> Iterator[Strip]:
    """Halves the rows until each part is small. `group` query heads share a key head."""
    most = PAIRS_FOR_EACH_THREAD * torch.get_num_threads() if like.is_cpu else PAIRS_ON_A_GPU
    waiting = [([0, 0, 0], list(shape[:3]))]
    while waiting:
        first, size = waiting.pop()
        strip = Strip(plan, first, size, group, like)
        if strip.shape[3] == 0:
            continue
        # An axis, the size below which it is not halved, and the multiple that its parts keep.
        cuts = ((2, _QUERIES, 1), (0, 1, 1), (1, group, group), (2, max(1, 32 // group), 1))
        cut = next(((axis, step) for axis, least, step in cuts if size[axis] > least), None)
        if cut is None or math.prod(strip.shape) <= most:
            yield strip
            continue
        axis, step = cut
        half = size[axis] // step // 2 * step
        for offset, count in ((half, size[axis] - half), (0, half)):
            waiting.append((_with(first, axis, first[axis] + offset), _with(size, axis, count)))


def _with(numbers: list[int], axis: int, value: int) -> list[int]:
    return [*numbers[:axis], value, *numbers[axis + 1 :]]
