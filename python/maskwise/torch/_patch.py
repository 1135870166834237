"""Routes PyTorch's own SDPA operator to maskwise, and back."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from .._base import torch_private
from . import _replay, _routing, _sdpa
from ._mode import PLAIN_TYPES, outside_graphs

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
_TRACED_TYPES = ("FakeTensor", "FunctionalTensor")

_lock = threading.RLock()
_active: list[Patch] = []
_installed = ExitStack()
_history: _replay.History | None = None  # There is one while our kernels are registered.


class Patch:
    """In force from `patch_sdpa` until `undo`, or the end of its ``with`` block."""

    def __init__(self) -> None:
        self.calls = 0
        """How many calls maskwise has served while this patch was in force."""
        self.left: Counter[str] = Counter()
        """How many it has left to PyTorch, for each reason."""
        self._backward_pass: int | None = None

    def undo(self) -> None:
        """PyTorch's attention is back once every patch is undone, in any order."""
        global _history
        with _lock:
            if self in _active:
                _active.remove(self)
                # While a call of ours may yet be recomputed, the kernels stay, and pass others on.
                if not _active and not (_history and _history.has_ours):
                    _installed.close()
                    _history = None

    def __enter__(self) -> Patch:
        global _history
        with _lock:
            if _history is None:
                _install()
                _history = _replay.History()
            if self not in _active:
                self._backward_pass = _replay.backward_pass()
                _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_sdpa() -> Patch:
    """Sends the SDPA calls of this process to maskwise, however their name was imported.

    Use the result as a context manager, or call its ``undo()``. Its ``calls`` counts the calls
    served, and its ``left`` those that stayed with PyTorch: because it is as fast, because a back
    end was chosen, or, with one warning for each cause, because maskwise can't serve them.
    """
    return Patch().__enter__()


def _install() -> None:
    library = _installed.enter_context(torch_private.scoped_library("aten", "IMPL"))
    devices = ("CPU", "CUDA") if cuda.is_built() else ("CPU",)
    for name, keys, kernel in (
        ("scaled_dot_product_attention", _KEYS, _route),
        ("_native_multi_head_attention", devices, _fast_path),
        ("_native_multi_head_attention", [f"NestedTensor{x}" for x in devices], _packed_path),
    ):
        originals = {key: torch.library.get_kernel(f"aten::{name}", key) for key in keys}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key, original in originals.items():
                library.impl(name, partial(kernel, original), key, with_keyset=True)
    # Where a compiler has seen the operator before, it would pass over our kernel, and its notice.
    torch_private.clear_dispatch_cache(torch.ops.aten.scaled_dot_product_attention.default)


@outside_graphs
def _route(original: Any, keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
    if reason := _obstacle([x for x in arguments if isinstance(x, Tensor)]):
        if any(reason not in patch.left for patch in list(_active)):
            notice = f"maskwise: patch_sdpa leaves to PyTorch the calls {reason}."
            warnings.warn(notice, stacklevel=4)
    else:
        reason = _reason_to_leave(arguments, options.get("scale"))
    if reason:
        out = original.call_boxed(keys, *arguments, **options)
    else:
        out = _sdpa.serve(*arguments, **options)
    _count(reason)
    return out


def _reason_to_leave(arguments: tuple[Any, ...], scale: float | None) -> str | None:
    # sdpa_kernel turns off all that it isn't given, and nobody gives it the last of these.
    is_chosen = not (
        cuda.flash_sdp_enabled()
        and cuda.mem_efficient_sdp_enabled()
        and cuda.math_sdp_enabled()
        and torch_private.is_overrideable_sdp_enabled()
    )
    backward_pass = _replay.backward_pass()
    with _lock:
        history, patches = _history, list(_active)
        # A patch that the recomputed function itself has made is as it was the first time.
        if history and backward_pass not in (None, *(x._backward_pass for x in patches)):
            was_ours = history.was_ours(_replay.kinds_of(arguments, is_chosen))
            return None if was_ours else "that recompute one of its own"
    reason: str | None
    if not patches:
        reason = "made outside any patch"
    elif is_chosen:
        reason = "for which a back end was chosen"
    else:
        reason = _sdpa.reason_to_leave(*arguments, scale=scale)
    if history and _replay.may_be_recomputed():
        with _lock:
            history.note(_replay.kinds_of(arguments, is_chosen), reason is None)
    return reason


def _fast_path(original: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """MultiheadAttention and TransformerEncoderLayer in inference, which would bypass SDPA.

    To turn their fast path off would also keep TransformerEncoder from dropping its padding.
    """
    x, key, value, _, heads, in_weight, in_bias, out_weight, out_bias, *rest = arguments
    mask, need_weights, _, mask_type = rest + [None, True, True, None][len(rest) :]
    if not _active or need_weights or not x is key is value or x.dim() != 3 or x.numel() == 0:
        _count("that ask MultiheadAttention for its weights" if need_weights else "of other forms")
        return original.call_boxed(keys, *arguments)
    if mask is not None:  # Floats are added, as in training; the original would hide any but 0.
        mask = mask if mask.is_floating_point() else mask == 0
        mask = mask[:, None, None] if mask_type == 1 else mask
    projected = functional.linear(x, in_weight, in_bias).unflatten(-1, (3, heads, -1))
    q, k, v = projected.permute(2, 0, 3, 1, 4)
    out = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _packed_path(original: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    _count("from which it has already dropped the padding")
    return original.call_boxed(keys, *arguments)


def _obstacle(tensors: list[Tensor]) -> str | None:
    # Compilers cache graphs on disk and know nothing of a patch, which would so outlive its undo.
    # In PyTorch 2.11, only a compiler's tensors show that it is at work.
    if torch.compiler.is_compiling() or type(tensors[0]).__name__ in _TRACED_TYPES:
        return (
            "that are being compiled. Call maskwise.torch.scaled_dot_product_attention in "
            "compiled code"
        )
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_cuda):
            return f"on device '{tensor.device}', which this build has no kernels for"
        if tensor.is_nested:
            return "on nested tensors"
        if type(tensor) not in PLAIN_TYPES:
            return f"on tensors of type {type(tensor).__name__}"
    if any(x.dim() > 0 and x.shape[-1] > _MAX_HEAD_SIZE for x in tensors[:3]):
        return f"with a head size above {_MAX_HEAD_SIZE}"
    return None


def _count(reason: str | None) -> None:
    with _lock:
        for patch in _active:
            if reason is None:
                patch.calls += 1
            else:
                patch.left[_routing.log(reason)] += 1
