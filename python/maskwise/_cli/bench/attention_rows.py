"""Runs an attention case, and holds its measurements to its goals."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from .contenders import build
from .goals import (
    MIB,
    AttentionCase,
    Contender,
    ExtraMemory,
    Faster,
    Goal,
    Overhead,
    Pass,
    PeakShare,
    Scaling,
    Within,
)
from .measure import Probe, measure
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .settings import Settings
from .table import MEBIBYTES, RATIO, SHARE, Figure, Row, duration
from .workload import Workload


def attention_rows(case: AttentionCase, settings: Settings) -> Iterator[Row]:
    workload = Workload(case, settings.dtype)
    on_cpu = case.device == "cpu"
    for which in case.passes:
        goals = [goal for goal in case.goals if _applies(goal, case, which, settings)]
        peers = [goal.peer for goal in goals if isinstance(goal, Faster | Within | Overhead)]
        probes = list(Probe) if any(isinstance(goal, Scaling) for goal in goals) else [Probe.PEAK]
        times = measure(workload, which, peers, settings.seconds, probes if on_cpu else ())
        speed = workload.useful_flop(which) / times[Contender.OURS]
        for goal in goals:
            row = _judge(goal, case, which, times, speed, settings)
            if on_cpu and not settings.has_full_targets:
                row = _with_only_sdpa_to_beat(row, goal)
            if goal is goals[0]:
                share = f" {speed * times[Probe.PEAK]:4.0%}" if on_cpu else ""
                row = replace(row, speed=f"{speed / 1e9:.0f}{share}", kernel=workload.kernel())
            yield row


def _applies(goal: Goal, case: AttentionCase, which: Pass, settings: Settings) -> bool:
    match goal:
        case Faster(peer=Contender.FLEX):
            # It has no backward on a CPU.
            return settings.flex and (which is Pass.FORWARD or case.device != "cpu")
        case Faster() | Within():
            return True
        case Scaling():
            return settings.threads > 1
        case _:
            return which is Pass.FORWARD


def _judge(
    goal: Goal,
    case: AttentionCase,
    which: Pass,
    times: Mapping[Contender | Probe, float],
    speed: float,
    settings: Settings,
) -> Row:
    row = partial(Row, case.name, which.value)
    ours = times[Contender.OURS]
    match goal:
        case Faster(peer, forward, both):
            target = forward if which is Pass.FORWARD else both
            figure = Figure(times[peer] / ours, RATIO, at_least=target)
        case Within(peer, forward, both):
            target = forward if which is Pass.FORWARD else both
            figure = Figure(ours / times[peer], RATIO, at_most=target)
        case Overhead(peer, seconds):
            figure = Figure((ours - times[peer]) * 1e6, "{:+.1f} us", at_most=seconds * 1e6)
        case PeakShare(share):
            peak = 1 / times[Probe.PEAK]
            figure = Figure(speed / peak, SHARE, at_least=share)
            return row("FMA peak, GFLOP/s", figure, f"{speed / 1e9:.0f}", f"{peak / 1e9:.0f}")
        case Scaling(share):
            gain = times[Probe.SERIAL_OURS] / ours
            probe_gain = times[Probe.SERIAL_PEAK] / times[Probe.PEAK]
            figure = Figure(gain / probe_gain, SHARE, at_least=share)
            return row("FMA thread gain", figure, RATIO.format(gain), RATIO.format(probe_gain))
        case ExtraMemory(size):
            if not can_measure_memory():
                return row("extra memory", None)
            extra = in_fresh_process(partial(_extra_memory, case, settings))
            return row("extra memory", Figure(extra / MIB, MEBIBYTES, at_most=size / MIB))
    return row(peer.value, figure, duration(ours), duration(times[peer]))


def _with_only_sdpa_to_beat(row: Row, goal: Goal) -> Row:
    if row.figure is None or isinstance(goal, Overhead):
        return row
    target = 1.0 if isinstance(goal, Faster) and goal.peer is Contender.SDPA else None
    return replace(row, figure=replace(row.figure, at_least=target, at_most=None))


def _extra_memory(case: AttentionCase, settings: Settings) -> int:
    torch.set_num_threads(settings.threads)
    # A short call first starts the threads and pages the code in, which no later call pays for.
    short = Workload(replace(case, shape=(*case.shape[:2], 128, 16)), settings.dtype)
    full = Workload(case, settings.dtype)
    warm_up, call = (
        workload.call(build(Contender.OURS, workload, case.dropout), Pass.FORWARD)
        for workload in (short, full)
    )
    warm_up()
    if case.device == "cpu":
        return peak_growth(call) - full.q.nbytes
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    call()
    return torch.accelerator.max_memory_allocated() - before - full.q.nbytes
