"""Compares each device, instruction set, dtype and kernel with float64 math."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TypeAlias
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from .. import Mask, _core, attention, dense, explain, prefix
from .errors import CommandError, is_installed
from .reference import Floats, attention_with_gradients

SHAPE = (1, 2, 575, 40)  # A length and a head size that leave every tile a remainder.
BFLOAT16_SETS = ("avx512bf16", "amx")  # They have a tile kernel for that dtype, and nothing else.
NUMPY_DTYPES: tuple[str, ...] = ("float64", "float32", "float16")

# As shares of the largest expected value. A half type rounds its result once, and its gradients
# start from a rounded output, so it gets two units in the last place. Wider types also show the
# rounding of the sums, which grows as the root of the length: they get 64 units.
TOLERANCES = {
    "float64": 64 * 2.0**-52,
    "float32": 64 * 2.0**-23,
    "float16": 2 * 2.0**-10,
    "bfloat16": 2 * 2.0**-7,
}


@dataclass(frozen=True)
class Problem:
    path: str
    """The kernel that this mask must reach, and no other."""
    mask: Mask
    inputs: list[Floats]
    """``q``, ``k``, ``v`` and the output's gradient."""
    expected: list[Floats]


Runner: TypeAlias = Callable[[Problem, str], tuple[str, list[Floats]]]
Runners: TypeAlias = dict[str, tuple[Runner, tuple[str, ...]]]
"""For each pass, what gives the kernel's name and results, and the dtypes that it takes."""


def run() -> None:
    runners: Runners = {"forward": (_run_numpy, NUMPY_DTYPES)}
    if is_installed("torch"):
        runners["backward"] = (partial(_run_torch, "cpu"), tuple(TOLERANCES))
    problems = _problems()
    verdicts: list[bool] = []
    print(f"{'kernel':<32}{'pass':<10}{'dtype':<10}{'error':>8}{'limit':>9}")
    for instruction_set in _allowed_instruction_sets():
        with patch.dict(os.environ, MASKWISE_ISA=instruction_set):
            if instruction_set not in BFLOAT16_SETS:
                verdicts += _check(f"cpu {instruction_set}", runners, problems)
            elif "backward" in runners:
                only: Runners = {"backward": (runners["backward"][0], ("bfloat16",))}
                verdicts += _check(f"cpu {instruction_set}", only, problems[:1])
    for index in range(_count_gpus()):
        if obstacle := _core.gpu_obstacle(index):
            is_fault = bool(_core.cuda_architectures())  # A build for the CPU alone is no fault.
            print(f"cuda:{index} {'FAILED' if is_fault else 'was not checked'}: {obstacle}")
            verdicts += [False] * is_fault
        else:
            runner = partial(_run_torch, f"cuda:{index}")
            verdicts += _check("cuda", {"backward": (runner, tuple(TOLERANCES))}, problems)
    if "backward" not in runners:
        print("Backward and bfloat16 were not checked. For those: pip install 'maskwise[torch]'")
    if failures := verdicts.count(False):
        raise CommandError(f"{failures} of {len(verdicts)} checks failed.")
    print(f"All {len(verdicts)} checks passed.")


def _check(processor: str, runners: Runners, problems: list[Problem]) -> Iterator[bool]:
    for problem in problems:
        for name, (runner, dtypes) in runners.items():
            for dtype in dtypes:
                kernel, results = runner(problem, dtype)
                error, limit = _largest_error(results, problem.expected), TOLERANCES[dtype]
                verdict = "ok" if error <= limit else "FAILED"
                if not kernel.startswith(f"{processor} ") or kernel.split()[-1] != problem.path:
                    verdict = f"FAILED: expected the {processor} {problem.path} kernel"
                print(f"{kernel:<32}{name:<10}{dtype:<10}{error:8.0e}{limit:9.0e}  {verdict}")
                yield verdict == "ok"


def _count_gpus() -> int:
    return int(import_module("torch").cuda.device_count()) if is_installed("torch") else 0


def _problems() -> list[Problem]:
    generator = np.random.default_rng(0)
    length = SHAPE[2]
    # Every dtype holds these multiples of 1/64 exactly, so one answer serves them all.
    inputs = [generator.integers(-128, 129, SHAPE) / 64 for _ in range(4)]
    # Each mask lies far to one side of the choice between the kernels. The first has full tiles,
    # tiles with a few holes, and skipped ones. In the second, some queries see nothing.
    keys = np.arange(length)
    draws = generator.random((length, length))
    holed = (draws < 0.99) & (keys < 450)
    scattered = draws < 0.004

    def problem(path: str, mask: Mask, visible: NDArray[np.bool_]) -> Problem:
        q, k, v, upstream = inputs
        return Problem(path, mask, inputs, attention_with_gradients(q, k, v, upstream, visible))

    return [
        problem("tiled", prefix(160) | dense(holed), (keys < 160) | holed),
        problem("sparse", dense(scattered), scattered),
    ]


def _run_numpy(problem: Problem, dtype: str) -> tuple[str, list[Floats]]:
    q, k, v, _ = (array.astype(dtype) for array in problem.inputs)
    return explain(q, k, v, problem.mask).kernel, [attention(q, k, v, problem.mask)]


def _run_torch(device: str, problem: Problem, dtype: str) -> tuple[str, list[Floats]]:
    import torch

    q, k, v, upstream = (
        torch.tensor(array, dtype=getattr(torch, dtype), device=device, requires_grad=True)
        for array in problem.inputs
    )
    out = attention(q, k, v, problem.mask)
    results = (out, *torch.autograd.grad(out, (q, k, v), upstream))
    kernel = explain(q, k, v, problem.mask).kernel
    return kernel, [x.double().numpy(force=True) for x in results]


def _largest_error(results: list[Floats], expected: list[Floats]) -> float:
    """NaN if any result holds one."""
    pairs = zip(results, expected, strict=False)  # Forward alone has no gradients.
    return float(np.max([abs(got - wanted).max() / abs(wanted).max() for got, wanted in pairs]))


def _allowed_instruction_sets() -> list[str]:
    available = _core.instruction_sets()
    return available[: available.index(_core.instruction_set()) + 1]
