"""Times one pass of one case, once the contenders are known to agree."""

from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from ..errors import CommandError
from .contenders import build
from .goals import Contender, Pass
from .timing import Timer, fastest, on_one_thread, seconds_per_peak_flop, timed
from .workload import Workload

# The error's norm over the result's. Rounding stays well below these, and a wrong mask far above.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Probe(Enum):
    PEAK = auto()
    SERIAL_PEAK = auto()
    SERIAL_OURS = auto()


def measure(
    workload: Workload,
    which: Pass,
    peers: Sequence[Contender],
    seconds: float,
    probes: Sequence[Probe] = (),
) -> dict[Contender | Probe, float]:
    """The best time of maskwise, each peer and each probe. A peak's is the time of one FLOP."""
    with torch.set_grad_enabled(which is Pass.BOTH):
        _compare(workload, which, peers)
        timers: dict[Contender | Probe, Timer] = {
            contender: timed(
                workload.call(build(contender, workload, workload.case.dropout), which),
                workload.case.device,
            )
            for contender in (Contender.OURS, *peers)
        }
        probe_timers = {
            Probe.PEAK: seconds_per_peak_flop,
            Probe.SERIAL_PEAK: on_one_thread(seconds_per_peak_flop),
            Probe.SERIAL_OURS: on_one_thread(timers[Contender.OURS]),
        }
        timers.update((probe, probe_timers[probe]) for probe in probes)
        return fastest(timers, seconds)


def _compare(workload: Workload, which: Pass, peers: Sequence[Contender]) -> None:
    def results(contender: Contender) -> list[Tensor]:
        # Dropout is off, because no two libraries drop the same pairs.
        return workload.call(build(contender, workload, dropout=0.0), which)()

    ours = results(Contender.OURS)
    for peer in peers:
        if peer is Contender.UNMASKED:
            continue
        theirs = [x.float() for x in results(peer)]
        # With one visible key, the gradients of q and k are 0 but for rounding.
        size = max(x.norm() for x in theirs)
        for got, wanted in zip(ours, theirs, strict=True):
            error = float((got.float() - wanted).norm() / size.clamp(min=1e-30))
            if not error <= TOLERANCES[workload.dtype]:
                raise CommandError(
                    f"{workload.case.name} ({which.value}): our results and those of {peer.value} "
                    f"differ by {error:.1e} of their size, so their times can't be compared."
                )
