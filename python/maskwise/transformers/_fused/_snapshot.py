"""Tells quickly whether anything about some modules has changed but their weights' values."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ... import _core
from ._stock import methods_of

_TABLES = (
    "_modules",
    "_parameters",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
_size_and_type = attrgetter("nbytes", "dtype")


class Snapshot:
    """It keeps no reference to `owner`."""

    def __init__(
        self,
        owner: nn.Module,
        modules: list[nn.Module],
        configs: Iterable[Any],
        weights: list[Tensor],
    ) -> None:
        self._modules, self._weights = modules, weights
        self._matrices = [weight for weight in weights if weight.ndim > 1]
        self._children = owner._modules
        dicts = [vars(x) for x in (*modules, *configs) if x is not None]
        dicts += [self._children, *(vars(x)[name] for x in modules for name in _TABLES)]
        self._held = dicts, [list(each.values()) for each in dicts]
        self._dicts = _core.DictSnapshot(dicts)
        methods = [(kind, name) for kind in set(map(type, modules)) for name in methods_of(kind)]
        self._kinds, self._names = zip(*methods, strict=True)
        self._state = self._read()

    def is_current(self, owner: nn.Module) -> bool:
        is_same = owner._modules is self._children and self._dicts.is_current()
        return is_same and self._read() == self._state

    def _read(self) -> list[Any]:
        return [
            *map(type, self._modules),
            *map(getattr, self._kinds, self._names),
            *map(Tensor.data_ptr, self._weights),
            *map(_size_and_type, self._weights),
            *map(Tensor.stride, self._matrices),
        ]
