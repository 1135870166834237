"""Runs a planning case: its time and memory, and their growth with the number of tokens."""

import math
import mmap
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ... import Plan, documents, plan, window
from .goals import MIB, PlanCase
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .settings import Settings
from .table import MEBIBYTES, RATIO, Figure, Row, duration, mebibytes
from .timing import fastest, timed

SHORTEST_DOCUMENT = 16
LONGEST_DOCUMENT = 4096
REACH = 255


def plan_rows(case: PlanCase, settings: Settings) -> Iterator[Row]:
    row = partial(Row, case.name, "plan")
    counts = (case.tokens, case.tokens // 10)
    times = fastest({tokens: timed(_planner(tokens)) for tokens in counts}, settings.seconds)
    whole, tenth = times.values()
    yield row("time", Figure(whole * 1e3, "{:.1f} ms", at_most=case.seconds * 1e3))
    growth = Figure(whole / tenth, RATIO, at_most=case.growth)
    yield row("time of a tenth", growth, duration(whole), duration(tenth))

    if not can_measure_memory():
        yield row("peak memory", None)
        return
    size, tenth_size = (
        in_fresh_process(partial(_plan_memory, tokens, settings.threads)) for tokens in counts
    )
    yield row("peak memory", Figure(size / MIB, MEBIBYTES, at_most=case.size / MIB))
    growth = Figure(size / max(tenth_size, mmap.PAGESIZE), RATIO, at_most=case.growth)
    yield row("memory of a tenth", growth, mebibytes(size), mebibytes(tenth_size))


def _planner(tokens: int) -> Callable[[], Plan]:
    most_documents = math.ceil(tokens / SHORTEST_DOCUMENT)
    lengths = np.random.default_rng(0).integers(SHORTEST_DOCUMENT, LONGEST_DOCUMENT, most_documents)
    ids = np.searchsorted(np.cumsum(lengths), np.arange(tokens), side="right")
    shape_only = torch.empty(()).expand(1, 8, tokens, 64)
    return partial(plan, documents(ids) & window(REACH, 0), shape_only, shape_only)


def _plan_memory(tokens: int, threads: int) -> int:
    torch.set_num_threads(threads)
    _planner(LONGEST_DOCUMENT)()  # Starts the threads and pages the code in.
    return peak_growth(_planner(tokens))
