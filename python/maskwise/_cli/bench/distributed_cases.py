"""The cases for one sequence over many ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RanksCase:
    """Two ranks of one thread against one process of one thread, on packed causal documents."""

    name: str
    tokens: int
    heads: int
    head_size: int
    gain: float
    summary: str = ""


@dataclass(frozen=True)
class PlacementCase:
    """Work and traffic for several masks, computed from their plans. No rank is started."""

    name: str
    tokens: int
    ranks: tuple[int, ...]
    imbalance: float
    """The most that the busiest rank's work may be, over the mean."""
    traffic: float
    """The most that packed and windowed masks may move, as a share of an all-gather."""
    summary: str = ""


DISTRIBUTED_CASES = (
    RanksCase("two-ranks", 32_768, 8, 64, gain=1.7, summary="packed documents on two gloo ranks"),
    PlacementCase(
        "million-ranks",
        1_048_576,
        (8, 64),
        imbalance=1.05,
        traffic=0.25,
        summary="balance and traffic on 8 and 64 ranks",
    ),
)
