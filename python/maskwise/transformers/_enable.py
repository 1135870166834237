"""Registers the hooks with Transformers, and switches models over to them."""

import functools
import warnings
import weakref
from typing import Any, TypeVar

from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from ._attention import attend
from ._forward import watch
from ._internals import NAME, set_implementation
from ._layer_mask import make_mask
from ._models import asks_for_attention, can_carry_our_name, has_own_attention, models_in

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# A model shares one warning with its parts, known by their configurations.
_warned: weakref.WeakValueDictionary[int, PreTrainedConfig] = weakref.WeakValueDictionary()


def enable(model: ModuleT) -> ModuleT:
    """Switches every Transformers model inside `model` to maskwise, in place, and returns it.

    One that keeps its own attention stays correct, and a warning says that it gains nothing.
    ``model.set_attn_implementation("sdpa")`` switches back.
    """
    models, modules = require_models(model, "enable"), list(model.modules())
    for inner in models_in(model):
        watch(inner)
    kept = {id(inner.config) for inner in models if not _admit(inner)}
    if not any(asks_for_attention(type(module)) for module in modules):
        _warn_once(models[0], "has no attention that can be replaced")
    # Layers read the name from their own `config`, which may be a copy or a part of the model's.
    for module in modules:
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and id(config) not in kept:
            set_implementation(config, NAME)
    return model


def require_models(model: nn.Module, caller: str) -> list[PreTrainedModel]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not models:
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}; expected a Transformers model, or a "
            "module that holds one. For a pipeline, pass its .model."
        )
    return models


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    choose = PreTrainedModel.get_correct_attn_implementation

    # Neither hook is shown the model's arguments, where packing is stated, and some models fail to
    # build under a name that they don't know. This method is the one place at which a model that is
    # given our name can be met, and the only change that we make to a class.
    @functools.wraps(choose)
    def choose_and_adopt(
        self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any
    ) -> str:
        if requested_attention == NAME:
            for inner in models_in(self):
                watch(inner)
            requested_attention = NAME if _admit(self) else None
        return choose(self, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = choose_and_adopt  # type: ignore[method-assign]


def _admit(model: PreTrainedModel) -> bool:
    """Says whether its configuration can carry our name."""
    if has_own_attention(type(model)):
        _warn_once(model, "keeps its own attention")
    return can_carry_our_name(type(model))


def _warn_once(model: PreTrainedModel, finding: str) -> None:
    if id(model.config) in _warned:
        return
    parts = [getattr(model.config, name, None) for name in model.config.sub_configs]
    _warned.update({id(config): config for config in (model.config, *parts) if config is not None})
    warnings.warn(
        f"{type(model).__name__} {finding}. It stays correct, but gains nothing from maskwise.",
        stacklevel=4,
    )
