"""Runs the chosen cases, and prints their rows as they finish."""

from collections.abc import Sequence

import torch

from ... import __version__, _core
from ..errors import CommandError, require
from ..info import cpu_model
from .attention_rows import attention_rows
from .goals import Case, JaxCase, PlanCase
from .jax_rows import jax_rows
from .plan_rows import plan_rows
from .settings import Settings
from .table import HEADER, LEGEND
from .training_cases import TrainingCase


def describe_machine(settings: Settings) -> str:
    return (
        f"{cpu_model()}, {settings.threads} thread{'s' * (settings.threads > 1)}, "
        f"{settings.dtype}; maskwise {__version__} ({_core.instruction_set()}), "
        f"PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability().lower()})"
    )


def run_cases(cases: Sequence[Case], settings: Settings) -> None:
    if settings.flex:
        _require_compiler()
    print(f"{LEGEND}\n\n{HEADER}", flush=True)
    verdicts = []
    for case in cases:
        if isinstance(case, PlanCase):
            rows = plan_rows(case, settings)
        elif isinstance(case, JaxCase):
            rows = jax_rows(case, settings)
        elif isinstance(case, TrainingCase):
            require("transformers", "transformers", case.name)
            from .training_rows import training_rows

            rows = training_rows(case, settings)
        else:
            rows = attention_rows(case, settings)
        for row in rows:
            print(row, flush=True)
            if row.figure is not None and row.figure.is_met is not None:
                verdicts.append(row.figure.is_met)
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met.")


def _require_compiler() -> None:
    try:
        torch.compile(torch.neg)(torch.ones(1))
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        raise CommandError(f"--flex needs torch.compile, which failed: {reason}") from error
