"""What we can tell about a model: whose attention it runs, and how it numbers and mixes tokens."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ._internals import NAME, has_eager_only, implementation

# The others are recurrent, convolve, or pool keys across the row.
_PLAIN_LAYERS = frozenset(
    ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention")
)
# With no Conv1d to show for it: in trigram embeddings, and in a Conv2d over the values.
_MIX_NEIGHBOURS = ("mobilebert", "nystromformer")
_POSITION_TABLES = ("embed_positions", "position_embeddings")
_OTHER_STATES = ("encoder_hidden_states", "cross_attention_states")


def asks_for_attention(module_class: type) -> bool:
    """Whether the source of the class, or of a base, takes its attention from Transformers."""
    return any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in _sources(module_class))


def has_own_attention(model_class: type) -> bool:
    """Whether its source defines attention layers that never ask Transformers for a function."""
    if _picks_attention_class(model_class):
        return True
    return not asks_for_attention(model_class) and any(
        "Attention" in name and isinstance(value, type) and issubclass(value, nn.Module)
        for source in _sources(model_class)
        for name, value in vars(source).items()
    )


def can_carry_our_name(model_class: type) -> bool:
    """Own attention that picks its code by the implementation's name has to keep one it knows."""
    has_one_way = has_eager_only(model_class) and not _picks_attention_class(model_class)
    return has_one_way or not has_own_attention(model_class)


def models_in(module: nn.Module) -> list[Any]:
    """Its Transformers models, and those wrappers of PEFT that change what a call means."""
    return [x for x in module.modules() if isinstance(x, PreTrainedModel) or _adds_prompt(x)]


def parameters(model_class: Any) -> tuple[str, ...]:
    found = inspect.signature(model_class.forward).parameters.values()
    return tuple(x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))[1:]


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin keep a position for padding, and count real tokens from the next."""
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def obstacle_to_packing(
    model: PreTrainedModel, arguments: Mapping[str, Any], names: Sequence[str], is_fused: bool
) -> str | None:
    """Why masking its attention would not make each document come out as it does alone.

    `names` are those of its forward pass's parameters.
    """
    config = model.config
    if _adds_prompt(model):
        return "only the first document would follow its learned prompt"
    if implementation(config) != NAME and not is_fused:
        return "it keeps its own attention"
    if obstacle := obstacle_to_masking(model, arguments, names):
        return obstacle
    if "position_ids" not in names and any(x in _POSITION_TABLES for x, _ in _own_layers(model)):
        return "it takes no position_ids, and numbers the whole row"
    return None


def obstacle_to_masking(
    model: PreTrainedModel, arguments: Mapping[str, Any], names: Sequence[str]
) -> str | None:
    """How its tokens meet in ways that a mask over its self-attention doesn't govern."""
    config = model.config
    if "decoder_input_ids" in names or any(arguments.get(x) is not None for x in _OTHER_STATES):
        return "its cross-attention would see every document"
    if (
        config.model_type in _MIX_NEIGHBOURS
        or not _PLAIN_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        or any(isinstance(x, nn.Conv1d) and x.kernel_size[0] > 1 for _, x in _own_layers(model))
    ):
        return "it also mixes tokens outside attention"
    return None


def _adds_prompt(module: nn.Module) -> bool:
    is_wrapper = hasattr(type(module), "active_peft_config")
    return is_wrapper and getattr(module.active_peft_config, "is_prompt_learning", False)


def _picks_attention_class(model_class: type) -> bool:
    return any(
        name.endswith("ATTENTION_CLASSES") for x in _sources(model_class) for name in vars(x)
    )


def _own_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Without its sub-models, which answer for themselves if they read the text at all."""
    found = []
    for name, child in module.named_children():
        if not isinstance(child, PreTrainedModel):
            found += [(name, child), *_own_layers(child)]
    return found


def _sources(module_class: type) -> list[ModuleType]:
    """The files that define it, without those that all models share."""
    shared = {base.__module__ for base in PreTrainedModel.__mro__}
    names = {base.__module__ for base in module_class.__mro__ if issubclass(base, nn.Module)}
    return [sys.modules[name] for name in names - shared if name in sys.modules]
