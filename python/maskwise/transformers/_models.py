"""What we can tell about a model: whose attention it runs, and how it numbers and mixes tokens."""

import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

NAME = "maskwise"


def has_own_attention(model_class: type[PreTrainedModel]) -> bool:
    """Whether its source defines attention layers that never ask Transformers for a function."""
    sources = _sources(model_class)
    if any(name.endswith("ATTENTION_CLASSES") for source in sources for name in vars(source)):
        return True
    return not any(hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources) and any(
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


def obstacle_to_packing(model: PreTrainedModel, arguments: Mapping[str, Any]) -> str | None:
    """Why masking its attention would not be enough to keep documents apart."""
    config = model.config
    if config._attn_implementation != NAME:
        return "it keeps its own attention"
    if "decoder_input_ids" in arguments or arguments.get("encoder_hidden_states") is not None:
        return "its cross-attention would see every document"
    return None


def _sources(model_class: type[PreTrainedModel]) -> list[ModuleType]:
    names = {base.__module__ for base in model_class.__mro__ if issubclass(base, PreTrainedModel)}
    return [sys.modules[x] for x in names - {PreTrainedModel.__module__} if x in sys.modules]
