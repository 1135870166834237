"""Moves tokens between ranks, and their gradients back, with one uneven all-to-all each way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._indices import Indices


class Route:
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
        wait = self._start(x, axis, self._lent, self._lent_counts, self._borrowed_counts)
        return lambda: self._by_position.take(wait(), axis)

    def give_back(self, gradient: Tensor, axis: int, total: Tensor) -> Callable[[], None]:
        """Adds to `total` the other ranks' gradients of what they fetched from here."""
        wait = self._start(gradient, axis, self._by_rank, self._borrowed_counts, self._lent_counts)
        return lambda: self._lent.add(total, axis, wait())

    def _start(
        self, x: Tensor, axis: int, tokens: Indices, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        outgoing = tokens.take(x.movedim(axis, 0), 0).contiguous()
        incoming = outgoing.new_empty((sum(received), *outgoing.shape[1:]))
        work = dist.all_to_all_single(
            _bytes(incoming), _bytes(outgoing), received, sent, self._group, async_op=True
        )

        def wait() -> Tensor:
            assert work is not None  # As it is for every member of the group.
            work.wait()
            return incoming.movedim(0, axis)

        return wait


def _bytes(x: Tensor) -> Tensor:
    """Back ends differ in the dtypes that they know, but all know bytes."""
    return x.view(-1).view(torch.uint8).view(len(x), x.shape[1:].numel() * x.element_size())


class Fetch(torch.autograd.Function):
    """`Route.fetch` for autograd. `before_backward` is called before the gradients travel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, axis: int, route: Route, before_backward: Callable[[], None]
    ) -> Tensor:
        ctx.saved = x.shape, axis, route, before_backward
        return route.fetch(x, axis)()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        shape, axis, route, before_backward = ctx.saved
        before_backward()
        total = gradient.new_zeros(shape, dtype=sum_type(gradient.dtype))
        route.give_back(gradient, axis, total)()
        return total.to(gradient.dtype), None, None, None


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
