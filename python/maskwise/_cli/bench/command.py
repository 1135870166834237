"""The arguments of ``bench``."""

import argparse
import math
import os
from pathlib import Path

from ..errors import CommandError, require
from .cases import CASES, GROUPS
from .goals import Case
from .settings import Settings

# PyTorch and the libraries under it read these once, as they load.
AVX2_ENVIRONMENT = {
    "MASKWISE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="case", help="cases, or groups of them (default: attention)")
    add("--list", action="store_true", help="show the cases, and run none")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--threads", type=int, help="for both libraries (default: PyTorch's count)")
    add("--seconds", type=float, default=2.0, help="for each pass of a case (default: 2)")
    add("--flex", action="store_true", help="add FlexAttention, which needs a C++ compiler")
    add("--avx2", action="store_true", help="hold both libraries to AVX2")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups over SDPA")
    add(
        "--density-plot",
        type=Path,
        metavar="FILE",
        help="plot time against a random mask's density; cases then run only if named",
    )


def run(arguments: argparse.Namespace) -> None:
    cases = _select(arguments.cases)
    if arguments.list:
        _list(cases if arguments.cases else list(CASES.values()))
        return
    _check_numbers(arguments.threads, arguments.seconds)
    require("torch", "torch", "bench")
    for option, path in (("--chart", arguments.chart), ("--density-plot", arguments.density_plot)):
        if path:
            _check_plot(option, path)
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)

    import torch

    from .session import describe_machine, run_cases

    threads = arguments.threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    settings = Settings(arguments.dtype, threads, arguments.seconds, arguments.flex, arguments.avx2)
    machine = describe_machine(settings)
    print(machine, flush=True)
    if arguments.cases or arguments.chart or not arguments.density_plot:
        rows = run_cases(cases, settings)
        if arguments.chart:
            from .chart import plot_speedups

            plot_speedups(arguments.chart, rows, machine)
    if arguments.density_plot:
        from .density import plot_density

        plot_density(arguments.density_plot, settings, machine)


def _select(names: list[str]) -> list[Case]:
    for name in names:
        if name not in CASES and name not in GROUPS:
            raise CommandError(
                f"there is no case {name!r}; expected one that --list shows, or one of the groups "
                f"{', '.join(GROUPS)}."
            )
    return [case for name in names or ["attention"] for case in GROUPS.get(name) or [CASES[name]]]


def _list(cases: list[Case]) -> None:
    for group, members in GROUPS.items():
        for case in (case for case in members if case in cases):
            size = str(case.shape) if hasattr(case, "shape") else f"{case.tokens:,} tokens"
            print(f"{case.name:<21}{group:<13}{size:<21}{case.summary}")


def _check_numbers(threads: int | None, seconds: float) -> None:
    if threads is not None and threads < 1:
        raise CommandError(f"--threads is {threads}; expected 1 or more.")
    if not 0 <= seconds < math.inf:
        raise CommandError(f"--seconds is {seconds}; expected a finite number, 0 or more.")


def _check_plot(option: str, path: Path) -> None:
    """Fails now, and not after minutes of timing."""
    require("matplotlib", "plot", option)
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"{option} is {path}; expected a name such as density.png or .svg.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"{option} is {path}; expected a file in a writable folder.")
