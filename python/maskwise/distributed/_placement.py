"""Deals the tokens out, so that ranks get equally many, and equal work, in few pieces.

Lay the tokens in a circle, and slide an arc of half of them round it. The arc's work averages half
of the whole, so at some point it is half: two cuts balance both tokens and work, whatever the
mask. Each side is then divided again. Where many arcs balance, the one that parts the fewest
queries from their keys wins. So a causal mask comes out as a zigzag, a window as contiguous
pieces, and packed rows are cut near the ends of documents.
"""

import numpy as np

from .. import _core
from ._plans import Counts, Tokens, count_pairs, line_up

SLACK = 0.02  # How far above the mean a rank's work may go for the sake of less traffic.
PAIRS_PER_KEY = 256  # Moving a key takes about as long as this many pairs, within a factor of ten.


def place(plan: _core.Plan, length: int, ranks: int) -> list[Tokens]:
    """Each rank's tokens. Their counts differ by at most one."""
    order, shared = line_up(plan, length)
    pairs = count_pairs(plan, length)[order]
    ceiling = (1 + SLACK) * int(pairs.sum()) / ranks

    def divide(places: Counts, sizes: list[int]) -> list[Counts]:
        if len(sizes) == 1 or len(places) == 0:
            return [places] * len(sizes)
        follows = np.diff(places, prepend=places[0]) == 1  # Elsewhere there is a cut already.
        half = len(sizes) // 2
        first, second = sizes[:half], sizes[half:]
        start = _choose_arc(pairs[places], shared[places] * follows, first, second, ceiling)
        inside = np.roll(np.arange(len(places)) < sum(first), start)
        return divide(places[inside], first) + divide(places[~inside], second)

    return [np.sort(order[x]) for x in divide(np.arange(length), share_sizes(length, ranks))]


def share_sizes(length: int, ranks: int) -> list[int]:
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)]


def _choose_arc(
    pairs: Counts, cut_keys: Counts, first: list[int], second: list[int], ceiling: float
) -> int:
    """Where the first ranks' arc starts. `first` and `second` hold the ranks' token counts."""
    size, ranks = sum(first), len(first) + len(second)
    sums = np.cumsum(np.concatenate(([0], pairs, pairs[:size])))
    total = sums[len(pairs)]
    inside = sums[size:-1] - sums[: len(pairs)]
    load = np.maximum(inside / len(first), (total - inside) / len(second))
    # Each division that is still to come gets an equal part of the slack that is left.
    mean = total / ranks
    allowed = max(load.min(), mean + (ceiling - mean) / (ranks - 1).bit_length())
    cost = load + (cut_keys + np.roll(cut_keys, -size)) * (PAIRS_PER_KEY / ranks)
    return int(np.where(load <= allowed, cost, np.inf).argmin())
