"""What `ContextParallel.explain` returns: each rank's work and traffic."""

from dataclasses import dataclass

from .. import _core
from ._plans import Tokens, count_pairs
from ._traffic import survey

_LAYOUT = "{:>4}{:>12}{:>20}{:>10}{:>13}{:>13}"


@dataclass(frozen=True)
class Report:
    """The tuples have an entry for each rank. Bytes are for one layer's forward pass.

    Backward moves twice as many: the keys and values again, and their gradients.
    """

    tokens: tuple[int, ...]
    pairs: tuple[int, ...]
    """The visible query-key pairs, over the batch rows and heads that the mask tells apart."""
    received_bytes: tuple[int, ...]
    sent_bytes: tuple[int, ...]
    all_gather_bytes: int
    """What all ranks together would receive if each fetched every key and value."""
    stages: int
    """The rounds in which keys and values travel. Each brings a rank at most half a share."""

    @property
    def imbalance(self) -> float:
        """The busiest rank's pairs over the mean: 1 is perfect."""
        total = sum(self.pairs)
        return max(self.pairs) * len(self.pairs) / total if total else 1.0

    @property
    def traffic(self) -> float:
        """The bytes moved, as a share of an all-gather's."""
        return sum(self.received_bytes) / max(self.all_gather_bytes, 1)

    def __str__(self) -> str:
        mean = sum(self.pairs) / len(self.pairs)
        lines = [
            f"{sum(self.tokens):,} tokens on {_counted(len(self.tokens), 'rank')}. "
            f"The busiest has {self.imbalance:.3f} times the mean work.",
            f"A layer's forward pass moves {_size(sum(self.received_bytes))} in "
            f"{_counted(self.stages, 'stage')}, {self.traffic:.1%} of an all-gather.",
            _LAYOUT.format("rank", "tokens", "visible pairs", "of mean", "receives", "sends"),
        ]
        columns = zip(self.tokens, self.pairs, self.received_bytes, self.sent_bytes, strict=True)
        for rank, (tokens, pairs, received, sent) in enumerate(columns):
            work = f"{pairs:,}", f"{pairs / mean if mean else 1:.3f}"
            lines.append(_LAYOUT.format(rank, f"{tokens:,}", *work, _size(received), _size(sent)))
        return "\n".join(lines)


def make_report(plan: _core.Plan, shares: list[Tokens], token_bytes: int) -> Report:
    length = sum(map(len, shares))
    pairs = count_pairs(plan, length)
    traffic = survey(plan, shares)
    return Report(
        tokens=tuple(map(len, shares)),
        pairs=tuple(int(pairs[tokens].sum()) for tokens in shares),
        received_bytes=tuple(int(keys) * token_bytes for keys in traffic.received),
        sent_bytes=tuple(int(keys) * token_bytes for keys in traffic.sent),
        all_gather_bytes=(len(shares) - 1) * length * token_bytes,
        stages=traffic.stages,
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
