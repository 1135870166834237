"""One rank's work as pieces: its queries against its own keys, and against each stage's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from torch import Tensor

from .. import _core
from ._exchange import Exchange
from ._indices import Indices, Stretch
from ._plans import Tokens, count_pairs
from ._traffic import survey


@dataclass(frozen=True)
class Piece:
    plan: _core.Plan
    rows: Indices | Stretch
    """The queries, as indices into the rank's share."""
    keys: Indices
    """Positions in the whole sequence."""
    exchange: Exchange | None
    """How the keys come here. None if they are the rank's own."""


class Schedule:
    def __init__(
        self, plan: _core.Plan, shares: list[Tokens], group: dist.ProcessGroup | None
    ) -> None:
        rank = dist.get_rank(group)
        traffic = survey(plan, shares, rank)
        self._plan = plan
        self._tokens = shares[rank]
        # A stage takes every n-th key. Whatever the mask, it then holds an n-th of each rank's work
        # and of each link's traffic, so no rank waits for another between stages.
        self._exchanges = [
            Exchange(
                group,
                [keys[stage :: traffic.stages] for keys in traffic.lent],
                [keys[stage :: traffic.stages] for keys in traffic.borrowed],
            )
            for stage in range(traffic.stages)
        ]
        self._pieces: dict[tuple[int, int], list[Piece]] = {}

    def pieces(self, batch: int, heads: int) -> list[Piece]:
        """The rank's own keys first, and then the stages."""
        if (batch, heads) not in self._pieces:
            tokens = self._tokens
            plan = _core.restricted(self._plan, batch, heads, tokens, tokens)
            own = Piece(plan, Stretch(0, len(tokens)), Indices(tokens), None)
            stages = [self._stage(exchange, batch, heads) for exchange in self._exchanges]
            self._pieces[batch, heads] = [own, *stages]
        return self._pieces[batch, heads]

    def _stage(self, exchange: Exchange, batch: int, heads: int) -> Piece:
        """Leaves out the queries that see none of the stage's keys: in packed rows, most."""
        tokens, keys = self._tokens, exchange.positions
        plan = _core.restricted(self._plan, batch, heads, tokens, keys)
        seeing = np.flatnonzero(count_pairs(plan, len(tokens)))
        start, stop = (int(seeing[0]), int(seeing[-1]) + 1) if len(seeing) else (0, 0)
        rows: Indices | Stretch
        if stop - start <= 2 * len(seeing):  # A query that sees nothing costs less than a copy.
            rows, queries = Stretch(start, stop), tokens[start:stop]
        else:
            rows, queries = Indices(seeing), tokens[seeing]
        if len(queries) < len(tokens):
            plan = _core.restricted(self._plan, batch, heads, queries, keys)
        return Piece(plan, rows, Indices(keys), exchange)


def with_keys(
    pieces: list[Piece], k: Tensor, v: Tensor, axis: int
) -> Iterator[tuple[Piece, Tensor, Tensor]]:
    """Yields each piece with its keys and values, while the next one's are on their way."""
    current = [k, v]
    for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
        exchange = following and following.exchange
        waits = [exchange.fetch(x, axis) for x in (k, v)] if exchange else []
        yield piece, current.pop(0), current.pop()
        while waits:  # Popping frees each buffer as soon as it has been read.
            current.append(waits.pop(0)())
