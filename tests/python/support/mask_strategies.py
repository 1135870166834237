"""Hypothesis strategies for mask descriptions. A new kind of leaf joins LEAVES.

Hypothesis draws the structure and a seed; long arrays come from that seed.
"""

import numpy as np
import torch
from hypothesis import strategies as st

from calls import DTYPES
from mask_specs import (
    Blocks,
    Causal,
    Dense,
    Documents,
    Neighborhood,
    Padding,
    Prefix,
    Ragged,
    Tree,
    Window,
)
from mask_spellings import as_indices, as_predicate, as_sparse, as_sparse_zeros

generators = st.integers(0, 2**32).map(np.random.default_rng)
alignments = st.sampled_from(["top_left", "bottom_right"])


@st.composite
def broadcast_shapes(draw, shape):
    sizes = [size if draw(st.sampled_from([True, True, False])) else 1 for size in shape]
    return tuple(sizes[draw(st.sampled_from([0, 0, 0, 0, 1, 2, 2, 3, 4])) :])


def causals(shape):
    return st.builds(Causal, alignments)


def windows(shape):
    sides = st.none() | st.integers(0, 20) | st.integers(0, max(shape[2:]) + 1)
    return st.builds(Window, sides, sides, alignments)


def prefixes(shape):
    return st.builds(Prefix, st.integers(0, shape[3] + 2) | _lengths(shape[0], shape[3] + 2))


def paddings(shape):
    batch, _, queries, keys = shape
    return st.builds(Padding, _lengths(batch, keys), st.none() | _lengths(batch, queries))


@st.composite
def documents(draw, shape):
    batch, _, queries, keys = shape
    rng = draw(generators)
    count = draw(st.sampled_from([2, 1, 3, 7, 40]))
    pieces = draw(st.sampled_from([None, None, 5, 30, 1000]))  # None keeps documents contiguous.
    lowest = draw(st.sampled_from([0, -1]))
    spacing = draw(st.sampled_from([1, 10**12]))

    def ids(tokens):
        rows = []
        for _ in range(batch):
            names = np.arange(lowest, count)
            names = rng.permutation(names) if pieces is None else rng.choice(names, pieces)
            cuts = np.sort(rng.integers(0, tokens + 1, len(names) - 1))
            rows.append(spacing * names[np.searchsorted(cuts, np.arange(tokens), "right")])
        return np.stack(rows) if draw(st.booleans()) else rows[0]

    return Documents(ids(queries), ids(keys) if queries != keys or draw(st.booleans()) else None)


