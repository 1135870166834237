"""Replaces a method on one module, which keeps its class, its children and its state dict."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _pickles


class Replacement:
    """Stands among a module's attributes, and so hides its class's method.

    Unlike a closure or a bound method, it follows the module through `deepcopy` and `pickle`, and
    doesn't keep it alive. Its class needs a row in `_pickles`.
    """

    method = "forward"

    def __init__(self, module: nn.Module, previous: Callable[..., Any] | None, *options: Any):
        self.previous, self.options = previous, options
        # Whoever keeps only `model.forward` needs the module's attributes still. We are one of
        # them, so that circle is cut when the module goes.
        fields, method = vars(module), self.method
        self._remains = type(module), fields
        self._module = weakref.ref(module, lambda _: fields.pop(method, None))

    @classmethod
    def install(cls, module: nn.Module, *options: Any) -> None:
        """It takes the place of another of ours, and goes around anyone else's."""
        for kind, given in ((cls, options), (Replicate, ())):
            found = vars(module).get(kind.method)
            previous = found.previous if isinstance(found, Replacement) else found
            vars(module)[kind.method] = kind(module, previous, *given)

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:
            module = object.__new__(self._remains[0])
            module.__dict__ = self._remains[1]
        return module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        module = self.module
        return getattr(type(module), self.method)(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.reduce(type(self).__qualname__, self.module, self.previous, *self.options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Reads the pickles of release 0.1.0."""
        type(self).__init__(self, state["module"], state["previous"])

    def __getattr__(self, name: str) -> Any:
        """What Transformers, Accelerate and `torch.export` ask of a bound method."""
        if name == "__wrapped__" and self.previous is not None:
            return self.previous
        if name not in ("__code__", "__func__", "__name__", "__self__", "__signature__"):
            raise AttributeError(name)
        method = getattr(type(self.module), self.method).__get__(self.module)
        if name != "__func__":
            return inspect.signature(method) if name == "__signature__" else getattr(method, name)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            bound = self if module is self.module else self.moved_to(module)
            return bound(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(method.__func__)
        return forward

    def moved_to(self, module: nn.Module) -> "Replacement":
        return type(self)(module, self.previous, *self.options)


def replacements_in(module: nn.Module) -> list[Replacement]:
    return [value for value in vars(module).values() if isinstance(value, Replacement)]


def restore(module: nn.Module) -> None:
    """Also finds a replacement that has been wrapped since, as Accelerate does, and disarms it."""
    for name, value in list(vars(module).items()):
        if not isinstance(value, Replacement):
            continue
        if name != value.method:
            value.__class__ = Replacement
        elif value.previous is None:
            del vars(module)[name]
        else:
            vars(module)[name] = value.previous


class Replicate(Replacement):
    """`DataParallel` copies a module's attributes as they are, still bound to the first device."""

    method = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        replica: nn.Module = self.original()
        for each in replacements_in(replica):
            vars(replica)[each.method] = each.moved_to(replica)
        return replica
