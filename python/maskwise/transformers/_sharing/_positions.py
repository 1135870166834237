"""How a model numbers its tokens when it is given no positions, and what it does with them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._internals import is_stock
from .._models import first_position
from ._trie import Integers

# RoPE alone is no proof: Hunyuan scales its keys after it, and Ministral 3 its queries by position.
_READ_ONLY_DISTANCES = (
    *("cohere", "cohere2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "gemma4_text", "glm4"),
    *("glm4_moe", "gpt_neox", "gpt_oss", "granite", "llama", "ministral", "mistral", "mixtral"),
    *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)
_FIXED_ROTATIONS = frozenset(("default", "linear", "llama3", "proportional", "yarn"))


def own_positions(model: Any, ids: Integers, real: NDArray[np.bool_]) -> Integers:
    if first := first_position(model):
        return _count(ids != first - 1) + first - 1
    if model.config.model_type == "opt":
        return _count(real) - 1
    return np.broadcast_to(np.arange(ids.shape[1]), ids.shape)


def _count(counted: NDArray[np.bool_]) -> Integers:
    return np.where(counted, counted.cumsum(1), 0)


def reads_only_distances(model: Any) -> bool:
    """Whether adding a number to all positions of a row changes nothing but its cached keys."""
    is_known = model.config.get_text_config().model_type in _READ_ONLY_DISTANCES
    return is_known and is_stock(type(model).forward) and not reads_largest_position(model)


def reads_largest_position(model: Any) -> bool:
    """Some rotations are chosen by the largest position in the batch, even one of padding."""
    found = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    rotations = [x for x in (found, *found.values()) if isinstance(x, dict)]
    return any(x.get("rope_type", "default") not in _FIXED_ROTATIONS for x in rotations)
