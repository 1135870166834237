"""Measures peak memory in a fresh process, where no earlier case has left pages to reuse."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from ..errors import CommandError

_STATUS = Path("/proc/self/status")
_RESET = Path("/proc/self/clear_refs")


def can_measure_memory() -> bool:
    return sys.platform == "linux" and os.access(_RESET, os.W_OK)


def in_fresh_process(measurement: Callable[[], int]) -> int:
    # A fixed threshold makes glibc return large blocks as they are freed. Otherwise the measured
    # call could live in the set-up's leavings, unseen.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "16384"}
    child = subprocess.run(
        [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"],
        input=pickle.dumps(measurement),
        stdout=subprocess.PIPE,
        env=environment,
    )
    if child.returncode != 0:
        raise CommandError(f"the process that measures memory ended with {child.returncode}.")
    return int(child.stdout)


def peak_growth(call: Callable[[], object]) -> int:
    """How many bytes the resident set rises by during the call, its result included."""
    _RESET.write_text("5")  # Lowers the high-water mark to the present size.
    before = _high_water_mark()
    _result = call()
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return int(_STATUS.read_text().partition("VmHWM:")[2].split()[0]) * 1024
