"""Turns the sharing of prefixes on and off, and tells what it has saved."""

import warnings
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from .._enable import enable, require_models
from .._forward import Watch
from .._internals import is_stock
from .._models import parameters
from .._replacement import replacements_in
from ._head import SharedLoss
from ._methods import SharingBackbone, SharingHead

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class TokenCounts(NamedTuple):
    given: int
    """The tokens in a model's calls, padding included."""
    computed: int
    """Those that went through its layers."""

    @property
    def saved(self) -> int:
        return self.given - self.computed


def share_prefixes(model: ModuleT, enabled: bool = True) -> ModuleT:
    """Makes each call compute once the tokens with which several rows begin, and skip padding.

    It enables the model, in place, and returns it. Arguments and results keep their shapes and, at
    real tokens, their values. What can't be shared exactly runs unshared, with one warning. Dropout
    draws once for a shared token. ``enabled=False`` ends the sharing, and changes nothing else.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"share_prefixes: enabled is {enabled!r}; expected a bool.")
    models = require_models(model, "share_prefixes")
    for inner in models:
        _stop(inner)
    if not enabled:
        return model
    enable(model)
    pairs = [inner for inner in models if inner.config.is_encoder_decoder]
    left_out = {part for pair in pairs for part in pair.modules()}
    models = [inner for inner in models if inner not in left_out and _is_watched_plainly(inner)]
    if not any(map(_is_backbone, models)):
        warnings.warn(
            f"maskwise: {type(model).__name__} can't share prefixes, because it holds no causal "
            "model of text alone.",
            stacklevel=2,
        )
        return model
    for inner in models:
        if _is_backbone(inner):
            SharingBackbone.install(inner)
        elif inner.get_output_embeddings() is not None:
            SharingHead.install(inner)
    return model


def token_counts(model: nn.Module) -> TokenCounts:
    """How many tokens were ``given``, ``computed`` and ``saved`` since `share_prefixes` was called.

    A copy of the model starts at 0. Compiled calls are not counted.
    """
    found = [x for inner in require_models(model, "token_counts") for x in replacements_in(inner)]
    backbones = [x for x in found if isinstance(x, SharingBackbone)]
    return TokenCounts(sum(x.given for x in backbones), sum(x.computed for x in backbones))


def _stop(model: PreTrainedModel) -> None:
    """Others may have wrapped our `forward` since, so it is changed where it stands."""
    for each in replacements_in(model):
        if isinstance(each, SharingBackbone | SharingHead):
            each.__class__ = Watch  # type: ignore[assignment]
    if any(isinstance(x, SharedLoss) for x in vars(model).values()):
        model.loss_function = ForCausalLMLoss


def _is_watched_plainly(model: nn.Module) -> bool:
    is_fused = any(isinstance(x, Watch) and x.is_fused for x in replacements_in(model))
    return "input_ids" in parameters(type(model)) and not is_fused


def _is_backbone(model: Any) -> bool:
    """It has no head. A user's own model around another may have one that we can't tell."""
    is_bare = "labels" not in parameters(type(model)) or type(model).__name__.endswith("Model")
    if model.base_model is not model or not is_bare:
        return False
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    return is_stock(type(model).forward) or len(parts) == 1
