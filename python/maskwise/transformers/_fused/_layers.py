"""Reads a model's layers as they are now, and finds what would make fusing them wrong.

Nothing is kept between calls, so no change to a module or a weight can go unseen.
"""

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as registry

from ...torch._mode import PLAIN_TYPES
from ._families import Family, Parts
from ._replacement import Replacement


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
    """The layers in the order in which they run. Raises `UnservedError` if they can't be fused."""

    def __init__(self, owner: nn.Module, family: Family) -> None:
        self.family = family
        self.has_adapters = False
        self.is_training = False
        self.has_learned_weights = False
        self.has_loose_weights = False
        """Tensors that aren't parameters, as in the replicas of `DataParallel`."""
        if any(map(_user_hooks, _GLOBAL_HOOKS)):
            raise UnservedError("a hook is registered for all modules")
        self._inspect(list(follow(owner, family.layers)))
        try:
            self.layers = [self._read(layer) for layer in layers_of(owner, family)]
            heads = {follow(layer.module, family.parts.heads) for layer in self.layers}
        except AttributeError as error:
            raise UnservedError(f"a layer has been rebuilt ({error})") from None
        if len(heads) != 1:
            raise UnservedError("its layers have no one number of heads")
        self.heads: int = heads.pop()

    def _inspect(self, modules: list[Any]) -> None:
        for module in modules:  # The list grows on the way.
            if module is None:
                continue
            fields = module.__dict__
            if (
                fields["_forward_hooks"]
                or fields["_forward_pre_hooks"]
                or fields["_backward_hooks"]
                or fields["_backward_pre_hooks"]
                or "forward" in fields
                or "_compiled_call_impl" in fields
            ):
                _refuse_hooks(module)
            kind = _kind_of(module.__class__)
            if kind is _Kind.PLAIN:
                self.is_training |= fields["training"]
                modules += fields["_modules"].values()
            elif kind is _Kind.WEIGHTS:
                weights = fields["_parameters"].values()
                self.has_loose_weights |= len(weights) != 2
                for weight in weights:
                    if type(weight) not in PLAIN_TYPES:
                        raise UnservedError(f"a layer has a weight of type {_name(weight)}")
                    if weight is not None and weight.requires_grad:
                        self.has_learned_weights = True
            elif kind is _Kind.LORA:
                self.has_adapters = True
                modules.append(module.base_layer)
            elif kind is _Kind.FOREIGN:
                raise UnservedError(f"a layer has a module of type {_name(module)}")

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
                if type(part) is not plain and _kind_of(part.__class__) is not _Kind.LORA:
                    raise UnservedError(f"a layer's {role} is of type {_name(part)}")
        return Layer(*parts, module)  # type: ignore[call-arg]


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
_GLOBAL_HOOKS = (
    registry._global_forward_hooks,
    registry._global_forward_pre_hooks,
    registry._global_backward_hooks,
    registry._global_backward_pre_hooks,
)


class _Kind(Enum):
    PLAIN = auto()
    """Its mode says whether there is dropout."""
    INERT = auto()
    WEIGHTS = auto()
    LORA = auto()
    FOREIGN = auto()


@functools.cache
def _kind_of(module_type: type) -> _Kind:
    source = module_type.__module__
    if module_type in (nn.Linear, nn.LayerNorm):
        return _Kind.WEIGHTS
    if (source, module_type.__name__) == ("peft.tuners.lora.layer", "Linear"):
        return _Kind.LORA
    if module_type in (nn.Dropout, nn.ModuleList) or source.startswith("transformers.models."):
        return _Kind.PLAIN
    is_activation = source in ("transformers.activations", "torch.nn.modules.activation")
    return _Kind.INERT if is_activation or module_type is nn.Identity else _Kind.FOREIGN


@functools.cache
def _names(path: str) -> list[str]:
    return path.split(".")


def _is_checkpointed_from_outside(layer: nn.Module) -> bool:
    """Backward would then call the layer again, after the call that it belonged to has ended."""
    has_own_call = type(layer).__call__ is not nn.Module.__call__
    return has_own_call and getattr(layer, "gradient_checkpointing", False)


def _refuse_hooks(module: nn.Module) -> None:
    forward = module.__dict__.get("forward")
    if (
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _user_hooks(module._forward_hooks)
    ):
        raise UnservedError(f"a {type(module).__name__} in its layers has a hook")
    if module._compiled_call_impl is not None or not (
        forward is None or (isinstance(forward, Replacement) and forward.previous is None)
    ):
        raise UnservedError(f"the forward method of a {type(module).__name__} has been replaced")


def _user_hooks(hooks: dict[int, Any]) -> bool:
    """Transformers leaves hooks of its own, which collect the hidden states that layers return."""
    return bool(hooks) and any(
        getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks.values()
    )


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
