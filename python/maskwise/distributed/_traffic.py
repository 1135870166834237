"""Works out which keys each rank needs from the others, and in how many stages they travel."""

import math
from dataclasses import dataclass

import numpy as np

from .. import _core
from ._plans import Counts, Tokens, foreign_keys

# Backward holds six buffers of a stage's keys and values: those in use, their gradients, and both
# ends of two transfers. With stages of half a share, that is three shares.
STAGES_PER_SHARE = 2


@dataclass(frozen=True)
class Traffic:
    received: Counts
    """For each rank, how many keys it fetches."""
    sent: Counts
    stages: int
    """So many that no rank sends or receives more than about half its share of tokens in one."""
    borrowed: list[Tokens]
    """For each rank, the keys that the surveying rank needs from it."""
    lent: list[Counts]
    """For each rank, what it needs from the surveying one, as indices into that one's share."""


def survey(plan: _core.Plan, shares: list[Tokens], rank: int = 0) -> Traffic:
    length = sum(map(len, shares))
    readers = np.zeros(length, np.int32)
    received, borrowed, lent = [], [], []
    for reader, tokens in enumerate(shares):
        needed = foreign_keys(plan, length, tokens)
        readers += needed
        received.append(np.count_nonzero(needed))
        lent.append(np.flatnonzero(needed[shares[rank]]))
        if reader == rank:
            borrowed = [share[needed[share]] for share in shares]
    sent = [int(readers[tokens].sum(dtype=np.int64)) for tokens in shares]
    stages = math.ceil(STAGES_PER_SHARE * max(received + sent) / max(1, *map(len, shares)))
    return Traffic(np.array(received, np.int64), np.array(sent, np.int64), stages, borrowed, lent)
