"""The ContextParallel class."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, overload

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._base.arrays import Array
from .._base.options import read_count, read_integer, row_shape
from .._calls.plan import Plan
from .._masks import Mask
from ..torch._mode import outside_graphs
from ..torch._ops import draw_seed
from ._agreement import Proposal, agreement
from ._arguments import (
    attention_terms,
    describe,
    read_axis,
    read_inputs,
    read_keywords,
    read_tensor,
)
from ._attention import Attention
from ._call import Call
from ._exchange import Exchange, Fetch
from ._indices import Indices
from ._placement import place
from ._report import Report, make_report
from ._schedule import Schedule
from ._whole import plan_whole


class ContextParallel:
    """Spreads one sequence over the ranks of a process group, with equal work for each.

    Every rank makes one from the same mask, and then makes the same calls in the same order.
    `shard` and `explain` are the exceptions: they involve no other rank.

    Args:
        mask: Anything that `maskwise.attention` takes, for the whole sequence. It is read once.
        length: The tokens in the whole sequence.
        group: The default group if None. If no group is running, only `explain` works.
        batch, heads: Needed only for a `predicate` that reads ``b`` or ``h``.
    """

    @outside_graphs
    def __init__(
        self,
        mask: Mask | Plan | Array | None,
        length: int,
        group: dist.ProcessGroup | None = None,
        *,
        batch: int | None = None,
        heads: int | None = None,
    ) -> None:
        self._group = group
        self._is_running = _is_running(group)
        if not self._is_running:
            self._whole = plan_whole(mask, length, batch, heads)
            return
        with agreement(group, "ContextParallel") as proposal:
            self._whole = plan_whole(mask, length, batch, heads)
            self._terms = {
                "length": str(self._whole.length),
                "the mask": f"one with hash {_core.fingerprint(self._whole.plan):016x}",
            }
            proposal.terms |= self._terms
        self._shares = place(self._whole.plan, self._whole.length, dist.get_world_size(group))
        self._share = Indices(self._shares[dist.get_rank(group)])
        self._schedule = Schedule(self._whole.plan, self._shares, group)

    def shard(self, x: Tensor | Array, dim: int) -> Tensor:
        """This rank's tokens of ``x``, in their original order. They need not be neighbours.

        So shift labels before sharding them, and give the model sharded position ids.
        """
        self._expect_group("shard")
        x = read_tensor(x, "shard: x")
        dim = read_integer(dim, "shard: dim")
        axis = read_axis(x, dim, self._whole.length, "shard: x", "the whole sequence")
        return self._share.take(x, axis)

    @outside_graphs
    def unshard(self, x: Tensor, dim: int) -> Tensor:
        """The whole sequence, on every rank. In backward, all ranks' gradients are summed."""
        self._expect_group("unshard")
        with agreement(self._group, "unshard") as proposal:
            x = read_tensor(x, "unshard: x")
            dim = read_integer(dim, "unshard: dim")
            axis = read_axis(x, dim, len(self._share), "unshard: x", "this rank's share")
            proposal.terms |= {**self._terms, "x": describe(x, axis)}
        whole: Tensor = Fetch.apply(x, axis, self._to_everyone, self._meeting("unshard", proposal))
        return whole

    @overload
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
    ) -> Tensor: ...

    @overload
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
    ) -> tuple[Tensor, Tensor]: ...

    @outside_graphs
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Any
    ) -> Any:
        """This rank's share of `maskwise.attention` over the whole sequence, from its own tokens.

        The options are that function's: ``bias``, ``scale``, ``dropout``, ``seed``, ``softcap``,
        ``sinks`` and ``layout``. ``bias`` has all keys, and this rank's queries or all. Without
        ``seed``, dropout uses the one that the first rank draws.
        """
        self._expect_group("attention")
        with agreement(self._group, "attention") as proposal:
            bias, sinks, plain, seed = read_keywords(**options)
            inputs = read_inputs(
                (q, k, v, bias, sinks), plain.layout, self._share, self._whole.length
            )
            batch, heads, _ = row_shape(q.shape, plain.layout)
            self._whole.check_call(batch, heads)
            pieces = self._schedule.pieces(batch, heads)
            proposal.terms |= self._terms | attention_terms(inputs, plain, seed)
            if seed is None and plain.dropout > 0:
                proposal.number = int(draw_seed(inputs[0].device))
        seed = proposal.number if seed is None else seed
        call = Call(pieces, plain, seed, self._meeting("attention", proposal))
        out, lse = Attention.apply(call, *inputs)
        return (out, lse) if return_lse else out

    def explain(
        self,
        ranks: int | None = None,
        *,
        key_heads: int = 8,
        head_size: int = 128,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Report:
        """Each rank's work and traffic, computed from the mask alone. Print the result.

        Args:
            ranks: The group's size by default. Any number will do, with or without a group.
            key_heads, head_size, dtype: Those of ``k`` and ``v``, for counting bytes.
        """
        if ranks is None and not self._is_running:
            raise ValueError("explain: no process group is running, so pass the number of ranks.")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"explain: dtype is {dtype!r}; expected one such as torch.bfloat16.")
        numbers = 2 * self._whole.batch * read_count(key_heads, "explain: key_heads", 1)
        numbers *= read_count(head_size, "explain: head_size", 1)
        plan, length = self._whole.plan, self._whole.length
        if ranks is None:
            shares = self._shares
        else:
            shares = place(plan, length, read_count(ranks, "explain: ranks", 1))
        return make_report(plan, shares, numbers * dtype.itemsize)

    @cached_property
    def _to_everyone(self) -> Exchange:
        return Exchange(
            self._group, [np.arange(len(self._share))] * len(self._shares), self._shares
        )

    def _meeting(self, operation: str, agreed: Proposal) -> Callable[[], None]:
        """Checks that all ranks have come to the backward pass of the same call."""

        def meet() -> None:
            with agreement(self._group, f"the backward pass of {operation}") as proposal:
                proposal.terms = agreed.terms | proposal.terms

        return meet

    def _expect_group(self, operation: str) -> None:
        if not self._is_running:
            raise RuntimeError(
                f"{operation}: this ContextParallel was made while no process group was running. "
                "Start with torchrun, and call torch.distributed.init_process_group() first."
            )


def _is_running(group: dist.ProcessGroup | None) -> bool:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"ContextParallel: group is {group!r}; expected a ProcessGroup that this rank belongs "
            "to. For a DeviceMesh, pass its get_group()."
        )
    return dist.is_initialized()
