"""Reads the arguments of ``bench``, runs its cases, and prints their rows as they finish."""

import argparse
import math
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path

from ... import __version__, _core
from ..errors import CommandError, require
from ..info import cpu_model
from .cases import CASES, GROUPS, Case
from .table import HEADER, Row, Settings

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
    density = "plot time against a random mask's density; cases then run only if named"
    add("--density-plot", type=Path, metavar="FILE", help=density)


def run(arguments: argparse.Namespace) -> None:
    cases = _select(arguments.cases)
    if arguments.list:
        for group, members in GROUPS.items():
            for case in (case for case in members if case in cases or not arguments.cases):
                print(f"{case.name:<21}{group:<13}{case.size:<21}{case.summary}")
        return
    if arguments.threads is not None and arguments.threads < 1:
        raise CommandError(f"--threads is {arguments.threads}; expected 1 or more.")
    if not 0 <= arguments.seconds < math.inf:
        raise CommandError(
            f"--seconds is {arguments.seconds}; expected a finite number, 0 or more."
        )
    require("torch", "torch", "bench")
    for option, path in (("--chart", arguments.chart), ("--density-plot", arguments.density_plot)):
        if path:
            _check_plot(option, path)
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)

    import torch

    threads = arguments.threads or torch.get_num_threads()
    torch.set_num_threads(threads)
    settings = Settings(arguments.dtype, threads, arguments.seconds, arguments.flex, arguments.avx2)
    machine = (
        f"{cpu_model()}, {threads} thread{'s' * (threads > 1)}, {settings.dtype}; "
        f"maskwise {__version__} ({_core.instruction_set()}), "
        f"PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability().lower()})"
    )
    print(machine, flush=True)
    failed: list[str] = []
    if arguments.cases or arguments.chart or not arguments.density_plot:
        if arguments.flex:
            try:
                torch.compile(torch.neg)(torch.ones(1))
            except RuntimeError as error:
                reason = str(error).strip().splitlines()[0]
                raise CommandError(f"--flex needs torch.compile, which failed: {reason}") from error
        if any(case.device != "cpu" for case in cases):
            if not torch.cuda.is_available():
                raise CommandError("these cases need a GPU, and PyTorch finds none.")
            print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
        rows, failed = _run_cases(cases, settings)
        if arguments.chart:
            from .plots import plot_speedups

            plot_speedups(arguments.chart, rows, machine)
    if arguments.density_plot:
        from .plots import plot_density

        plot_density(arguments.density_plot, settings, machine)
    if failed:
        raise CommandError(f"these cases failed: {', '.join(failed)}.")


def _run_cases(cases: list[Case], settings: Settings) -> tuple[list[Row], list[str]]:
    """The rows, and the names of the cases that failed. One that does costs the others nothing."""
    print(HEADER, flush=True)
    rows, failed = [], []
    for case in cases:
        try:
            if "model" in case.options:
                require("transformers", "transformers", case.name)
            module = import_module(f".{case.kind}_rows", __package__)
            for row in module.rows(case.name, settings, **case.options):
                print(row, flush=True)
                rows.append(row)
        except Exception as error:
            is_ours = isinstance(error, CommandError)
            print(f"maskwise: {error}" if is_ours else traceback.format_exc(), file=sys.stderr)
            failed.append(case.name)
    verdicts = [x.figure.is_met for x in rows if x.figure and x.figure.is_met is not None]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met.")
    return rows, failed


def _select(names: list[str]) -> list[Case]:
    for name in names:
        if name not in CASES and name not in GROUPS:
            raise CommandError(
                f"there is no case {name!r}; expected one that --list shows, or one of the groups "
                f"{', '.join(GROUPS)}."
            )
    return [case for name in names or ["attention"] for case in GROUPS.get(name) or [CASES[name]]]


def _check_plot(option: str, path: Path) -> None:
    """Fails now, and not after minutes of timing."""
    require("matplotlib", "plot", option)
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"{option} is {path}; expected a name such as density.png or .svg.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CommandError(f"{option} is {path}; expected a file in a writable folder.")
