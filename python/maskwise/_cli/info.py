"""Describes this installation and its machine."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

from .. import __version__, _core

FRAMEWORKS = ("numpy", "torch", "transformers", "jax")


def run() -> None:
    cap = os.environ.get("MASKWISE_ISA")
    facts = {
        "maskwise": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu": cpu_model(),
        "instruction sets": ", ".join(_core.instruction_sets()),
        "chosen": _core.instruction_set() + (f" (MASKWISE_ISA={cap})" if cap else ""),
        "threads": f"{_core.default_threads()} for NumPy arrays; tensors use PyTorch's count",
        **_cuda_facts(),
        **{name: _installed_version(name) for name in FRAMEWORKS},
    }
    for name, value in facts.items():
        print(f"{name:<18}{value}")


def cpu_model() -> str:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    description = Path("/proc/cpuinfo")
    if description.exists():
        for line in description.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cuda_facts() -> dict[str, str]:
    if not _core.cuda_architectures():
        return {"cuda kernels": "not in this build", "gpus": _core.gpu_obstacle(0)}
    toolkit, driver, count = _core.cuda_versions()
    facts = {
        "cuda kernels": _core.cuda_architectures(),
        "cuda toolkit": f"{toolkit // 1000}.{toolkit % 1000 // 10}",
        "cuda driver": f"for CUDA {driver // 1000}.{driver % 1000 // 10}" if driver else "none",
    }
    for index in range(max(count, 1)):  # A driver that is missing or too old shows no GPU.
        name = f"gpu {index}" if count else "gpus"
        facts[name] = _core.gpu_obstacle(index) or "passes its self-check"
    return facts


def _installed_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
