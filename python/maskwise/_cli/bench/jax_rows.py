"""Runs an attention case from JAX, against our own time from PyTorch and against jax.nn's."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ... import attention
from ..errors import is_installed
from .cases import FORWARD, OURS, PASSES, Goals, Problem
from .table import Row, Settings, race
from .timing import difference, fastest, require_agreement, timed
from .workload import Workload

FROM_PYTORCH, JAX_NN = "ours, PyTorch", "jax.nn"


def rows(name: str, settings: Settings, problem: Problem, goals: Goals) -> Iterator[Row]:
    if not is_installed("jax"):
        yield Row(name, "", "JAX is missing", None)
        return
    os.environ["PJRT_NPROC"] = str(settings.threads)  # XLA sizes its pool by it, as it starts.
    workload = Workload(name, problem, settings.dtype)
    for index, which in enumerate(PASSES):
        calls = {
            FROM_PYTORCH: workload.call(OURS, which),
            **_calls(workload, which, settings.dtype),
        }
        ours, theirs = ([torch.tensor(np.float32(x)) for x in calls[x]()] for x in (OURS, JAX_NN))
        results = {FROM_PYTORCH: calls[FROM_PYTORCH](), JAX_NN: [x.swapaxes(1, 2) for x in theirs]}
        for peer in goals:
            require_agreement(name, peer, difference(ours, results[peer]), workload.dtype)
        times = fastest({x: timed(call) for x, call in calls.items()}, settings.seconds)
        for peer, targets in goals.items():
            target = targets[index] if settings.has_full_targets else {JAX_NN: 1.0}.get(peer)
            yield race(name, which, peer, times[OURS], times[peer], target)


def _calls(workload: Workload, which: str, dtype: str) -> dict[str, Callable[[], list[Any]]]:
    """Each is jitted, has its mask as an argument, and gets inputs in its own layout."""
    import jax

    import maskwise.jax  # noqa: F401  Masks that were made before `import jax` become pytrees.

    def run(attend: Any, mask: Any, q: Any, k: Any, v: Any, upstream: Any) -> list[Any]:
        if which == FORWARD:
            return [attend(q, k, v, mask=mask)]
        out, backward = jax.vjp(partial(attend, mask=mask), q, k, v)
        return [out, *backward(upstream)]

    def prepare(attend: Any, mask: Any, arrays: list[Any]) -> Callable[[], list[Any]]:
        compiled = jax.jit(partial(run, attend))
        arguments = jax.device_put([mask, *arrays], jax.devices("cpu")[0])
        return lambda: list(jax.block_until_ready(compiled(*arguments)))

    tensors = (workload.q, workload.k, workload.v, workload.upstream)
    arrays = [x.detach().float().numpy().astype(dtype) for x in tensors]
    by_token = [x.swapaxes(1, 2) for x in arrays]
    return {
        OURS: prepare(attention, workload.mask, arrays),
        JAX_NN: prepare(jax.nn.dot_product_attention, np.asarray(workload.visible), by_token),
    }
