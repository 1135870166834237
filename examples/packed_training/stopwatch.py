"""Times attention's two passes where they happen, in the middle of a training step."""

from time import perf_counter

from torch import Tensor

from .contenders import Attend


class Stopwatch:
    """Stands in for an attention function, and adds up the seconds of all its calls."""

    def __init__(self, attend: Attend) -> None:
        self.forward = 0.0
        self.backward = 0.0
        self._attend = attend
        self._mark = 0.0

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None = None
    ) -> Tensor:
        # Autograd runs the newest operation first. So attention's backward pass, and nothing else,
        # lies between the gradient of its output and the gradients of these new views.
        q, k, v = (x.view_as(x) for x in (q, k, v))
        start = perf_counter()
        out = self._attend(q, k, v, dropout, scale)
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
