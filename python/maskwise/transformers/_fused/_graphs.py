"""Inference on a GPU: the packed layers, replayed as a CUDA graph for each of a few sizes.

A graph reads the weights where they lie, so it sees their new values. It is dropped when one moves.
"""

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _packed
from ._layers import Stack
from ._packing import Sequences

SIZES = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
"""Tokens. Beyond these, launches are a small part of the time, and filler tokens a larger one."""


class Recorder:
    """All that needs a real GPU. The graphs of one recorder share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._last_use = torch.cuda.Event()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # Libraries load kernels and allocate on first use, which a graph can't hold.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Calls on different streams share the buffers, so each waits for the one before."""
        with torch.cuda.device(self._device):
            self._last_use.wait()
            yield
            self._last_use.record()


class _Graph(NamedTuple):
    tokens: Tensor
    offsets: Tensor
    result: Tensor
    replay: Callable[[], None]


class Graphs:
    """One model's graphs. A copy of the model starts with none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key: object = None
        self._recorder: Recorder | None = None
        self._by_size: dict[int, _Graph] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()

    def run(self, stack: Stack, tokens: Tensor, offsets: Tensor) -> Tensor | None:
        """The last layer's states, or None if there are too many tokens for a graph."""
        count, sequences = tokens.shape[1], len(offsets) - 1
        index = bisect.bisect_left(SIZES, max(count, sequences))
        if index == len(SIZES):
            return None
        key = _all_that_a_graph_fixes(stack, tokens)
        with self._lock:
            if self._recorder is None or key != self._key:
                self._by_size.clear()
                self._key, self._recorder = key, Recorder(tokens.device)
            with self._recorder.turn():
                graph = self._by_size.get(SIZES[index])
                if graph is None:
                    graph = _record(self._recorder, stack, tokens, SIZES[index])
                    self._by_size[SIZES[index]] = graph
                # Filler tokens keep old values. They are in no sequence, so no real one sees them.
                graph.tokens[:, :count] = tokens
                graph.offsets[: sequences + 1] = offsets
                graph.offsets[sequences + 1 :] = count
                graph.replay()
                return graph.result[:, :count].clone()


def suits(tokens: Tensor) -> bool:
    return tokens.is_cuda and not torch.cuda.is_current_stream_capturing()


def _record(recorder: Recorder, stack: Stack, like: Tensor, size: int) -> _Graph:
    device = like.device.type
    # Autocast's cached copies of the weights would go stale, so the graph makes its own.
    autocast = torch.autocast(
        device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False
    )

    def states() -> Tensor:
        with torch.no_grad(), autocast:
            return _packed.run(
                stack, range(len(stack.layers)), tokens, Sequences(offsets).attend, 1
            )[0]

    def work() -> None:
        result.copy_(states())

    with torch.inference_mode(False):  # Later calls may write to the buffers in any mode.
        tokens = like.new_zeros(1, size, like.shape[2])
        offsets = torch.zeros(size + 1, dtype=torch.int32, device=like.device)
        result = torch.empty_like(states())
        return _Graph(tokens, offsets, result, recorder.record(work))


def _all_that_a_graph_fixes(stack: Stack, tokens: Tensor) -> list[Any]:
    device = tokens.device
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    precision = torch.backends.cuda.matmul.fp32_precision
    settings = [device, tokens.dtype, tokens.shape[2], stack.heads, autocast, precision]
    return settings + _places(stack)


def _places(stack: Stack) -> list[Any]:
    places: list[Any] = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in stack.weights]
    for layer in stack.layers:
        places += (layer.activation, *(getattr(norm, "eps", None) for norm in layer.norms()))
    return places
