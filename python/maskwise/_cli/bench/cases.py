"""The case list, in groups that the command line can name."""

from collections.abc import Sequence

from .attention_cases import ATTENTION_CASES, JAX_CASES
from .distributed_cases import DISTRIBUTED_CASES
from .encoder_cases import ENCODER_CASES
from .goals import Case, SweepCase
from .gpu_cases import GPU_CASES
from .training_cases import TRAINING_CASES

GROUPS: dict[str, Sequence[Case]] = {
    "attention": ATTENTION_CASES,
    "sweeps": [
        SweepCase(f"sweep-{seed}", seed, 200, 16_384, "200 drawn shapes and masks")
        for seed in (1, 2)
    ],
    "jax": JAX_CASES,
    "training": TRAINING_CASES,
    "encoder": [case for case in ENCODER_CASES if case.device == "cpu"],
    "distributed": DISTRIBUTED_CASES,
    "gpu": [*(case for case in ENCODER_CASES if case.device != "cpu"), *GPU_CASES],
}
CASES = {case.name: case for group in GROUPS.values() for case in group}
