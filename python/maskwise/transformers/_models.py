"""What we can tell about a model: whose attention it runs, and how it numbers and mixes tokens."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

NAME = "maskwise"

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


def has_own_attention(model_class: type[PreTrainedModel]) -> bool:
    """Whether its source defines attention layers that never ask Transformers for a function."""
    sources = _sources(model_class)
    if any(name.endswith("ATTENTION_CLASSES") for source in sources for name in vars(source)):
        return True
    return not asks_for_attention(model_class) and any(
        "Attention" in name and isinstance(value, type) and issubclass(value, nn.Module)
        for source in sources
        for name, value in vars(source).items()
    )


def reads_implementation_name(model_class: type[PreTrainedModel]) -> bool:
    """Own attention that picks its code by that name has to keep a name that it knows."""
    try:
        return any("_attn_implementation" in inspect.getsource(x) for x in _sources(model_class))
    except (OSError, TypeError):  # Defined in a notebook, say.
        return True


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin keep a position for padding, and count real tokens from the next."""
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def obstacle_to_packing(
    model: PreTrainedModel, arguments: Mapping[str, Any], names: Sequence[str]
) -> str | None:
    """Why masking its attention would not make each document come out as it does alone.

    `names` are those of its forward pass's parameters.
    """
    config = model.config
    if config._attn_implementation != NAME:
        return "it keeps its own attention"
    if "decoder_input_ids" in names or any(arguments.get(x) is not None for x in _OTHER_STATES):
        return "its cross-attention would see every document"
    layers = _own_layers(model)
    if (
        config.model_type in _MIX_NEIGHBOURS
        or not _PLAIN_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        or any(isinstance(x, nn.Conv1d) and x.kernel_size[0] > 1 for _, x in layers)
    ):
        return "it also mixes tokens outside attention"
    if "position_ids" not in names and any(name in _POSITION_TABLES for name, _ in layers):
        return "it takes no position_ids, and numbers the whole row"
    return None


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
