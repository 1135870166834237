"""Says whether PyTorch is simply running operations, or has to see each one."""

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))

_included_keys = torch._C._dispatch_tls_local_include_set
# Every tracer, dispatch mode and function transform adds a key of its own to these two.
_OTHER_KEYS = ~(
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def is_eager() -> bool:
    """Whether tensors of PLAIN_TYPES may be read behind the dispatcher's back."""
    return not (
        is_dynamo_compiling() or _included_keys().raw_repr() & _OTHER_KEYS or in_forward_mode()
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0
