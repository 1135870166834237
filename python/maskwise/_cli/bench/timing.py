"""Times contenders that agree, in turns, so that a change in the machine's speed reaches all."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch

from ... import _core
from ..._base.threads import torch_threads
from ..errors import CommandError

Timer: TypeAlias = Callable[[], float]
Key = TypeVar("Key", bound=Hashable)

FEWEST_ROUNDS = 3
TURN_SECONDS = 0.03  # Short calls repeat for this long, so that most of them find warm caches.
GPU_CALLS = 5  # In a model, a GPU's calls follow each other with no wait between them.
# The error's norm over the result's. Rounding stays well below these, and a wrong mask far above.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def difference(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """Over the largest result: with one visible key, some gradients are 0 but for rounding."""
    errors = [(x.float() - y.float()).norm() for x, y in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).max() / max(x.float().norm() for x in theirs).clamp(min=1e-30))


def require_agreement(case: str, peer: str, error: float, dtype: torch.dtype) -> None:
    if not error <= TOLERANCES[dtype]:
        raise CommandError(
            f"{case}: our results and those of {peer} differ by {error:.1e} of their size, so "
            "their times can't be compared."
        )


def fastest(timers: Mapping[Key, Timer], seconds: float) -> dict[Key, float]:
    """The lowest reading of each timer, over rounds in which each has one turn."""
    best = dict.fromkeys(timers, math.inf)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
        for key, timer in timers.items():
            end_of_turn = time.perf_counter() + min(TURN_SECONDS, seconds / 8)
            best[key] = min(best[key], timer())
            while time.perf_counter() < end_of_turn:
                best[key] = min(best[key], timer())
        rounds += 1
    return best


def timed(call: Callable[[], object], device: str = "cpu") -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def gpu_timer() -> float:
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(GPU_CALLS):
            call()
        torch.accelerator.synchronize()
        return (time.perf_counter() - start) / GPU_CALLS

    return timer if device == "cpu" else gpu_timer


def seconds_per_peak_flop() -> float:
    return 1 / _core.measure_fma_peak(torch_threads())


def on_one_thread(timer: Timer) -> Timer:
    def serial_timer() -> float:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return timer()
        finally:
            torch.set_num_threads(threads)

    return serial_timer
