"""Runs a planning case: its time and memory, and their growth with the number of tokens."""

import math
import mmap
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ... import Plan, documents, plan, window
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .table import MEBIBYTES, MIB, Figure, Row, Settings, duration, mebibytes
from .timing import fastest, timed

SHORTEST_DOCUMENT, LONGEST_DOCUMENT, REACH = 16, 4096, 255
MOST_MILLISECONDS, MOST_MEBIBYTES = 100, 64
MOST_GROWTH = 12  # Of time and of memory, from a tenth of the tokens.


def rows(name: str, settings: Settings, tokens: int) -> Iterator[Row]:
    row = partial(Row, name, "plan")
    counts = (tokens, tokens // 10)
    times = fastest({x: timed(_planner(x)) for x in counts}, settings.seconds)
    whole, tenth = times.values()
    yield row("time", Figure(whole * 1e3, "{:.1f} ms", at_most=MOST_MILLISECONDS))
    growth = Figure(whole / tenth, at_most=MOST_GROWTH)
    yield row("time of a tenth", growth, duration(whole), duration(tenth))

    if not can_measure_memory():
        yield row("peak memory", None)
        return
    size, tenth_size = (in_fresh_process(partial(_memory, x, settings.threads)) for x in counts)
    yield row("peak memory", Figure(size / MIB, MEBIBYTES, at_most=MOST_MEBIBYTES))
    growth = Figure(size / max(tenth_size, mmap.PAGESIZE), at_most=MOST_GROWTH)
    yield row("memory of a tenth", growth, mebibytes(size), mebibytes(tenth_size))


def _planner(tokens: int) -> Callable[[], Plan]:
    most_documents = math.ceil(tokens / SHORTEST_DOCUMENT)
    lengths = np.random.default_rng(0).integers(SHORTEST_DOCUMENT, LONGEST_DOCUMENT, most_documents)
    ids = np.searchsorted(np.cumsum(lengths), np.arange(tokens), side="right")
    shape_only = torch.empty(()).expand(1, 8, tokens, 64)
    return partial(plan, documents(ids) & window(REACH, 0), shape_only, shape_only)


def _memory(tokens: int, threads: int) -> int:
    torch.set_num_threads(threads)
    _planner(LONGEST_DOCUMENT)()  # Starts the threads and pages the code in.
    return peak_growth(_planner(tokens))
