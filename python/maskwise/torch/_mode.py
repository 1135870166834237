"""Says whether PyTorch is simply running operations, or has to see each one."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .._base import torch_private

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))


def is_eager() -> bool:
    """Whether tensors of PLAIN_TYPES may be read behind the dispatcher's back."""
    return not (
        is_dynamo_compiling()
        or torch_private.are_transforms_active()
        or torch_private.count_dispatch_modes()
        or torch_private.is_in_dispatch_mode()  # Pre-dispatch modes are not counted.
        or torch_private.is_tracing()
        or torch_private.forward_level() >= 0
    )


def in_forward_mode() -> bool:
    return bool(torch_private.forward_level() >= 0)


def outside_graphs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As torch.compiler.disable, without its import of the compiler, which takes seconds."""
    disabled: list[Callable[Arguments, Result]] = []

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return call
