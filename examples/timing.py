"""Times several calls in turns, so that a change in the machine's speed reaches them all."""

from collections.abc import Callable
from timeit import timeit


def best_milliseconds(*calls: Callable[[], object], rounds: int) -> list[float]:
    readings = [[timeit(call, number=1) for call in calls] for _ in range(rounds)]
    return [1e3 * min(seconds) for seconds in zip(*readings, strict=True)]
