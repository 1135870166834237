"""Chooses the threads, or the GPU, that a call runs on."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from . import torch_private
from .arrays import Array, is_tensor

Threads: TypeAlias = tuple[int, int]
"""A count, and the address of PyTorch's parallel-for function. 0 stands for maskwise's own."""

Gpu: TypeAlias = tuple[int, int, bool, Callable[[int], tuple[int, object]], bool]
"""An index, a stream, whether to be deterministic, a function from bytes to memory, and TF32."""

OWN_THREADS: Threads = (0, 0)

_TORCH_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}


def processor_for(array: Array) -> Threads | Gpu:
    return torch_processor(array) if is_tensor(array) else OWN_THREADS


def torch_processor(tensor: Array) -> Threads | Gpu:
    return torch_gpu(tensor.get_device(), tensor.device) if tensor.is_cuda else torch_threads()


def torch_gpu(index: int, device: Any) -> Gpu:
    """PyTorch's current stream on that device, and its allocator."""
    torch = sys.modules["torch"]

    def allocate(size: int) -> tuple[int, object]:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        return memory.data_ptr(), memory

    stream = torch_private.current_raw_stream(index)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return index, stream, torch.are_deterministic_algorithms_enabled(), allocate, tf32


def torch_threads() -> Threads:
    """PyTorch's pool, because two pools that spin while they wait slow each other down.

    In the child of a fork that pool may hang, so ours runs there, at PyTorch's thread count.
    """
    return sys.modules["torch"].get_num_threads(), 0 if _forked else _torch_parallel_for()


@functools.cache
def _torch_parallel_for() -> int:
    torch: Any = sys.modules["torch"]
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


def _began_as_fork() -> bool:
    """For a child that imports us after its fork. Only Linux's OpenMP pool can't survive one."""
    status = Path("/proc/self/stat")
    if "torch" not in sys.modules or not status.exists():
        return False
    flags = int(status.read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & 0x40)  # PF_FORKNOEXEC


def _note_fork() -> None:
    global _forked
    _forked = True


_forked = _began_as_fork()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
