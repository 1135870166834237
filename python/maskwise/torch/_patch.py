"""Routes PyTorch's own SDPA operator to maskwise, and back."""

from __future__ import annotations

import threading
import warnings
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .. import _core
from ._mode import PLAIN_TYPES, in_forward_mode
from ._sdpa import scaled_dot_product_attention

_OPERATOR = "scaled_dot_product_attention"
# The last two devices are here only to give notice. Inference mode skips the Autograd keys, and
# vmap has kernels of its own that never reach a device's.
_BACK_ENDS = ("CPU", "CUDA", "MPS", "XPU")
_KEYS = (
    *_BACK_ENDS,
    *(f"Autograd{name}" for name in _BACK_ENDS),
    *("AutogradMeta", "NestedTensorCPU", "AutogradNestedTensor"),
    *("FuncTorchVmapMode", "FuncTorchBatched"),
)
_MAX_HEAD_SIZE = 4096

_lock = threading.RLock()
_active: list[Patch] = []
_installed = ExitStack()


class Patch:
    """In force from `patch_sdpa` until `undo`, or the end of its ``with`` block."""

    def __init__(self) -> None:
        self.calls = 0
        """How many calls maskwise has served while this patch was in force."""
        self._noticed: set[str] = set()

    def undo(self) -> None:
        """PyTorch's attention is back once every patch is undone, in any order."""
        with _lock:
            if self in _active:
                _active.remove(self)
                if not _active:
                    _installed.close()

    def __enter__(self) -> Patch:
        with _lock:
            if not _active:
                _install()
            if self not in _active:
                _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_sdpa() -> Patch:
    """Sends every SDPA call of this process to maskwise, however its name was imported.

    Use the result as a context manager, or call its ``undo()``. Its ``calls`` counts the calls
    served. Any that maskwise can't serve stay with PyTorch, with one warning for each cause.
    """
    return Patch().__enter__()


def _install() -> None:
    # The fast path of MultiheadAttention and TransformerEncoder never calls the operator.
    _installed.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    originals = {key: torch.library.get_kernel(f"aten::{_OPERATOR}", key) for key in _KEYS}
    library = _installed.enter_context(torch.library._scoped_library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key, original in originals.items():
            library.impl(_OPERATOR, partial(_route, original), key, with_keyset=True)


@_disable_dynamo
def _route(original: Any, keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
    obstacle = _obstacle([x for x in arguments if isinstance(x, Tensor)])
    if obstacle is not None:
        _give_notice(obstacle)
        return original.call_boxed(keys, *arguments, **options)
    out = scaled_dot_product_attention(*arguments, **options)
    with _lock:
        for patch in _active:
            patch.calls += 1
    return out


def _obstacle(tensors: list[Tensor]) -> str | None:
    # Compilers cache graphs on disk and know nothing of a patch, which would so outlive its undo.
    if torch.compiler.is_compiling():
        return (
            "that are being compiled. Call maskwise.torch.scaled_dot_product_attention in "
            "compiled code"
        )
    if in_forward_mode():
        return "under forward-mode differentiation"
    for tensor in tensors:
        if not (tensor.is_cpu or (tensor.is_cuda and _has_kernels_for(tensor.device))):
            return f"on device '{tensor.device}', which this build has no kernels for"
        if tensor.is_nested:
            return "on nested tensors"
        if type(tensor) not in PLAIN_TYPES:
            return f"on tensors of type {type(tensor).__name__}"
    if any(x.dim() > 0 and x.shape[-1] > _MAX_HEAD_SIZE for x in tensors[:3]):
        return f"with a head size above {_MAX_HEAD_SIZE}"
    return None


@cache
def _has_kernels_for(gpu: torch.device) -> bool:
    is_nvidia = torch.version.hip is None
    return (
        is_nvidia
        and bool(_core.cuda_architectures())
        and torch.cuda.get_device_capability(gpu) >= (8, 0)
    )


def _give_notice(obstacle: str) -> None:
    with _lock:
        is_new = any(obstacle not in patch._noticed for patch in _active)
        for patch in _active:
            patch._noticed.add(obstacle)
    if is_new:
        warnings.warn(f"maskwise: patch_sdpa leaves to PyTorch the calls {obstacle}.", stacklevel=5)
