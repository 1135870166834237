"""Sends a call that checkpointing recomputes to the kernels that first ran it.

A patch may have begun or ended by then, and PyTorch's kernels neither drop the pairs that ours do
nor save the same tensors. Calls are told apart by their shapes and by the random state, which
checkpointing restores. Where those agree, autograd's numbering of its nodes decides.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from .._base import torch_private

_MOST_KINDS = 2**15  # Far more calls than one backward pass recomputes.
_MOST_RUNS = 16


class _Run(NamedTuple):
    """Calls of one kind that followed each other to the same kernels."""

    is_ours: bool
    thread: int
    first: int
    """The number that autograd would have given next, which each thread counts for itself."""
    last: int


class History:
    """The calls since it was made that may be recomputed. Its caller holds a lock."""

    def __init__(self) -> None:
        self.has_ours = False
        self._thread, self._start = threading.get_ident(), torch_private.next_node_number()
        self._runs: OrderedDict[Hashable, deque[_Run]] = OrderedDict()
        self._recomputed: dict[Hashable, tuple[int | None, bool]] = {}

    def note(self, kinds: list[Hashable], is_ours: bool) -> None:
        self.has_ours |= is_ours
        self._recomputed.clear()  # A backward pass that failed has not.
        thread, now = threading.get_ident(), torch_private.next_node_number()
        for kind in kinds:
            runs = self._runs.pop(kind, None)
            if runs is None or runs[-1].thread != thread:
                runs = deque(maxlen=_MOST_RUNS)
            first = runs.pop().first if runs and runs[-1].is_ours == is_ours else now
            runs.append(_Run(is_ours, thread, first, now))
            self._runs[kind] = runs
            if len(self._runs) > _MOST_KINDS:
                self._runs.popitem(last=False)

    def was_ours(self, kinds: list[Hashable]) -> bool:
        # A checkpoint inside a reentrant one has a backward pass of its own, and nodes that the
        # outer pass has only just made. It follows that pass.
        outer, is_ours = self._recomputed.get(kinds[0], (backward_pass(), False))
        if outer == backward_pass():
            if not self._recomputed:
                torch_private.after_backward(self._recomputed.clear)
            is_ours = self._look_up(kinds)
            self._recomputed[kinds[0]] = outer, is_ours
        return is_ours

    def _look_up(self, kinds: list[Hashable]) -> bool:
        runs = next(filter(None, map(self._runs.get, kinds)), None)
        number = torch_private.node_number(torch_private.current_node())
        if runs is None or (runs[0].thread == self._thread and number < self._start):
            return False
        # The node that asks for a recomputation was made after the call, unless it is reentrant.
        if _has_saving_hooks():
            return next((x for x in reversed(runs) if x.first <= number), runs[0]).is_ours
        return next((x for x in runs if x.last > number), runs[-1]).is_ours


def backward_pass() -> int | None:
    """Tells one backward pass from another. Attention that runs inside one is a recomputation."""
    is_inside = torch_private.current_node() is not None
    return torch_private.current_graph_task() if is_inside else None


def may_be_recomputed() -> bool:
    """A checkpoint has hooks on saved tensors or, if reentrant, is an autograd.Function."""
    in_function = not (torch_private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or _has_saving_hooks()


def kinds_of(arguments: tuple[Any, ...], setting: Hashable) -> list[Hashable]:
    """An exact key for an SDPA call, and one for where its surroundings have not been restored."""
    shapes = tuple(getattr(x, "shape", x) for x in arguments)
    if len(arguments) > 4 and arguments[4] > 0:
        if not arguments[0].is_cuda:
            setting = hash(torch.get_rng_state().numpy().tobytes())
        elif not torch.cuda.is_current_stream_capturing():
            setting = torch.cuda.get_rng_state(arguments[0].device).numpy().tobytes()
    return [(shapes, setting), shapes]


def _has_saving_hooks() -> bool:
    return torch_private.top_saving_hooks(True) is not None
