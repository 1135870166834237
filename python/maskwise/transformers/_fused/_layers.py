"""Reads a model's layers as they are now, and finds what would make fusing them wrong.

Nothing is kept between calls, so no change to a module or a weight can go unseen.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from enum import Enum, auto
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._base import torch_private
from ...torch._mode import PLAIN_TYPES
from .._internals import attention_functions, collects_outputs, implementation, is_stock
from .._replacement import Replacement
from ._families import Family, Parts, source_of


class UnservedError(Exception):
    """The call has to go through the model's own layers. The message completes "because ..."."""


class Layer(NamedTuple):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    feed_forward_norm: nn.LayerNorm
    activation: Callable[[Tensor], Tensor]
    module: nn.Module


class Stack:
    """The layers in the order in which they run. Raises `UnservedError` unless all is stock.

    A layer's result depends on its weights, which are read anew, and on what is checked here: the
    classes of its modules, their methods, hooks and settings, the loop that calls it, and the
    functions that Transformers and PyTorch look up by name.
    """

    def __init__(self, owner: nn.Module, family: Family, previous: Any) -> None:
        self.family = family
        self.has_adapters = False
        self.is_training = False
        self.has_learned_weights = False
        self.has_loose_weights = False
        """Tensors that aren't parameters, as in the replicas of `DataParallel`."""
        self._source = source_of(type(owner)).__module__
        self._classes: dict[type, tuple[_Kind, frozenset[str]]] = {}
        self._configs = {id(config := getattr(owner, "config", None)): config}
        self._shapes: set[tuple[Any, ...]] = set()
        _check_process()
        _check_owner(owner, previous)
        try:
            loop = family.layers.rpartition(".")[0]
            if loop:
                self._check(follow(owner, loop))
            self._inspect(list(follow(owner, family.layers)))
            self.layers = [self._read(layer) for layer in layers_of(owner, family)]
        except AttributeError as error:
            raise UnservedError(f"a layer has been rebuilt ({error})") from None
        if len(self._shapes) != 1:
            raise UnservedError("its layers differ in their class, heads or rotation")
        self.heads: int = self._shapes.pop()[0]
        for name in set(map(implementation, self._configs.values())):
            if not all(map(is_stock, attention_functions(self._source, name))):
                raise UnservedError(f"its attention, '{name}', is not a stock one")

    def _inspect(self, modules: list[Any]) -> None:
        for module in modules:  # The list grows on the way.
            if module is None:
                continue
            kind, fields = self._check(module), module.__dict__
            if kind is _Kind.WEIGHTS:
                weights = fields["_parameters"].values()
                self.has_loose_weights |= len(weights) != 2
                for weight in weights:
                    if type(weight) not in PLAIN_TYPES:
                        raise UnservedError(f"a layer has a weight of type {_name(weight)}")
                    if weight is not None and weight.requires_grad:
                        self.has_learned_weights = True
            elif kind is not _Kind.INERT:
                self.has_adapters |= kind is _Kind.LORA
                self.is_training |= fields["training"]
                modules += fields["_modules"].values()

    def _check(self, module: nn.Module) -> "_Kind":
        fields = module.__dict__
        kind, methods = self._classes.get(type(module)) or self._check_class(module)
        if (
            fields["_forward_pre_hooks"]
            or fields["_backward_hooks"]
            or fields["_backward_pre_hooks"]
            or (fields["_forward_hooks"] and _has_user_hooks(fields["_forward_hooks"]))
        ):
            raise UnservedError(f"a {type(module).__name__} in its layers has a hook")
        if not methods.isdisjoint(fields):
            _check_methods(module, methods.intersection(fields))
        return kind

    def _check_class(self, module: Any) -> tuple["_Kind", frozenset[str]]:
        kind = _kind_of(module.__class__, self._source)
        if kind is _Kind.FOREIGN:
            raise UnservedError(f"it has a module of type {_name(module)}")
        found = self._classes[type(module)] = kind, _stock_methods(type(module))
        return found

    def _read(self, module: nn.Module) -> Layer:
        family = self.family
        if not isinstance(module.__dict__.get("forward"), Replacement):
            raise UnservedError("a layer was added after fuse(); call that again")
        if family.extra_step and getattr(module, family.extra_step) is not None:
            raise UnservedError(f"its layers have an {family.extra_step}")
        if self.is_training and _is_checkpointed_from_outside(module):
            raise UnservedError("this version of Transformers checkpoints its layers from outside")
        parts = [follow(module, path) for path in family.parts[:9]]
        if tuple(map(type, parts[:8])) != _PLAIN_PARTS:
            for role, part, plain in zip(Parts._fields, parts, _PLAIN_PARTS, strict=False):
                if type(part) is not plain and self._check(part) is not _Kind.LORA:
                    raise UnservedError(f"a layer's {role} is of type {_name(part)}")
        if not (isinstance(parts[8], nn.Module) or is_stock(parts[8])):
            raise UnservedError("a layer's activation is a function that maskwise doesn't know")
        for path in filter(None, family.parts[10:]):
            if not isinstance(rate := follow(module, path), _RATES):
                raise UnservedError(f"a layer's dropout is of type {_name(rate)}")
        self._read_attention(module, parts[0])
        return Layer(*parts, module)  # type: ignore[call-arg]

    def _read_attention(self, layer: nn.Module, query: Any) -> None:
        path, _, name = self.family.parts.heads.rpartition(".")
        attention = follow(layer, path)
        fields = attention.__dict__
        heads, size = fields[name], fields.get("attention_head_size") or fields.get("head_dim")
        for flag in _FLAGS:
            if fields.get(flag) or layer.__dict__.get(flag):
                raise UnservedError(f"{flag} is set in a layer")
        if not size or heads * size != query.weight.shape[0]:
            raise UnservedError("a layer's heads don't fit its weights")
        scale = fields.get("scaling", fields.get("scale", size**-0.5))
        is_learned = fields["_parameters"] or fields["_buffers"]
        if is_learned or not isinstance(scale, float) or not math.isclose(scale, size**-0.5):
            raise UnservedError("a layer's scaling has been changed")
        self._shapes.add((heads, size, type(layer), fields.get("rotary_value")))
        self._configs[id(fields.get("config"))] = fields.get("config")


