"""Times two ranks of one thread against one process of one thread, on packed causal documents."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Mask, attention
from ...distributed import ContextParallel
from .cases import BOTH, FORWARD, PASSES
from .patterns import web_documents
from .ranks import start_ranks
from .table import Row, Settings, race
from .timing import difference, fastest, require_agreement, timed

HEADS, HEAD_SIZE, LEAST_GAIN = 8, 64, 1.7


def rows(name: str, settings: Settings, tokens: int) -> Iterator[Row]:
    with start_ranks(2, timedelta(minutes=5)) as ranks:

        def slowest(timer: Callable[[int, str, str], float], which: str) -> float:
            return max(ranks.run(timer, tokens, settings.dtype, which))

        for error in ranks.run(_difference, tokens, settings.dtype):
            require_agreement(name, "one rank", error, getattr(torch, settings.dtype))
        for which in PASSES:
            timers = {x: partial(slowest, x, which) for x in (_time_together, _time_alone)}
            two, one = fastest(timers, settings.seconds).values()
            yield race(name, which, "one rank", two, one, LEAST_GAIN)


@cache
def _operands(tokens: int, dtype: str) -> tuple[Mask, list[Tensor]]:
    """The mask; and q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    tensors = torch.randn(4, 1, HEADS, tokens, HEAD_SIZE, generator=generator)
    return web_documents(tokens, tokens // 64, tokens // 8), list(tensors.to(getattr(torch, dtype)))


def _step(attend: Callable[..., Tensor], tensors: list[Tensor], which: str) -> list[Tensor]:
    inputs = [x.detach().requires_grad_(which == BOTH) for x in tensors[:3]]
    out = attend(*inputs)
    return (
        [out] if which == FORWARD else [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]
    )


def _difference(tokens: int, dtype: str) -> float:
    mask, tensors = _operands(tokens, dtype)
    context = ContextParallel(mask, tokens)
    ours = _step(context.attention, [context.shard(x, 2) for x in tensors], BOTH)
    whole = _step(partial(attention, mask=mask), tensors, BOTH)
    return difference(ours, [context.shard(x, 2) for x in whole])


def _time_alone(tokens: int, dtype: str, which: str) -> float:
    mask, tensors = _operands(tokens, dtype)
    step = partial(_step, partial(attention, mask=mask), tensors, which)
    return timed(step)() if dist.get_rank() == 0 else 0


def _time_together(tokens: int, dtype: str, which: str) -> float:
    """The time includes planning and placing, but not sharding: a model shards only token ids."""
    mask, tensors = _operands(tokens, dtype)
    placed = ContextParallel(mask, tokens)
    shares = [placed.shard(x, 2) for x in tensors]
    dist.barrier()
    return timed(lambda: _step(ContextParallel(mask, tokens).attention, shares, which))()
