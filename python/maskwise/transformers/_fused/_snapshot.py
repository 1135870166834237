"""Tells quickly whether anything about some modules has changed but their weights' values."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ._stock import methods_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_settings = attrgetter("requires_grad", "nbytes", "dtype")


class Snapshot:
    """Every loop in it is one of Python's own. It keeps no reference to `owner`."""

    def __init__(
        self,
        owner: nn.Module,
        modules: list[nn.Module],
        configs: Iterable[Any],
        weights: list[Tensor],
    ) -> None:
        self._modules, self._weights = modules, weights
        self._children = owner._modules
        self._tables = [x._parameters for x in modules if x._parameters]
        inner = [vars(x)[name] for x in modules for name in ("_modules", "_parameters", *_HOOKS)]
        self._empty = [table for table in inner if not table]
        self._dicts: list[Any] = [vars(x) for x in (*modules, *configs) if x is not None]
        self._dicts += [self._children, *filter(None, inner)]
        self._copies = [dict(each) for each in self._dicts]
        methods = [(kind, name) for kind in set(map(type, modules)) for name in methods_of(kind)]
        self._kinds, self._names = zip(*methods, strict=True)
        self._held, self._state = self._hold(), self._read()

    def is_current(self, owner: nn.Module) -> bool:
        if owner._modules is not self._children or any(self._empty):
            return False
        try:
            return (
                all(map(is_, self._hold(), self._held))
                and self._dicts == self._copies
                and self._read() == self._state
            )
        except (RuntimeError, ValueError):  # An attribute has become an array, which has no `==`.
            return False

    def _hold(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _read(self) -> list[Any]:
        weights = self._weights
        return [
            *map(type, self._modules),
            *map(getattr, self._kinds, self._names),
            *map(type, weights),
            *map(Tensor.data_ptr, weights),
            *map(Tensor.stride, weights),
            *map(_settings, weights),
        ]
