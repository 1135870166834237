"""Decides which calls on a GPU the drop-ins leave to PyTorch, and says so."""

import os
import sys
import warnings

import torch
from torch import Tensor
from torch.backends import cuda

from .. import _core
from .._base.threads import torch_gpu
from ._mode import in_forward_mode, is_eager

GPU = "cuda"
_LARGEST_GRID = 65535  # PyTorch's kernels launch a grid axis for the batch and one for the heads.

_said: set[str] = set()


def reason_to_leave(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_plain: bool,
    is_causal: bool = False,
    dropout: float = 0.0,
) -> str | None:
    """Ends the sentence "PyTorch runs the calls ...", or is None if the call is ours.

    A plain call has no bias or other option, and hides nothing but by `is_causal`, so it has no
    work for us to skip. Where a measurement shows that we win one anyway, except it here.
    """
    if not is_on_gpu(q):
        return None
    # PyTorch's fused kernels have no forward mode.
    is_plain = is_plain and (torch.compiler.is_dynamo_compiling() or not in_forward_mode())
    if is_plain and _has_fused_kernel(q, k, v, is_causal, dropout):
        return log("on a GPU that have no work to skip")
    return None if is_usable(q.device) else log("on a GPU that maskwise can't use")


def is_on_gpu(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "is_" + GPU))  # Asking for its device takes a microsecond.


def is_usable(device: torch.device, original: str = "PyTorch") -> bool:
    """False for a GPU that our kernels can't run on, with one warning in a process."""
    obstacle = _obstacle(device) if device.type == GPU else ""
    if obstacle and _is_new(notice := f"maskwise: {original} runs calls on {device}: {obstacle}"):
        warnings.warn(notice, stacklevel=2)
    return not obstacle


def log(reason: str) -> str:
    """The kernels log the calls that they get, and this the others."""
    if os.environ.get("MASKWISE_LOG", "") not in ("", "0") and _is_new(reason):
        print(f"maskwise: PyTorch runs the calls {reason}", file=sys.stderr)
    return reason


# As torch.compiler.assume_constant_result, which takes seconds to import the compiler.
is_usable._dynamo_marked_constant = log._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _obstacle(gpu: torch.device) -> str:
    if torch.version.hip is not None:
        return "it is not an NVIDIA GPU."
    index = torch.cuda.current_device() if gpu.index is None else gpu.index
    # A first use runs kernels, which need real memory: under a tracer, PyTorch's is not.
    return _core.gpu_obstacle(torch_gpu(index, gpu) if is_eager() else index)


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, dropout: float) -> bool:
    if not q.dim() == k.dim() == v.dim() == 4 or dropout == 1:
        return False
    if q.shape[0] > _LARGEST_GRID or q.shape[1] > _LARGEST_GRID:
        return False
    if torch.is_autocast_enabled(GPU):  # Only dtypes and layouts are looked at.
        dtype = torch.get_autocast_dtype(GPU)
        q, k, v = (
            x if x.dtype in (dtype, torch.float64) else torch.empty_like(x, dtype=dtype)
            for x in (q, k, v)
        )
    call = cuda.SDPAParams(q, k, v, None, dropout, is_causal, q.shape[1] != k.shape[1])
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def _is_new(text: str) -> bool:
    is_new = text not in _said
    _said.add(text)
    return is_new
