"""Descriptions of masks. Each builds the product's Mask and, without the product, its meaning.

A new kind of leaf needs `build()` and `visible(scope)`; one that defines sequences has
`labels(shape)` in place of the second, and one that defines positions also has `depths(shape)`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

import maskwise as mw

HIDING_DEPTH = 8192


class Spec:
    def __and__(self, other):
        return All((*_conjuncts(self), *_conjuncts(other)))

    def __or__(self, other):
        return Either(self, other)

    def __invert__(self):
        return self.operand if isinstance(self, Not) else Not(self)


@dataclass
class Scope:
    """What a leaf is read in: the scores' shape, and each token's sequence, or -1 for none."""

    shape: tuple
    queries: np.ndarray  # [B, Lq]
    keys: np.ndarray  # [B, Lk]
    negated: bool = False
    added: list = field(default_factory=list)  # What float arrays under | and ~ add to the scores.
    depths: np.ndarray | None = None  # [B, Lk], in a tree. They are then the positions.

    def same_sequence(self):
        queries = self.queries[:, None, :, None]
        return (queries == self.keys[:, None, None, :]) & (queries >= 0)

    def positions(self):
        """Each query's and each key's rank in its sequence, shaped to broadcast to the scores."""
        if self.depths is not None:
            first = self.shape[3] - self.shape[2]
            return self.depths[:, None, first:, None], self.depths[:, None, None, :]
        return _ranks(self.queries)[:, None, :, None], _ranks(self.keys)[:, None, None, :]

    def extra_keys(self):
        """len_k - len_q of each query's sequence."""
        if self.depths is not None:
            return 0
        own = self.queries[:, :, None]
        extra = (own == self.keys[:, None]).sum(-1) - (own == self.queries[:, None]).sum(-1)
        return extra[:, None, :, None]

    def divided(self, queries, keys):
        """Tokens stay together when they share their new label too."""
        old = np.hstack([self.queries, self.keys])
        new = np.hstack(
            [np.broadcast_to(queries, self.queries.shape), np.broadcast_to(keys, self.keys.shape)]
        )
        names = np.unique(new, return_inverse=True)[1].reshape(new.shape)
        joined = np.where((old < 0) | (new < 0), -1, old * (names.max(initial=0) + 1) + names)
        return replace(self, queries=joined[:, : self.shape[2]], keys=joined[:, self.shape[2] :])


@dataclass
class Window(Spec):
    left: int | None
    right: int | None
    align: str = "top_left"

    def build(self):
        return mw.window(self.left, self.right, self.align)

    def visible(self, scope):
        i, j = scope.positions()
        if self.align == "bottom_right":
            i = i + scope.extra_keys()
        left, right = (np.inf if side is None else side for side in (self.left, self.right))
        return (i - left <= j) & (j <= i + right)


@dataclass
class Causal(Spec):
    align: str = "top_left"

    def build(self):
        return mw.causal(self.align)

    def visible(self, scope):
        i, j = scope.positions()
        return j <= i + (scope.extra_keys() if self.align == "bottom_right" else 0)


@dataclass
class Prefix(Spec):
    lengths: Any

    def build(self):
        return mw.prefix(self.lengths)

    def visible(self, scope):
        return scope.positions()[1] < np.reshape(self.lengths, (-1, 1, 1, 1))


@dataclass
class Padding(Spec):
    key_lengths: Any
    query_lengths: Any = None

    def build(self):
        return mw.padding(self.key_lengths, self.query_lengths)

    def labels(self, shape):
        query_lengths = shape[2] if self.query_lengths is None else self.query_lengths
        return [
            np.where(np.arange(tokens) < np.reshape(lengths, (-1, 1)), 0, -1)
            for tokens, lengths in ((shape[2], query_lengths), (shape[3], self.key_lengths))
        ]


