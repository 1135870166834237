"""Checks that the code which a model's layers would run is the code that we stand in for."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import nn

from ..._base import torch_private
from .._internals import attention_functions, collects_outputs, implementation, is_stock
from .._replacement import Replacement
from ._families import source_of

Kind: TypeAlias = Literal["weights", "lora", "container", "activation"]

_CONTAINERS = (nn.Dropout, nn.Identity, nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.dora.DoraLinearLayer")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_NOT_BY_ELEMENT = (nn.LogSoftmax, nn.PReLU, nn.Softmax, nn.Softmax2d, nn.Softmin)
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_FUNCTIONS = ("dropout", "gelu", "layer_norm", "linear", "relu", "silu", "softmax")
# Methods that take no part in a forward pass.
_IDLE = ("__", "_init", "_freeze", "extra_", "freeze", "get_", "kernel_", "resize_", "set_")


class NormKind(NamedTuple):
    code: int
    """In the C++ enumeration NormKind."""
    epsilon: str | None
    weight: str = "weight"
    adds_one: bool = False


NORMS = {
    "LayerNorm": NormKind(0, "eps"),
    **dict.fromkeys(
        ("EuroBertRMSNorm", "Qwen3RMSNorm", "T5LayerNorm"), NormKind(1, "variance_epsilon")
    ),
    "Gemma3RMSNorm": NormKind(1, "eps", adds_one=True),
    "Dinov2LayerScale": NormKind(2, None, "lambda1"),
    "Identity": NormKind(2, None),
}


class UnservedError(Exception):
    """The call has to go through the model's own layers. The message completes "because ..."."""


class Inspector:
    """Serves one reading of a model."""

    def __init__(self, owner: nn.Module) -> None:
        self._source = source_of(type(owner)).__module__
        self._classes: dict[type, tuple[Kind, frozenset[str]]] = {}

    def check_surroundings(self, owner: nn.Module, previous: Any) -> None:
        """The process, and the model apart from its layers."""
        for name in _GLOBAL_HOOKS:
            if not all(map(collects_outputs, getattr(torch_private, name).values())):
                raise UnservedError("a hook is registered for all modules")
        if any(type(mode).__name__ != "DeviceContext" for mode in torch_private.function_modes()):
            raise UnservedError("a TorchFunctionMode is active")
        for name in _FUNCTIONS:
            if not is_stock(getattr(nn.functional, name)):
                raise UnservedError(f"torch.nn.functional.{name} has been replaced")
        # Its own `forward` may be wrapped and hooked, since all that lies around the layers.
        if previous is not None and not is_stock(inspect.unwrap(previous)):
            raise UnservedError("its forward method has been replaced")
        _check_own(owner, _check_class(type(owner)) - {"forward", "_compiled_call_impl"})

    def kind(self, part: Any) -> Kind | None:
        return _kind_of(part.__class__, self._source)

    def check(self, module: Any) -> Kind:
        fields, known = module.__dict__, self._classes.get(type(module))
        if known is None:
            kind = self.kind(module)
            if kind is None:
                raise UnservedError(f"it has a module of type {name_of(module)}")
            known = self._classes[type(module)] = kind, _check_class(type(module))
        hooks = fields["_forward_hooks"]
        if (
            fields["_forward_pre_hooks"]
            or fields["_backward_hooks"]
            or fields["_backward_pre_hooks"]
            or (hooks and not all(map(collects_outputs, hooks.values())))
        ):
            raise UnservedError(f"a {type(module).__name__} in its layers has a hook")
        if not fields.keys().isdisjoint(known[1]):
            _check_own(module, known[1])
        return known[0]

    def check_attention(self, configs: Iterable[object]) -> None:
        for name in set(map(implementation, configs)):
            if not all(map(is_stock, attention_functions(self._source, name))):
                raise UnservedError(f"its attention, '{name}', is not a stock one")


def name_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


@functools.cache
def _kind_of(module_type: type, model_source: str) -> Kind | None:
    source = module_type.__module__
    is_norm = source == model_source and module_type.__name__ in NORMS
    if is_norm or module_type in (nn.Linear, nn.LayerNorm):
        return "weights"
    if module_type is nn.Embedding:  # T5's relative bias, which its own code looks up.
        return "activation"
    if f"{source}.{module_type.__name__}" in _LORA:
        return "lora"
    if source == model_source or module_type in _CONTAINERS:
        return "container"
    return "activation" if source in _ACTIVATIONS and module_type not in _NOT_BY_ELEMENT else None


@functools.cache
def methods_of(module_type: Any) -> frozenset[str]:
    """Those that its forward pass may call, and the attribute by which `compile` replaces it."""
    source = source_of(module_type)
    own = vars(source) if source.__module__.startswith("transformers.models.") else ()
    names = [x for x in own if callable(getattr(source, x)) and not x.startswith(_IDLE)]
    return frozenset(("forward", "__call__", "_compiled_call_impl", *names))


def _check_class(module_type: type) -> frozenset[str]:
    methods = methods_of(module_type)
    for name in methods:
        method = getattr(module_type, name)
        if method is not None and not is_stock(method):
            raise UnservedError(f"the method {module_type.__name__}.{name} has been replaced")
    return methods


def _check_own(module: nn.Module, names: Iterable[str]) -> None:
    """Methods that the module holds itself. Undoing a patch often leaves the bound one there."""
    for name in names:
        method = module.__dict__.get(name)
        method = method.previous if isinstance(method, Replacement) else method
        if method is not None and not (
            getattr(method, "__self__", None) is module
            and getattr(method, "__func__", 0) is getattr(type(module), name)
        ):
            raise UnservedError(f"the {name} method of a {type(module).__name__} has been replaced")
