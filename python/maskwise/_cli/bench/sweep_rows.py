"""Times drawn cases beside SDPA, and shows the worst."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from .goals import AttentionCase, Contender, Pass, SweepCase
from .measure import Probe, measure
from .patterns import UNMASKED
from .settings import Settings
from .sweep_cases import draw_cases
from .table import RATIO, SHARE, Figure, Row, duration
from .workload import Workload

SHORTEST_JUDGED = 50e-6  # Below this, a call is mostly Python's overhead.
LEAST_DENSE_FLOP = 2e9  # Enough for the kernel alone to set the pace.
SHOWN = 12
BACKWARD_SHARE = 10 / 14  # Of both passes' useful FLOP.


@dataclass(frozen=True)
class Reading:
    case: AttentionCase
    which: Pass
    ours: float
    theirs: float
    flop: float
    seconds_per_peak_flop: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def share(self) -> float:
        return self.flop * self.seconds_per_peak_flop / self.ours

    def row(self, target: float | None = None) -> Row:
        figure = Figure(self.ratio, RATIO, at_least=target)
        speed = f"{self.flop / self.ours / 1e9:.0f} {self.share:4.0%}"
        times = duration(self.ours), duration(self.theirs)
        return Row(
            self.case.name, self.which.value, "SDPA", figure, *times, speed, self.case.summary
        )


def read(case: AttentionCase, settings: Settings) -> list[Reading]:
    workload = Workload(case, settings.dtype)
    readings = []
    for which in Pass:
        times = measure(workload, which, [Contender.SDPA], settings.seconds / 100, [Probe.PEAK])
        ours, theirs = times[Contender.OURS], times[Contender.SDPA]
        flop = workload.useful_flop(which)
        readings.append(Reading(case, which, ours, theirs, flop, times[Probe.PEAK]))
    return readings


def sweep_rows(sweep: SweepCase, settings: Settings) -> Iterator[Row]:
    pairs = [read(case, settings) for case in draw_cases(sweep)]
    for index, which in enumerate(Pass):
        readings = sorted((pair[index] for pair in pairs), key=lambda reading: reading.ratio)
        judged = [reading for reading in readings if reading.ours > SHORTEST_JUDGED]
        yield from (x.row(1 if x is judged[0] else None) for x in judged[:SHOWN])
        unmasked = [x for x in readings if x.case.pattern == UNMASKED]
        for name, some, target in (("all", readings, None), ("unmasked", unmasked, 1.25)):
            if some:
                median = Figure(statistics.median(x.ratio for x in some), RATIO, at_least=target)
                yield Row(
                    sweep.name, which.value, "SDPA", median, kernel=f"median of {len(some)}: {name}"
                )
        slower = Figure(sum(x.ratio < 1 for x in judged), "{:.0f}", at_most=0)
        yield Row(
            sweep.name, which.value, "cases slower", slower, kernel=f"of {len(judged)} over 50 us"
        )
    yield from _peak_rows(sweep, pairs)


def _peak_rows(sweep: SweepCase, pairs: list[list[Reading]]) -> Iterator[Row]:
    dense = [
        (forward, both)
        for forward, both in pairs
        if forward.case.pattern == UNMASKED and forward.flop > LEAST_DENSE_FLOP
        if forward.case.dtype == "float32"
    ]
    shares = {
        "forward": [forward.share for forward, _ in dense],
        "back": [backward_share(x.ours, both.ours, both.share) for x, both in dense],
    }
    for stage, target in (("forward", 0.8), ("back", 0.75)) if dense else ():
        figure = Figure(statistics.median(shares[stage]), SHARE, at_least=target)
        note = f"median of {len(dense)}: large, unmasked and float32"
        yield Row(sweep.name, stage, "FMA peak", figure, kernel=note)


def backward_share(forward: float, both: float, share_of_both: float) -> float:
    return share_of_both * BACKWARD_SHARE * both / max(both - forward, 1e-9)
