"""Asks the compiled library about a plan's tokens. include/maskwise/partition.h has the details."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _core

Tokens: TypeAlias = NDArray[np.int32]
"""Positions in the whole sequence, rising."""

Counts: TypeAlias = NDArray[np.int64]


def count_pairs(plan: _core.Plan, queries: int) -> Counts:
    pairs = np.empty(queries, np.int64)
    _core.count_pairs(plan, pairs)
    return pairs


def line_up(plan: _core.Plan, length: int) -> tuple[NDArray[np.int32], Counts]:
    """The tokens document by document, and the keys that each shares with the one before."""
    order, shared = np.empty(length, np.int32), np.empty(length, np.int64)
    _core.line_up(plan, order, shared)
    return order, shared


def foreign_keys(plan: _core.Plan, length: int, tokens: Tokens) -> NDArray[np.bool_]:
    """Marks the keys that these tokens see, other than their own."""
    seen = np.empty(length, np.bool_)
    _core.mark_seen(plan, tokens, seen)
    seen[tokens] = False
    return seen
