"""Runs the chosen cases, and prints their rows as they finish."""

from collections.abc import Iterator, Sequence

import torch

from ... import __version__, _core
from ..errors import CommandError, require
from ..info import cpu_model
from .attention_rows import attention_rows
from .distributed_cases import PlacementCase, RanksCase
from .encoder_cases import EncoderCase
from .goals import AttentionCase, Case, JaxCase, PlanCase, SweepCase
from .jax_rows import jax_rows
from .plan_rows import plan_rows
from .settings import Settings
from .sweep_rows import sweep_rows
from .table import HEADER, LEGEND, Row
from .training_cases import TrainingCase


def describe_machine(settings: Settings) -> str:
    return (
        f"{cpu_model()}, {settings.threads} thread{'s' * (settings.threads > 1)}, "
        f"{settings.dtype}; maskwise {__version__} ({_core.instruction_set()}), "
        f"PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability().lower()})"
    )


def run_cases(cases: Sequence[Case], settings: Settings) -> list[Row]:
    if settings.flex:
        _require_compiler()
    if any(getattr(case, "device", "cpu") != "cpu" for case in cases):
        if not torch.cuda.is_available():
            raise CommandError("these cases need a GPU, and PyTorch finds none.")
        print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
    print(f"{LEGEND}\n\n{HEADER}", flush=True)
    rows = []
    for case in cases:
        for row in _rows(case, settings):
            print(row, flush=True)
            rows.append(row)
    verdicts = [x.figure.is_met for x in rows if x.figure and x.figure.is_met is not None]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met.")
    return rows


def _rows(case: Case, settings: Settings) -> Iterator[Row]:
    """Imports only what the case needs."""
    if isinstance(case, TrainingCase | EncoderCase):
        require("transformers", "transformers", case.name)
    match case:
        case AttentionCase():
            return attention_rows(case, settings)
        case SweepCase():
            return sweep_rows(case, settings)
        case PlanCase():
            return plan_rows(case, settings)
        case JaxCase():
            return jax_rows(case, settings)
        case TrainingCase():
            from .training_rows import training_rows

            return training_rows(case, settings)
        case EncoderCase():
            from .encoder_rows import encoder_rows

            return encoder_rows(case, settings)
        case RanksCase():
            from .distributed_rows import ranks_rows

            return ranks_rows(case, settings)
        case PlacementCase():
            from .distributed_rows import placement_rows

            return placement_rows(case)


def _require_compiler() -> None:
    try:
        torch.compile(torch.neg)(torch.ones(1))
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        raise CommandError(f"--flex needs torch.compile, which failed: {reason}") from error
