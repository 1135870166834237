"""Reads a model's layers as they are now, and finds what would make fusing them wrong.

Nothing is kept between calls, so no change to a module or a weight can go unseen.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...torch._mode import PLAIN_TYPES
from .._internals import is_stock
from .._replacement import Replacement
from ._families import Family, Parts
from ._stock import Inspector, UnservedError, name_of

_PLAIN_PARTS = (*[nn.Linear] * 4, nn.LayerNorm, nn.Linear, nn.Linear, nn.LayerNorm)
_RATES = (nn.Dropout, nn.Identity, float, int)
_FLAGS = ("is_causal", "is_decoder", "encoder_decoder_attention")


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
        self._configs = {id(config := owner.__dict__.get("config")): config}
        self._shapes: set[tuple[Any, ...]] = set()
        self._inspector = Inspector(owner, previous)
        try:
            loop = family.layers.rpartition(".")[0]
            if loop:
                self._inspector.check(follow(owner, loop))
            self._inspect(list(follow(owner, family.layers)))
            self.layers = [self._read(layer) for layer in layers_of(owner, family)]
        except AttributeError as error:
            raise UnservedError(f"a layer has been rebuilt ({error})") from None
        if len(self._shapes) != 1:
            raise UnservedError("its layers differ in their class, heads or rotation")
        self.heads: int = self._shapes.pop()[0]
        self._inspector.check_attention(self._configs.values())

    def _inspect(self, modules: list[Any]) -> None:
        check = self._inspector.check
        for module in modules:  # The list grows on the way.
            if module is None:
                continue
            kind, fields = check(module), module.__dict__
            if kind == "weights":
                weights = fields["_parameters"].values()
                self.has_loose_weights |= len(weights) != 2
                for weight in weights:
                    if type(weight) not in PLAIN_TYPES:
                        raise UnservedError(f"a layer has a weight of type {name_of(weight)}")
                    if not self.has_learned_weights and weight is not None:
                        self.has_learned_weights = weight.requires_grad
            elif kind != "activation":
                self.has_adapters |= kind == "lora"
                self.is_training |= fields["training"] and type(module) is not nn.Identity
                modules += fields["_modules"].values()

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
                if type(part) is not plain and self._inspector.check(part) != "lora":
                    raise UnservedError(f"a layer's {role} is of type {name_of(part)}")
        if not (isinstance(parts[8], nn.Module) or is_stock(parts[8])):
            raise UnservedError("a layer's activation is a function that maskwise doesn't know")
        for path in filter(None, family.parts[10:]):
            if not isinstance(rate := follow(module, path), _RATES):
                raise UnservedError(f"a layer's dropout is of type {name_of(rate)}")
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


@functools.cache
def _names(path: str) -> list[str]:
    return path.split(".")


def _is_checkpointed_from_outside(layer: nn.Module) -> bool:
    """Backward would then call the layer again, after the call that it belonged to has ended."""
    has_own_call = type(layer).__call__ is not nn.Module.__call__
    return has_own_call and getattr(layer, "gradient_checkpointing", False)
