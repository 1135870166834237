"""Replaces a method on one module, which keeps its class, its children and its state dict."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


class Replacement:
    """Stands among a module's attributes, and so hides its class's method.

    Unlike a closure or a bound method, it follows the module through `deepcopy` and `pickle`.
    """

    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = vars(module).get(self.method)

    @classmethod
    def install(cls, module: nn.Module) -> None:
        for kind in (cls, _Replicate):
            if not isinstance(vars(module).get(kind.method), kind):
                vars(module)[kind.method] = kind(module)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def __name__(self) -> str:
        return self.method

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.module), self.method).__get__(self.module))


def replacements_in(module: nn.Module) -> list[Replacement]:
    return [value for value in vars(module).values() if isinstance(value, Replacement)]


def restore(module: nn.Module) -> None:
    """Also finds a replacement that has been wrapped since, as Accelerate does, and disarms it."""
    for name, value in list(vars(module).items()):
        if not isinstance(value, Replacement):
            continue
        if name != value.method:
            value.__class__ = _Disarmed
        elif value.previous is None:
            del vars(module)[name]
        else:
            vars(module)[name] = value.previous


class _Disarmed(Replacement):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)


class _Replicate(Replacement):
    """`DataParallel` copies a module's attributes as they are, still bound to the first device."""

    method = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        replica: nn.Module = self.original()
        for replacement in map(copy.copy, replacements_in(replica)):
            replacement.module = replica
            vars(replica)[replacement.method] = replacement
        return replica
