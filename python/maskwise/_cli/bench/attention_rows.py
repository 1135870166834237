"""Runs an attention case, and holds its measurements to its goals."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from .cases import FLEX, FORWARD, MEMORY, OURS, OVERHEAD, PEAK, SCALING, SDPA, Goals, Problem
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .table import MEBIBYTES, MIB, RATIO, SHARE, Figure, Row, Settings, race
from .timing import fastest, on_one_thread, seconds_per_peak_flop
from .workload import Workload


def rows(name: str, settings: Settings, problem: Problem, goals: Goals) -> Iterator[Row]:
    workload = Workload(name, problem, settings.dtype)
    on_cpu = problem.device == "cpu"
    for index, which in enumerate(problem.passes):
        applies = {
            FLEX: settings.flex and (which == FORWARD or not on_cpu),  # A CPU has no backward.
            SCALING: settings.threads > 1,
            **dict.fromkeys((PEAK, MEMORY, OVERHEAD), which == FORWARD),
        }
        wanted = [goal for goal in goals if applies.get(goal, True)]
        peers = [SDPA if x == OVERHEAD else x for x in wanted if x not in (PEAK, SCALING, MEMORY)]
        timers = workload.timers(which, peers) | ({PEAK: seconds_per_peak_flop} if on_cpu else {})
        if SCALING in wanted:
            timers |= {f"serial {x}": on_one_thread(timers[x]) for x in (PEAK, OURS)}
        times = fastest(timers, settings.seconds)
        ours = times[OURS]
        speed = workload.useful_flop(which) / ours
        for goal in wanted:
            target = dict(enumerate(goals[goal])).get(index)
            if on_cpu and not settings.has_full_targets and goal != OVERHEAD:
                target = 1.0 if goal == SDPA else None
            line = partial(Row, name, which, goal)
            if goal == OVERHEAD:
                extra = Figure(
                    (ours - times[SDPA]) * 1e6, "{:+.1f} us", None, target and target * 1e6
                )
                row = race(name, which, SDPA, ours, times[SDPA], None)._replace(figure=extra)
            elif goal == PEAK:
                rates = f"{speed / 1e9:.0f}", f"{1e-9 / times[PEAK]:.0f}"
                row = line(Figure(speed * times[PEAK], SHARE, target), *rates)
            elif goal == SCALING:
                gain, probe = (times[f"serial {x}"] / times[x] for x in (OURS, PEAK))
                row = line(Figure(gain / probe, SHARE, target), *map(RATIO.format, (gain, probe)))
            elif goal == MEMORY and can_measure_memory():
                size = in_fresh_process(partial(_extra_memory, problem, settings))
                row = line(Figure(size / MIB, MEBIBYTES, at_most=target and target / MIB))
            elif goal == MEMORY:
                row = line(None)
            else:
                row = race(name, which, goal, ours, times[goal], target)
            if goal == wanted[0]:
                share = f" {speed * times[PEAK]:4.0%}" if on_cpu else ""
                row = row._replace(speed=f"{speed / 1e9:.0f}{share}", kernel=workload.kernel())
            yield row


def _extra_memory(problem: Problem, settings: Settings) -> int:
    torch.set_num_threads(settings.threads)
    # A short call first starts the threads and pages the code in, which no later call pays for.
    short = Workload("", replace(problem, shape=(*problem.shape[:2], 128, 16)), settings.dtype)
    full = Workload("", problem, settings.dtype)
    call = full.call(OURS, FORWARD, problem.dropout)
    short.call(OURS, FORWARD, problem.dropout)()
    if problem.device == "cpu":
        return peak_growth(call) - full.q.nbytes
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    call()
    return torch.accelerator.max_memory_allocated() - before - full.q.nbytes
