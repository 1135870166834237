"""Reads a model's layers as they are now, and finds what would make fusing them wrong."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...torch._mode import PLAIN_TYPES
from .._internals import is_stock
from .._replacement import Replacement
from ._activations import activation_code
from ._families import Family, follow
from ._snapshot import Snapshot
from ._stock import NORMS, Inspector, UnservedError, name_of

TABLES = ("word_embeddings", "token_type_embeddings", "position_embeddings")
_RATES = (nn.Dropout, nn.Identity, float, int)
_DROPOUTS = ("weights_dropout", "output_dropout", "inner_dropout", "down_dropout")
_FLAGS = ("is_decoder", "encoder_decoder_attention", "attn_logit_softcapping")
_HEAD_SIZES = ("attention_head_size", "head_dim", "key_value_proj_dim")


class Layer(NamedTuple):
    """Seven linear modules and six norms, of which the later ones may be None."""

    query: Any
    key: Any
    value: Any
    output: Any
    up: Any
    down: Any
    gate: Any
    attention_norm: Any
    feed_forward_norm: Any
    query_norm: Any
    key_norm: Any
    output_norm: Any
    down_norm: Any
    activation: Callable[[Tensor], Tensor]
    module: nn.Module

    def linears(self) -> tuple[Any, ...]:
        return tuple(self)[LINEAR_PARTS]

    def norms(self) -> tuple[Any, ...]:
        return tuple(self)[NORM_PARTS]


LINEAR_PARTS, NORM_PARTS = slice(0, 7), slice(7, 13)


class Stack:
    """The layers in the order in which they run. Raises `UnservedError` unless all is stock.

    A layer's result depends on its weights' values, which are read anew in each call, and on what
    is checked here: the classes of its modules, their methods, hooks and settings, the loop that
    calls it, and the functions that Transformers and PyTorch look up by name.
    """

    def __init__(self, owner: Any, family: Family, previous: Any) -> None:
        self.family = family
        self.has_adapters = False
        self.is_training = False
        self.has_loose_weights = False
        """Tensors that aren't parameters, as in the replicas of `DataParallel`."""
        self.weights: list[Tensor] = []
        self.embedding_weights: list[Tensor] = []
        config = owner.__dict__.get("config")
        self.is_causal = family.is_decoder and not getattr(config, "use_bidirectional_attention", 0)
        self._configs = {id(config): config}
        self._shapes: set[tuple[Any, ...]] = set()
        self._inspector = Inspector(owner)
        self._inspector.check_surroundings(owner, previous)
        try:
            loop = family.layers.rpartition(".")[0]
            others = [follow(owner, loop)] if loop else []
            others += [owner.rotary_emb] if family.positions == "rotary halves" else []
            for module in others:
                self._inspector.check(module)
            modules = self._inspect(list(follow(owner, family.layers)))
            self.layers = [self._read(layer) for layer in layers_of(owner, family)]
        except AttributeError as error:
            raise UnservedError(f"a layer has been rebuilt ({error})") from None
        if len(self._shapes) != 1:
            raise UnservedError("its layers differ in their class, heads, scaling or rotation")
        self.heads, self.key_heads, self.head_size, self.scale, *_ = self._shapes.pop()
        self.unknown_activation = next(
            (x.activation for x in self.layers if activation_code(x.activation) is None), None
        )
        self.embeddings = self._read_embeddings(owner, modules) if family.looks_up else None
        """The module, if the library can do its work."""
        self._inspector.check_attention(self._configs.values())
        modules += [*others, follow(owner, family.layers)]
        self._snapshot = Snapshot(
            owner, modules, self._configs.values(), self.weights + self.embedding_weights
        )

    def is_current(self, owner: nn.Module, previous: Any) -> bool:
        """Whether reading the model again would give the same. That takes far longer."""
        if not self._snapshot.is_current(owner):
            return False
        self._inspector.check_surroundings(owner, previous)
        self._inspector.check_attention(self._configs.values())
        return True

    def _read_embeddings(self, owner: Any, modules: list[Any]) -> Any:
        found = owner.embeddings
        parts = [found, *found._modules.values()]
        modules += parts
        try:
            kinds = list(map(self._inspector.check, parts))
        except UnservedError:
            return None
        tables = [found._modules.get(name) for name in TABLES]
        weights: list[Any] = [
            x._parameters.get("weight") for x in tables if type(x) is nn.Embedding
        ]
        norm, dropout = map(found._modules.get, ("LayerNorm", "dropout"))
        if (
            len(kinds) != 6
            or len(weights) != 3
            or (type(norm), type(dropout)) != (nn.LayerNorm, nn.Dropout)
        ):
            return None
        weights += map(norm._parameters.get, ("weight", "bias"))
        is_plain = all(type(x) is nn.Parameter and x.is_cpu for x in weights)
        if not is_plain or dropout.training or any(x.max_norm is not None for x in tables):
            return None
        self.embedding_weights = weights
        return found

    def _inspect(self, modules: list[Any]) -> list[nn.Module]:
        for module in modules:  # The list grows on the way.
            kind, fields = self._inspector.check(module), module.__dict__
            if kind == "weights":
                weights = fields["_parameters"].values()
                self.has_loose_weights |= len(weights) != 1 + hasattr(module, "bias")
                for weight in weights:
                    if type(weight) not in PLAIN_TYPES:
                        raise UnservedError(f"a layer has a weight of type {name_of(weight)}")
                self.weights += (weight for weight in weights if weight is not None)
            elif kind != "activation":
                self.has_adapters |= kind == "lora"
                self.is_training |= fields["training"] and type(module) is not nn.Identity
                modules += (child for child in fields["_modules"].values() if child is not None)
        return modules

    def _read(self, module: nn.Module) -> Layer:
        family = self.family
        if not isinstance(module.__dict__.get("forward"), Replacement):
            raise UnservedError("a layer was added after fuse(); call that again")
        if family.extra_step and getattr(module, family.extra_step) is not None:
            raise UnservedError(f"its layers have an {family.extra_step}")
        if self.is_training and _is_checkpointed_from_outside(module):
            raise UnservedError("this version of Transformers checkpoints its layers from outside")
        dropper = follow(module, family.drop_path) if family.drop_path else None
        if dropper is not None and type(dropper) is not nn.Identity and dropper.training:
            raise UnservedError("it drops the layers of whole rows at random")
        paths = [getattr(family.parts, role) for role in Layer._fields[:-1]]
        layer = Layer(*(path and follow(module, path) for path in paths), module)  # type: ignore[call-arg]
        for index, (role, part) in enumerate(zip(Layer._fields[:-2], layer, strict=False)):
            if index < LINEAR_PARTS.stop:
                is_known = type(part) is nn.Linear or self._inspector.kind(part) == "lora"
            else:
                is_known = type(part).__name__ in NORMS
            if paths[index] is not None and not is_known:
                raise UnservedError(f"a layer's {role} is of type {name_of(part)}")
        if not (isinstance(layer.activation, nn.Module) or is_stock(layer.activation)):
            raise UnservedError("a layer's activation is a function that maskwise doesn't know")
        for path in filter(None, (getattr(family.parts, role) for role in _DROPOUTS)):
            if not isinstance(rate := follow(module, path), _RATES):
                raise UnservedError(f"a layer's dropout is of type {name_of(rate)}")
        self._read_attention(layer)
        return layer

    def _read_attention(self, layer: Layer) -> None:
        parts = self.family.parts
        path, _, name = parts.heads.rpartition(".")
        fields = follow(layer.module, path).__dict__
        for flag in _FLAGS:
            if fields.get(flag) or layer.module.__dict__.get(flag):
                raise UnservedError(f"{flag} is set in a layer")
        if bool(fields.get("is_causal")) != self.is_causal:
            raise UnservedError("is_causal has been changed in a layer")
        size = next(filter(None, map(fields.get, _HEAD_SIZES)), 0)
        shares = 3 if parts.query == parts.key else 1
        width, key_width = (x.weight.shape[0] // shares for x in (layer.query, layer.key))
        heads = width // max(size, 1) if name == "head_dim" else fields[name]
        if not size or heads * size != width:
            raise UnservedError("a layer's heads don't fit its weights")
        usual = 1.0 if self.family.has_own_scale else size**-0.5
        scale = fields.get("scaling", fields.get("scale", usual))
        is_fixed = isinstance(scale, float) and not (fields["_parameters"] or fields["_buffers"])
        if not (is_fixed and (self.family.has_own_scale or math.isclose(scale, usual))):
            raise UnservedError("a layer's scaling has been changed")
        shape = heads, key_width // size, size, scale
        self._shapes.add((*shape, type(layer.module), fields.get("rotary_value")))
        self._configs[id(fields.get("config"))] = fields.get("config")


def layers_of(owner: nn.Module, family: Family) -> list[nn.Module]:
    modules = list(follow(owner, family.layers))
    if not family.shares_layers:
        return modules
    config = follow(owner, "config")
    turns = config.num_hidden_layers / config.num_hidden_groups
    groups = [modules[int(step / turns)] for step in range(config.num_hidden_layers)]
    return [layer for group in groups for layer in group.albert_layers]


def _is_checkpointed_from_outside(layer: nn.Module) -> bool:
    """Backward would then call the layer again, after the call that it belonged to has ended."""
    has_own_call = type(layer).__call__ is not nn.Module.__call__
    return has_own_call and getattr(layer, "gradient_checkpointing", False)
