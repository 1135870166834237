"""Chooses the threads that a call runs on."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import TypeAlias

from ._arrays import Array, is_tensor

Threads: TypeAlias = tuple[int, int]
"""A count, and the address of PyTorch's parallel-for function. 0 stands for maskwise's own."""

OWN_THREADS: Threads = (0, 0)

_TORCH_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_forked = False


def threads_for(array: Array) -> Threads:
    return torch_threads() if is_tensor(array) else OWN_THREADS


def torch_threads() -> Threads:
    """PyTorch's pool, because two pools that spin while they wait slow each other down.

    In the child of a fork that pool may hang, so ours runs there, at PyTorch's thread count.
    """
    return sys.modules["torch"].get_num_threads(), 0 if _forked else _torch_parallel_for()


@functools.cache
def _torch_parallel_for() -> int:
    torch = sys.modules["torch"]
    if torch.__version__ < "2.10":
        raise ImportError(
            f"maskwise needs PyTorch 2.10 or later, and found {torch.__version__}. "
            "Run: pip install 'maskwise[torch]'"
        )
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    library = ctypes.CDLL(str(Path(torch._C.__file__).parent / "lib" / name))
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


def _note_fork() -> None:
    global _forked
    _forked = True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