def layers_of(owner: nn.Module, family: Family) -> list[nn.Module]:
    modules = list(follow(owner, family.layers))
    if not family.shares_layers:
        return modules
    config = follow(owner, "config")
    turns = config.num_hidden_layers / config.num_hidden_groups
    groups = [modules[int(step / turns)] for step in range(config.num_hidden_layers)]
    return [layer for group in groups for layer in group.albert_layers]


def follow(module: nn.Module, path: str) -> Any:
    """Looking among the children first is several times faster than `getattr`."""
    found: Any = module
    for name in _names(path):
        try:
            found = found._modules[name]
        except (KeyError, AttributeError):
            found = getattr(found, name)
    return found


_PLAIN_PARTS = (*[nn.Linear] * 4, nn.LayerNorm, nn.Linear, nn.Linear, nn.LayerNorm)
_CONTAINERS = (nn.Dropout, nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.dora.DoraLinearLayer")
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_RATES = (nn.Dropout, nn.Identity, float, int)
_FLAGS = ("is_causal", "is_decoder", "encoder_decoder_attention")
_FUNCTIONS = ("dropout", "gelu", "layer_norm", "linear", "relu", "silu", "softmax")
# Methods that take no part in a forward pass.
_IDLE = ("__", "_init", "_freeze", "extra_", "freeze", "get_", "kernel_", "resize_", "set_")


class _Kind(Enum):
    PLAIN = auto()
    """Its mode says whether there is dropout."""
    INERT = auto()
    WEIGHTS = auto()
    LORA = auto()
    FOREIGN = auto()


@functools.cache
def _kind_of(module_type: type, model_source: str) -> _Kind:
    source = module_type.__module__
    if module_type in (nn.Linear, nn.LayerNorm):
        return _Kind.WEIGHTS
    if f"{source}.{module_type.__name__}" in _LORA:
        return _Kind.LORA
    if source == model_source or module_type in _CONTAINERS:
        return _Kind.PLAIN
    is_activation = source in ("transformers.activations", "torch.nn.modules.activation")
    is_by_token = "max" not in module_type.__name__ and module_type is not nn.PReLU
    return (
        _Kind.INERT
        if (is_activation and is_by_token) or module_type is nn.Identity
        else _Kind.FOREIGN
    )


@functools.cache
def _methods_of(module_type: Any) -> frozenset[str]:
    """Those that its forward pass may call, and the attribute by which `compile` replaces it."""
    source = source_of(module_type)
    own = vars(source) if source.__module__.startswith("transformers.models.") else ()
    names = [x for x in own if callable(getattr(source, x)) and not x.startswith(_IDLE)]
    return frozenset(("forward", "__call__", "_call_impl", "_compiled_call_impl", *names))


def _stock_methods(module_type: type) -> frozenset[str]:
    methods = _methods_of(module_type)
    for name in methods:
        method = getattr(module_type, name)
        if method is not None and not is_stock(method):
            raise UnservedError(f"the method {module_type.__name__}.{name} has been replaced")
    return methods


def _check_methods(module: nn.Module, names: Iterable[str]) -> None:
    """Those that the module holds itself. Undoing a patch often leaves the bound method there."""
    for name in names:
        method = module.__dict__[name]
        method = method.previous if isinstance(method, Replacement) else method
        if method is not None and method != MethodType(getattr(type(module), name) or id, module):
            raise UnservedError(f"the {name} method of a {type(module).__name__} has been replaced")


def _check_owner(owner: nn.Module, previous: Any) -> None:
    """Its own `forward` may be wrapped and hooked, since all that lies around the layers."""
    if previous is not None and not is_stock(inspect.unwrap(previous)):
        raise UnservedError("its forward method has been replaced")
    methods = _stock_methods(type(owner)) - {"forward", "_compiled_call_impl"}
    _check_methods(owner, methods.intersection(owner.__dict__))


def _check_process() -> None:
    if any(_has_user_hooks(getattr(torch_private, name)) for name in _GLOBAL_HOOKS):
        raise UnservedError("a hook is registered for all modules")
    if any(type(mode).__name__ != "DeviceContext" for mode in torch_private.function_modes()):
        raise UnservedError("a TorchFunctionMode is active")
    for name in _FUNCTIONS:
        if not is_stock(getattr(nn.functional, name)):
            raise UnservedError(f"torch.nn.functional.{name} has been replaced")


@functools.cache
def _names(path: str) -> list[str]:
    return path.split(".")


def _is_checkpointed_from_outside(layer: nn.Module) -> bool:
    """Backward would then call the layer again, after the call that it belonged to has ended."""
    has_own_call = type(layer).__call__ is not nn.Module.__call__
    return has_own_call and getattr(layer, "gradient_checkpointing", False)


def _has_user_hooks(hooks: dict[int, Any]) -> bool:
    return not all(map(collects_outputs, hooks.values()))


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