@st.composite
def raggeds(draw, shape):
    rng = draw(generators)
    count = draw(st.sampled_from([2, 1, 3, 6, 30, 0]))

    def offsets(tokens):
        cuts = np.sort(rng.integers(0, tokens + 1, count + 1))
        if count and draw(st.sampled_from([True, True, False])):
            cuts[0], cuts[-1] = 0, tokens
        return cuts

    def lengths(cuts):
        slots = np.diff(cuts)
        return slots - rng.integers(0, slots // 2 + 1) if draw(st.booleans()) else None

    if draw(st.booleans()):
        cuts = offsets(min(shape[2:]))
        return Ragged(cuts, None, lengths(cuts), lengths(cuts))
    cuts, key_cuts = offsets(shape[2]), offsets(shape[3])
    return Ragged(cuts, key_cuts, lengths(cuts), lengths(key_cuts))


@st.composite
def trees(draw, shape):
    """From long chains to bushes, after a cached prefix or with an entry for every key."""
    batch, _, queries, keys = shape
    if queries > keys:
        return draw(causals(shape))
    rng = draw(generators)
    tokens = draw(st.sampled_from([keys, queries, (queries + keys) // 2]))
    sizes = (batch, tokens) if draw(st.booleans()) else (tokens,)
    branches = rng.random(sizes) < draw(st.sampled_from([0.3, 0.03, 1.0]))
    jumps = rng.integers(0, draw(st.sampled_from([3, tokens + 1])), sizes)
    return Tree(np.maximum(np.arange(tokens) - 1 - branches * jumps, -1))


@st.composite
def patterns(draw, shape):
    """Bool arrays: from very sparse to dense with holes, alone or with blocks or a band."""
    rng = draw(generators)
    sizes = draw(st.just(shape[2:]) | broadcast_shapes(shape))
    density = draw(st.sampled_from([0.5, 0.02, 0.003, 0.1, 0.9, 0.995, 0.0, 1.0]))
    shown = np.asarray(rng.random(sizes) < density)
    if len(sizes) >= 2:
        i, j = np.indices(sizes[-2:], sparse=True)
        width = draw(st.sampled_from([40, 7, 100]))
        structure = draw(st.sampled_from([None, "band", "blocks"]))
        if structure is not None:
            near = abs(i - j) < width if structure == "band" else i // width == j // width
            shown = shown & near if density > 0.5 else shown | near
    return shown


@st.composite
def arrays(draw, shape):
    shown, rng = draw(patterns(shape)), draw(generators)
    kind = draw(st.sampled_from(["bool", "float", "bias", "integer"]))
    if kind == "bool":
        array = torch.tensor(shown)
    elif kind == "integer":
        dtype = draw(st.sampled_from([torch.int8, torch.int16, torch.int32, torch.int64]))
        # Every bit counts, the highest byte's too.
        values = rng.choice([1, -1, 2, torch.iinfo(dtype).min], shown.shape)
        array = torch.tensor(np.asarray(values * shown)).to(dtype)
    else:
        values = rng.standard_normal(shown.shape) if kind == "bias" else 0.0
        hidden = draw(st.sampled_from([-np.inf, -np.inf, -1e4, -1e9]))
        array = torch.tensor(np.where(shown, values, hidden)).to(draw(st.sampled_from(DTYPES)))
    if array.dim() >= 2 and draw(st.sampled_from([False, False, True])):
        array = array.mT.contiguous().mT
    if draw(st.sampled_from([False, False, True])):
        array = array.expand(shape)
    return Dense(array if array.dtype == torch.bfloat16 or draw(st.booleans()) else array.numpy())


@st.composite
def listings(draw, shape):
    """Indices, sparse tensors and predicates."""
    shown = draw(patterns(shape))
    shown = np.broadcast_to(shown, (*shown.shape[:-2], *shape[2:]))
    spell = draw(st.sampled_from([as_indices, as_sparse, as_sparse_zeros, as_predicate]))
    return spell(shown.copy())


@st.composite
def grids(draw, shape):
    """Among other tokens, which lets it be smaller than the call."""
    tokens = min(shape[2:])
    if tokens < 2:
        return draw(causals(shape))
    start, edges = (
        draw(st.integers(1, min(tokens - 1, 5))),
        draw(st.sampled_from(["shift", "clip"])),
    )
    axes, room = [], tokens - start
    for left in range(draw(st.integers(1, 3)), 0, -1):
        length = max(1, int(room ** (1 / left)) - draw(st.integers(0, 2)))
        step = draw(st.integers(1, min(3, length)))
        axes.append((length, draw(st.integers(1, length // step + 2 * (edges == "clip"))), step))
        room //= length
    return Neighborhood(*zip(*axes, strict=True), edges, start)


@st.composite
def blocks(draw, shape):
    size = draw(st.tuples(*[st.sampled_from([16, 1, 2, 7, 32, 100])] * 2))
    small = (*shape[:2], *(-(-n // each) for n, each in zip(shape[2:], size, strict=True)))
    shown = draw(patterns(small))
    if draw(st.booleans()):
        return Blocks(Dense(shown), size)
    return Blocks(as_indices(np.broadcast_to(shown, (*shown.shape[:-2], *small[2:])).copy()), size)


STRUCTURES = (causals, windows, documents, raggeds, paddings, prefixes, trees, grids)
LEAVES = (*STRUCTURES, arrays, listings, blocks)


@st.composite
def masks(draw, shape, depth=3, leaves=LEAVES):
    """Expressions for scores of this shape, which is (B, H, Lq, Lk)."""
    operator = draw(st.sampled_from(["", "&", "&", "|", "|", "~", ""])) if depth else ""
    if not operator:
        return draw(draw(st.sampled_from(leaves))(shape))
    first = draw(masks(shape, depth - 1, leaves))
    if operator == "~":
        return ~first
    second = draw(masks(shape, depth - 1, leaves))
    return first & second if operator == "&" else first | second


def structures(shape):
    return masks(shape, leaves=STRUCTURES)


def _lengths(batch, most):
    one = st.integers(0, most).map(lambda missing: most - missing)
    return st.lists(one, min_size=batch, max_size=batch)
