"""Times drawn cases that nobody has tuned for beside SDPA, and shows the worst."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from .cases import BOTH, FORWARD, OURS, PASSES, PEAK, SDPA, Problem
from .draws import draw_problems
from .patterns import UNMASKED
from .table import RATIO, SHARE, Figure, Row, Settings, race
from .timing import fastest, seconds_per_peak_flop
from .workload import Workload

SHORTEST_JUDGED = {FORWARD: 50e-6, BOTH: 200e-6}  # Below these, a call is mostly Python.
LEAST_DENSE_FLOP = 2e9  # Enough for the kernel alone to set the pace.
SHOWN = 12


class Reading(NamedTuple):
    ratio: float
    row: Row
    problem: Problem
    seconds: float
    flop: float
    seconds_at_peak: float


def rows(name: str, settings: Settings, tokens: int, seed: int, count: int = 200) -> Iterator[Row]:
    readings: dict[str, list[Reading]] = {which: [] for which in PASSES}
    for number, (problem, summary) in enumerate(draw_problems(seed, count, tokens)):
        workload = Workload(f"{name}.{number}", problem, settings.dtype)
        for which in PASSES:
            timers = workload.timers(which, [SDPA]) | {PEAK: seconds_per_peak_flop}
            times, flop = fastest(timers, settings.seconds / 100), workload.useful_flop(which)
            ours, least = times[OURS], flop * times[PEAK]
            row = race(workload.name, which, SDPA, ours, times[SDPA], None)
            row = row._replace(speed=f"{flop / ours / 1e9:.0f} {least / ours:4.0%}", kernel=summary)
            readings[which].append(Reading(times[SDPA] / ours, row, problem, ours, flop, least))
    for which, every in readings.items():
        shortest = SHORTEST_JUDGED[which]
        judged = sorted((x for x in every if x.seconds > shortest), key=lambda x: x.ratio)
        for x in judged[:SHOWN]:
            yield x.row._replace(figure=Figure(x.ratio, RATIO, 1 if x is judged[0] else None))
        unmasked = [x for x in every if x.problem.pattern == UNMASKED]
        for label, some, target in (("all", every, None), ("unmasked", unmasked, 1.25)):
            if some:
                median = Figure(statistics.median(x.ratio for x in some), RATIO, target)
                yield Row(name, which, SDPA, median, kernel=f"median of {len(some)}: {label}")
        slower = Figure(sum(x.ratio < 1 for x in judged), "{:.0f}", at_most=0)
        note = f"of {len(judged)} over {shortest * 1e6:.0f} us"
        yield Row(name, which, "cases slower", slower, kernel=note)

    shares: dict[str, list[float]] = {"forward": [], "back": []}
    for x, both in zip(readings[FORWARD], readings[BOTH], strict=True):
        is_plain = x.problem.pattern == UNMASKED and x.problem.dtype == "float32"
        if is_plain and x.flop > LEAST_DENSE_FLOP:
            least = both.seconds_at_peak * (1 - x.flop / both.flop)
            shares["forward"].append(x.seconds_at_peak / x.seconds)
            shares["back"].append(least / max(both.seconds - x.seconds, 1e-9))
    for stage, target in (("forward", 0.8), ("back", 0.75)) if shares["back"] else ():
        figure = Figure(statistics.median(shares[stage]), SHARE, target)
        note = f"median of {len(shares[stage])}: large, unmasked and float32"
        yield Row(name, stage, "FMA peak", figure, kernel=note)
