"""Says whether PyTorch is simply running operations, or has to see each one."""

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


def is_eager() -> bool:
    """Whether tensors of PLAIN_TYPES may be read behind the dispatcher's back."""
    return not (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _python_dispatch._is_in_torch_dispatch_mode  # Pre-dispatch modes are not on that stack.
        or _is_tracing()
        or in_forward_mode()
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0
