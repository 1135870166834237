"""Moves tokens between ranks, and their gradients back, with one uneven all-to-all each way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._indices import Indices

Result = TypeVar("Result")


class Exchange:
    """Each method starts a transfer, and returns a function that waits for it."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        lent: Sequence[NDArray[np.integer]],
        borrowed: Sequence[NDArray[np.int32]],
    ) -> None:
        """For each rank: which of our tokens it gets, and the positions of those we get from it."""
        arriving = np.concatenate(borrowed)
        order = np.argsort(arriving, kind="stable")
        self.positions = arriving[order]
        self._group = group
        self._lent = Indices(np.concatenate(lent))
        self._by_position = Indices(order)
        self._by_rank = Indices(np.argsort(order, kind="stable"))
        self._lent_counts = list(map(len, lent))
        self._borrowed_counts = list(map(len, borrowed))

    def fetch(self, x: Tensor, axis: int) -> Callable[[], Tensor]:
        """The result has the tokens at `positions` along `axis`."""
        counts = self._lent_counts, self._borrowed_counts
        return self._start(x, axis, self._lent, counts, partial(self._by_position.take, axis=axis))

    def give_back(self, gradient: Tensor, axis: int, total: Tensor) -> Callable[[], None]:
        """Adds to `total` the other ranks' gradients of what they fetched from here."""
        counts = self._borrowed_counts, self._lent_counts
        add = partial(self._lent.add, total, axis)
        return self._start(gradient, axis, self._by_rank, counts, add)

    def _start(
        self,
        x: Tensor,
        axis: int,
        tokens: Indices,
        counts: tuple[list[int], list[int]],
        read: Callable[[Tensor], Result],
    ) -> Callable[[], Result]:
        """`read` gets what has arrived, and must keep no view of it."""
        sent, received = counts
        outgoing = tokens.take(x.movedim(axis, 0), 0).contiguous()
        incoming = outgoing.new_empty((sum(received), *outgoing.shape[1:]))
        work = dist.all_to_all_single(
            _bytes(incoming), _bytes(outgoing), received, sent, self._group, async_op=True
        )

        def wait() -> Result:
            assert work is not None  # As it is for every member of the group.
            work.wait()
            # Gloo's thread lets go of the buffers in its own time, so their memory is freed here.
            outgoing.untyped_storage().resize_(0)
            result = read(incoming.movedim(0, axis))
            incoming.untyped_storage().resize_(0)
            return result

        return wait


def _bytes(x: Tensor) -> Tensor:
    """Back ends differ in the dtypes that they know, but all know bytes."""
    return x.view(-1).view(torch.uint8).view(len(x), x.shape[1:].numel() * x.element_size())


class Fetch(torch.autograd.Function):
    """`Exchange.fetch` for autograd. `before_backward` is called before the gradients travel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, axis: int, exchange: Exchange, before_backward: Callable[[], None]
    ) -> Tensor:
        ctx.saved = x.shape, axis, exchange, before_backward
        return exchange.fetch(x, axis)()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        shape, axis, exchange, before_backward = ctx.saved
        before_backward()
        total = gradient.new_zeros(shape, dtype=sum_type(gradient.dtype))
        exchange.give_back(gradient, axis, total)()
        return total.to(gradient.dtype), None, None, None


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
