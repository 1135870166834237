"""The masks of the benchmark, each spelled as structure where it has one, and pair by pair."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ... import Mask, causal, documents, padding, prefix, ragged, select, window

Visible: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True)
class Pattern:
    """Hides nothing. Its subclasses hide something."""

    def structure(self) -> Mask | None:
        return None

    def visible(self, length: int) -> Visible | None:
        """The smallest array that broadcasts to the mask."""
        return None


UNMASKED = Pattern()


@dataclass(frozen=True)
class Causal(Pattern):
    def structure(self) -> Mask:
        return causal()

    def visible(self, length: int) -> Visible:
        return np.tri(length, dtype=np.bool_)


@dataclass(frozen=True)
class RightPadding(Pattern):
    lengths: tuple[int, ...]
    repeat_for_each_query: bool = False

    def structure(self) -> Mask:
        return padding(self.lengths)

    def visible(self, length: int) -> Visible:
        rows: Visible = np.arange(length) < np.reshape(self.lengths, (-1, 1, 1, 1))
        return rows.repeat(length, axis=2) if self.repeat_for_each_query else rows


@dataclass(frozen=True)
class LeftPadding(Pattern):
    blanks: tuple[int, ...]

    def visible(self, length: int) -> Visible:
        return np.arange(length) >= np.reshape(self.blanks, (-1, 1, 1, 1))


@dataclass(frozen=True)
class Sequences(Pattern):
    """Causal sequences, end to end, in which a query sees at most `reach` keys before itself."""

    lengths: tuple[int, ...]
    reach: int | None = None

    def ids(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def structure(self) -> Mask:
        if self.reach is None:
            return documents(self.ids()) & causal()
        return ragged(np.cumsum([0, *self.lengths])) & window(self.reach, 0)

    def visible(self, length: int) -> Visible:
        ids = self.ids()
        pairs: Visible = np.tril(ids[:, None] == ids)
        return pairs if self.reach is None else np.triu(pairs, -self.reach)


@dataclass(frozen=True)
class Random(Pattern):
    density: float

    def visible(self, length: int) -> Visible:
        return np.random.default_rng(0).random((length, length)) < self.density


@dataclass(frozen=True)
class Band(Pattern):
    """A window, and some first keys that every query sees."""

    left: int
    right: int
    shared: int = 0

    def structure(self) -> Mask:
        band = window(self.left, self.right)
        return band | prefix(self.shared) if self.shared else band

    def visible(self, length: int) -> Visible:
        pairs: Visible = np.triu(np.tri(length, k=self.right, dtype=np.bool_), -self.left)
        pairs[:, : self.shared] = True
        return pairs


@dataclass(frozen=True)
class Selected(Pattern):
    count: int
    length: int

    def indices(self) -> NDArray[np.int64]:
        return np.random.default_rng(0).integers(0, self.length, (self.length, self.count))

    def structure(self) -> Mask:
        return select(self.indices())

    def visible(self, length: int) -> Visible:
        pairs = np.zeros((length, length), np.bool_)
        np.put_along_axis(pairs, self.indices(), True, axis=1)
        return pairs


def web_documents(tokens: int, median: int, longest: int) -> Mask:
    """Causal documents with log-normal lengths, as in a web corpus: a few hold most of the work."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1.3, 1 + 4 * tokens // median)
    ends = np.cumsum(lengths.clip(1, longest).astype(np.int64))
    return documents(np.searchsorted(ends, np.arange(tokens), side="right")) & causal()
