"""Times attention's two passes where they happen, in the middle of a training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from torch import Tensor


class Stopwatch:
    """Adds up the seconds of the attention calls that it runs."""

    def __init__(self) -> None:
        self.forward = 0.0
        self.backward = 0.0
        self._mark = 0.0

    def run(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Autograd runs the newest operation first. So attention's backward pass, and nothing else,
        # lies between the gradient of its output and the gradients of these new views.
        q, k, v = (x.view_as(x) for x in (q, k, v))
        start = perf_counter()
        out = attend(q, k, v)
        self.forward += perf_counter() - start
        out.register_hook(self._start_backward)
        for x in (q, k, v):
            x.register_hook(self._count_backward)
        return out

    def readings(self) -> dict[str, float]:
        return {"attention, forward": self.forward, "attention, backward": self.backward}

    def _start_backward(self, gradient: Tensor) -> None:
        self._mark = perf_counter()

    def _count_backward(self, gradient: Tensor) -> None:
        now = perf_counter()
        self.backward += now - self._mark
        self._mark = now


@contextmanager
def timing_attention(implementation: str) -> Iterator[Stopwatch]:
    """Times the calls that Transformers makes to the attention of that name."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    stopwatch = Stopwatch()
    attend = ALL_ATTENTION_FUNCTIONS[implementation]

    def timed(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        return stopwatch.run(lambda *qkv: attend(layer, *qkv, mask, **options)[0], q, k, v), None

    ALL_ATTENTION_FUNCTIONS[implementation] = timed
    try:
        yield stopwatch
    finally:
        del ALL_ATTENTION_FUNCTIONS[implementation]
