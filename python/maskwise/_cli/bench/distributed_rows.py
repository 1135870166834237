"""Runs the cases for one sequence over many ranks."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ... import Mask, attention, causal, documents, prefix, window
from ...distributed import ContextParallel
from ...distributed._plans import Tokens
from ...distributed._report import make_report
from ..errors import CommandError
from .distributed_cases import PlacementCase, RanksCase
from .goals import Pass
from .measure import TOLERANCES
from .ranks import start_ranks
from .settings import Settings
from .table import RATIO, Figure, Row, duration
from .timing import fastest, timed

LOAD = "{:.3f}x"
TRAFFIC = "{:.1%}"


def packed(tokens: int, median: int, longest: int) -> Mask:
    """Causal documents with log-normal lengths, as in a web corpus: a few hold most of the work."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1.3, 1 + 4 * tokens // median)
    ends = np.cumsum(lengths.clip(1, longest).astype(np.int64))
    return documents(np.searchsorted(ends, np.arange(tokens), side="right")) & causal()


def ranks_rows(case: RanksCase, settings: Settings) -> Iterator[Row]:
    with start_ranks(2, timedelta(minutes=5)) as ranks:
        error = max(ranks.run(_difference, case, settings.dtype))
        if not error <= TOLERANCES[getattr(torch, settings.dtype)]:
            raise CommandError(
                f"{case.name}: the results of one rank and of two differ by {error:.1e} of their "
                "size, so their times can't be compared."
            )
        for which in Pass:
            step = case, settings.dtype, which
            timers = {
                "two": partial(lambda *step: max(ranks.run(_time_together, *step)), *step),
                "one": partial(lambda *step: max(ranks.run(_time_alone, *step)), *step),
            }
            two, one = fastest(timers, settings.seconds).values()
            gain = Figure(one / two, RATIO, at_least=case.gain)
            yield Row(case.name, which.value, "one rank", gain, duration(two), duration(one))


def placement_rows(case: PlacementCase) -> Iterator[Row]:
    """The plain splits are given their best: they too fetch only the keys that they see."""
    tokens = case.tokens
    masks = {
        "packed": packed(tokens, tokens // 1024, tokens // 32),
        "long packed": packed(tokens, tokens // 128, tokens // 4),
        "window": window(tokens // 256 - 1, 0) | (prefix(4) & causal()),
        "causal": causal(),
    }
    for name, mask in masks.items():
        context = ContextParallel(mask, tokens)
        for ranks in case.ranks:
            ours = context.explain(ranks)
            most_traffic = None if name == "causal" else case.traffic
            work = Figure(ours.imbalance, LOAD, at_most=case.imbalance)
            moved = Figure(ours.traffic, TRAFFIC, at_most=most_traffic)
            for split in (contiguous, zigzag):
                theirs = make_report(context._whole.plan, split(tokens, ranks), 1)
                row = partial(Row, f"{name} {ranks}", against=split.__name__)
                yield row("work", figure=work, theirs=LOAD.format(theirs.imbalance))
                yield row("bytes", figure=moved, theirs=TRAFFIC.format(theirs.traffic))
                work, moved = Figure(work.value, LOAD), Figure(moved.value, TRAFFIC)  # Judged once.


def contiguous(tokens: int, ranks: int) -> list[Tokens]:
    return np.array_split(np.arange(tokens, dtype=np.int32), ranks)


def zigzag(tokens: int, ranks: int) -> list[Tokens]:
    chunks = contiguous(tokens, 2 * ranks)
    return [np.concatenate((chunks[rank], chunks[-1 - rank])) for rank in range(ranks)]


@cache
def _operands(case: RanksCase, dtype: str) -> tuple[Mask, list[Tensor]]:
    """The mask; and q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    tensors = torch.randn(4, 1, case.heads, case.tokens, case.head_size, generator=generator)
    mask = packed(case.tokens, case.tokens // 64, case.tokens // 8)
    return mask, list(tensors.to(getattr(torch, dtype)))


def _step(attend: Callable[..., Tensor], tensors: list[Tensor], which: Pass) -> list[Tensor]:
    inputs = [x.detach().requires_grad_(which is Pass.BOTH) for x in tensors[:3]]
    out = attend(*inputs)
    if which is Pass.FORWARD:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]


def _difference(case: RanksCase, dtype: str) -> float:
    mask, tensors = _operands(case, dtype)
    context = ContextParallel(mask, case.tokens)
    ours = _step(context.attention, [context.shard(x, 2) for x in tensors], Pass.BOTH)
    whole = _step(partial(attention, mask=mask), tensors, Pass.BOTH)
    pairs = zip(ours, (context.shard(x, 2).float() for x in whole), strict=True)
    return float(
        torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max()
    )


def _time_alone(case: RanksCase, dtype: str, which: Pass) -> float:
    mask, tensors = _operands(case, dtype)
    step = partial(_step, partial(attention, mask=mask), tensors, which)
    return timed(step)() if dist.get_rank() == 0 else 0


def _time_together(case: RanksCase, dtype: str, which: Pass) -> float:
    """The time includes planning and placing, but not sharding: a model shards only token ids."""
    mask, tensors = _operands(case, dtype)
    placed = ContextParallel(mask, case.tokens)
    shares = [placed.shard(x, 2) for x in tensors]
    dist.barrier()
    return timed(lambda: _step(ContextParallel(mask, case.tokens).attention, shares, which))()
