"""Starts gloo ranks on this machine. They meet through a file, and talk over loopback."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")

_LOOPBACK = {"linux": "lo", "darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}


class Ranks:
    def __init__(self, processes: list[ProcessPoolExecutor]) -> None:
        self.processes = processes

    def run(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Calls the function on all ranks at once, and returns what each returned."""
        futures = [process.submit(function, *arguments) for process in self.processes]
        return [future.result() for future in futures]


@contextmanager
def start_ranks(count: int, timeout: timedelta) -> Iterator[Ranks]:
    """Each rank is a process with one thread, in the default process group."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        store = str(Path(folder, "store"))
        processes = [
            stack.enter_context(
                ProcessPoolExecutor(1, context, _join, (store, rank, count, timeout))
            )
            for rank in range(count)
        ]
        ranks = Ranks(processes)
        ranks.run(os.getpid)  # An executor starts its process for its first task.
        yield ranks


def _join(store: str, rank: int, count: int, timeout: timedelta) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK[sys.platform])
    torch.set_num_threads(1)
    meeting = dist.FileStore(store, count)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", timeout=timeout, world_size=count, rank=rank, store=meeting)
