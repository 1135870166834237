"""Runs an attention case from JAX, against our own time from PyTorch and against jax.nn's."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ... import attention
from ..errors import CommandError, is_installed
from .contenders import build
from .goals import Contender, JaxCase, Pass
from .measure import TOLERANCES
from .settings import Settings
from .table import RATIO, Figure, Row, duration
from .timing import fastest, timed
from .workload import Workload

FROM_JAX, FROM_PYTORCH, JAX_NN = "ours, JAX", "ours, PyTorch", "jax.nn"


def jax_rows(case: JaxCase, settings: Settings) -> Iterator[Row]:
    if not is_installed("jax"):
        yield Row(case.name, "", "JAX is missing", None)
        return
    os.environ["PJRT_NPROC"] = str(settings.threads)  # XLA sizes its pool by it, as it starts.
    workload = Workload(case.attention, settings.dtype)
    for which in Pass:
        calls = {
            FROM_PYTORCH: workload.call(build(Contender.OURS, workload, 0.0), which),
            **_jax_calls(workload, which, settings.dtype),
        }
        _compare({name: call() for name, call in calls.items()}, case, workload.dtype)
        times = fastest({name: timed(call) for name, call in calls.items()}, settings.seconds)
        ours = times[FROM_JAX]
        within, faster = (case.within, case.faster) if settings.has_full_targets else (None, 1.0)
        figures = {
            FROM_PYTORCH: Figure(ours / times[FROM_PYTORCH], RATIO, at_most=within),
            JAX_NN: Figure(times[JAX_NN] / ours, RATIO, at_least=faster),
        }
        for peer, figure in figures.items():
            yield Row(case.name, which.value, peer, figure, duration(ours), duration(times[peer]))


def _jax_calls(workload: Workload, which: Pass, dtype: str) -> dict[str, Callable[[], list[Any]]]:
    """Each is jitted, has its mask as an argument, and gets inputs in its own layout."""
    import jax

    import maskwise.jax  # noqa: F401  Masks that were made before `import jax` become pytrees.

    def run(attend: Any, mask: Any, q: Any, k: Any, v: Any, upstream: Any) -> list[Any]:
        if which is Pass.FORWARD:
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
        FROM_JAX: prepare(attention, workload.mask, arrays),
        JAX_NN: prepare(jax.nn.dot_product_attention, np.asarray(workload.visible), by_token),
    }


def _compare(results: dict[str, list[Any]], case: JaxCase, dtype: torch.dtype) -> None:
    peers = {
        FROM_PYTORCH: [x.float().numpy() for x in results[FROM_PYTORCH]],
        JAX_NN: [np.asarray(x, np.float32).swapaxes(1, 2) for x in results[JAX_NN]],
    }
    for peer, arrays in peers.items():
        for got, wanted in zip(results[FROM_JAX], arrays, strict=True):
            error = np.linalg.norm(np.asarray(got, np.float32) - wanted) / np.linalg.norm(wanted)
            if not error <= TOLERANCES[dtype]:
                raise CommandError(
                    f"{case.name}: our results from JAX and those of {peer} differ by {error:.1e} "
                    "of their size, so their times can't be compared."
                )