@dataclass
class Documents(Spec):
    ids: Any
    key_ids: Any = None

    def build(self):
        return mw.documents(self.ids, self.key_ids)

    def labels(self, shape):
        key_ids = self.ids if self.key_ids is None else self.key_ids
        return np.asarray(self.ids, np.int64), np.asarray(key_ids, np.int64)


@dataclass
class Ragged(Spec):
    offsets: Any
    key_offsets: Any = None
    lengths: Any = None
    key_lengths: Any = None

    def build(self):
        return mw.ragged(
            self.offsets, self.key_offsets, lengths=self.lengths, key_lengths=self.key_lengths
        )

    def labels(self, shape):
        queries = _slots(shape[2], self.offsets, self.lengths)
        if self.key_offsets is not None:
            return queries, _slots(shape[3], self.key_offsets, self.key_lengths)
        key_lengths = self.lengths if self.key_lengths is None else self.key_lengths
        return queries, _slots(shape[3], self.offsets, key_lengths)


@dataclass
class Tree(Spec):
    parents: Any

    def build(self):
        return mw.tree(self.parents)

    def lines(self, keys):
        """[B, Lk, Lk]: which keys each key is, or descends from."""
        parents = np.atleast_2d(np.asarray(self.parents, np.int64))
        cached = keys - parents.shape[1]
        lines = np.tile(np.eye(keys, dtype=bool), (len(parents), 1, 1))
        for line, row in zip(lines, parents, strict=True):
            for key, parent in enumerate([*range(-1, cached - 1), *(row + cached)]):
                line[key] |= line[parent] & (parent >= 0)
        return lines

    def depths(self, shape):
        return self.lines(shape[3]).sum(-1) - 1

    def visible(self, scope):
        return self.lines(scope.shape[3])[:, None, scope.shape[3] - scope.shape[2] :]


@dataclass
class Dense(Spec):
    array: Any

    def build(self):
        return mw.dense(self.array)

    def is_float(self):
        if torch.is_tensor(self.array):
            return self.array.is_floating_point()
        return self.array.dtype.kind not in "biu"

    def visible(self, scope):
        values = _float64(self.array)
        if not self.is_float():
            return values != 0
        shown = _near_top(np.broadcast_to(values, scope.shape), True)
        if not scope.negated:
            scope.added.append(np.where(shown, values, 0))
        return shown


@dataclass
class Sparse(Dense):
    """`array` says what `matrix` means: where that stores nothing, it holds False or -inf."""

    matrix: Any

    def build(self):
        return mw.dense(self.matrix)


@dataclass
class Select(Spec):
    indices: Any

    def build(self):
        return mw.select(self.indices)

    def visible(self, scope):
        return (np.asarray(self.indices)[..., None] == np.arange(scope.shape[3])).any(-2)


