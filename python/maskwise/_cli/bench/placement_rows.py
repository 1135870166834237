"""Work and traffic of one sequence over many ranks, computed from plans. No rank is started."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ... import causal, prefix, window
from ...distributed import ContextParallel
from ...distributed._report import make_report
from .patterns import web_documents
from .table import Figure, Row, Settings

LOAD, TRAFFIC = "{:.3f}x", "{:.1%}"
MOST_LOAD = 1.05  # The busiest rank's work, over the mean.
MOST_TRAFFIC = 0.25  # What packed and windowed masks move, as a share of an all-gather.


def rows(name: str, settings: Settings, tokens: int) -> Iterator[Row]:
    """The plain splits are given their best: they too fetch only the keys that they see."""
    masks = {
        "packed": web_documents(tokens, tokens // 1024, tokens // 32),
        "long packed": web_documents(tokens, tokens // 128, tokens // 4),
        "window": window(tokens // 256 - 1, 0) | (prefix(4) & causal()),
        "causal": causal(),
    }
    for kind, mask in masks.items():
        context = ContextParallel(mask, tokens)
        for ranks in (8, 64):
            ours = context.explain(ranks)
            work = Figure(ours.imbalance, LOAD, at_most=MOST_LOAD)
            moved = Figure(
                ours.traffic, TRAFFIC, at_most=None if kind == "causal" else MOST_TRAFFIC
            )
            order = np.arange(tokens, dtype=np.int32)
            halves = np.array_split(order, 2 * ranks)
            zigzag = [np.concatenate((halves[rank], halves[-1 - rank])) for rank in range(ranks)]
            for split, shares in (("contiguous", np.array_split(order, ranks)), ("zigzag", zigzag)):
                theirs = make_report(context._whole.plan, shares, 1)
                row = partial(Row, f"{kind} {ranks}", against=split)
                yield row("work", figure=work, theirs=LOAD.format(theirs.imbalance))
                yield row("bytes", figure=moved, theirs=TRAFFIC.format(theirs.traffic))
                work, moved = Figure(work.value, LOAD), Figure(moved.value, TRAFFIC)  # Judged once.
