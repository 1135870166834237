"""Times a JVP against our forward pass, and a second derivative against both of our passes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .cases import BOTH, FIRST_ORDER, FORWARD, OURS, SDPA_MATH, Goals, Problem
from .table import Row, Settings, race
from .timing import difference, fastest, require_agreement, timed
from .workload import Attend, Workload


def rows(name: str, settings: Settings, problem: Problem, goals: Goals) -> Iterator[Row]:
    workload = Workload(name, problem, settings.dtype)
    stages = (("jvp", _jvp, FORWARD), ("second", _second, BOTH))
    for index, (stage, derive, which) in enumerate(stages):
        calls = {x: partial(derive, workload, workload.spelling(x, 0.0)) for x in (OURS, SDPA_MATH)}
        error = difference(calls[OURS](), calls[SDPA_MATH]())
        require_agreement(f"{name} ({stage})", SDPA_MATH, error, workload.dtype)
        timers = {x: timed(call) for x, call in calls.items()}
        times = fastest(timers | {FIRST_ORDER: timed(workload.call(OURS, which))}, settings.seconds)
        for peer, targets in goals.items():
            target = targets[index] if targets and settings.has_full_targets else None
            yield race(name, stage, peer, times[OURS], times[peer], target)


def _jvp(workload: Workload, attend: Attend) -> list[Tensor]:
    """The output and its tangent, along q, k and v at once."""
    inputs = workload.q.detach(), workload.k.detach(), workload.v.detach()
    return list(torch.func.jvp(attend, inputs, (workload.upstream,) * 3))


def _second(workload: Workload, attend: Attend) -> list[Tensor]:
    """Both passes, and then the product of the Hessian with a vector."""
    leaves, upstream = (workload.q, workload.k, workload.v), workload.upstream
    gradients = torch.autograd.grad(attend(*leaves), leaves, upstream, create_graph=True)
    return list(torch.autograd.grad(gradients, leaves, (upstream,) * 3))