@dataclass
class Blocks(Spec):
    """`picks` is a Dense or a Select, over blocks."""

    picks: Spec
    size: tuple

    def build(self):
        if isinstance(self.picks, Select):
            return mw.select(self.picks.indices, self.size)
        return mw.dense(self.picks.array, block_size=self.size)

    def visible(self, scope):
        i, j = (np.arange(n) // size for n, size in zip(scope.shape[2:], self.size, strict=True))
        small = (*scope.shape[:2], i.max(initial=-1) + 1, j.max(initial=-1) + 1)
        return np.broadcast_to(self.picks.visible(replace(scope, shape=small)), small)[
            ..., i[:, None], j
        ]


@dataclass
class Neighborhood(Spec):
    shape: tuple
    size: tuple
    dilation: tuple
    edges: str = "shift"
    start: int = 0

    def build(self):
        return mw.neighborhood(
            self.shape, self.size, self.dilation, edges=self.edges, start=self.start
        )

    def visible(self, scope):
        grid = np.ones((1, 1), bool)
        for length, size, step in zip(self.shape, self.size, self.dilation, strict=True):
            line = np.zeros((length, length), bool)
            for place in range(length):
                seen = place + step * (np.arange(size) - size // 2)
                while self.edges == "shift" and (seen[0] < 0 or seen[-1] >= length):
                    seen += step if seen[0] < 0 else -step
                line[place] = np.isin(np.arange(length), seen)
            grid = np.kron(grid, line)
        return np.pad(grid, [(self.start, n - self.start - len(grid)) for n in scope.shape[2:]])


@dataclass
class Predicate(Spec):
    """`function` has to work on the indices of both NumPy and PyTorch."""

    function: Any

    def build(self):
        return mw.predicate(self.function)

    def visible(self, scope):
        return self.function(*np.indices(scope.shape, sparse=True))


@dataclass
class All(Spec):
    operands: tuple

    def build(self):
        first, *others = (operand.build() for operand in self.operands)
        for other in others:
            first = first & other
        return first

    def narrowed(self, scope):
        for operand in self.operands:
            if hasattr(operand, "labels"):
                scope = scope.divided(*operand.labels(scope.shape))
            if hasattr(operand, "depths"):
                scope = replace(scope, depths=operand.depths(scope.shape))
        return scope

    def visible(self, scope):
        scope = self.narrowed(scope)
        visible = np.broadcast_to(scope.same_sequence(), scope.shape)
        for operand in self.operands:
            if not hasattr(operand, "labels"):
                visible = visible & operand.visible(scope)
        return visible


@dataclass
class Either(Spec):
    first: Spec
    second: Spec

    def build(self):
        return self.first.build() | self.second.build()

    def visible(self, scope):
        first, second = All(_conjuncts(self.first)), All(_conjuncts(self.second))
        return first.visible(scope) | second.visible(scope)


@dataclass
class Not(Spec):
    operand: Spec

    def build(self):
        return ~self.operand.build()

    def visible(self, scope):
        return ~All(_conjuncts(self.operand)).visible(replace(scope, negated=not scope.negated))


def evaluate(spec, shape, bias=None):
    """Returns the visible pairs, and what the mask adds to their scores, both of `shape`.

    `bias` takes part in hiding pairs, but is not among what is added.
    """
    batch, _, queries, keys = shape
    scope = Scope(shape, np.zeros((batch, queries), int), np.zeros((batch, keys), int))
    layers, others = np.zeros(shape), []
    for operand in () if spec is None else _conjuncts(spec):
        if isinstance(operand, Dense) and operand.is_float():
            layers = layers + _float64(operand.array)
        else:
            others.append(operand)
    total = layers if bias is None else layers + _float64(bias)
    visible = _near_top(total, All(tuple(others)).visible(scope))
    return visible, np.where(visible, layers + sum(scope.added), 0)


def distances(spec, shape, align):
    """Each pair's j - i, as a bias beside the mask counts it: [B, 1, Lq, Lk]."""
    scope = Scope(shape, np.zeros((shape[0], shape[2]), int), np.zeros((shape[0], shape[3]), int))
    scope = All(() if spec is None else _conjuncts(spec)).narrowed(scope)
    i, j = scope.positions()
    return j - i - (scope.extra_keys() if align == "bottom_right" else 0)


def _conjuncts(spec):
    return spec.operands if isinstance(spec, All) else (spec,)


def _near_top(values, otherwise_visible):
    """NaN is no reason to hide a pair."""
    shown = otherwise_visible & (values != -np.inf)
    top = np.fmax.reduce(np.where(shown, values, -np.inf), -1, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore"):
        return shown & ~(top - values >= HIDING_DEPTH)


def _ranks(labels):
    ranks = np.zeros(labels.shape, int)
    for label in np.unique(labels):
        ranks += (labels == label) * (np.cumsum(labels == label, 1) - 1)
    return ranks


def _slots(tokens, offsets, lengths):
    labels = np.full(tokens, -1)
    for sequence, length in enumerate(np.diff(offsets) if lengths is None else lengths):
        labels[offsets[sequence] : offsets[sequence] + length] = sequence
    return labels


def _float64(array):
    return array.detach().double().numpy() if torch.is_tensor(array) else array.astype(np.float64)
