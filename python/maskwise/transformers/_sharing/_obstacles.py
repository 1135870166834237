"""Says why a model or a call can't run as a tree and give the results that its rows would."""

from typing import Any

from torch import Tensor, nn

from .._forward import Forward
from .._internals import has_adapters_by_row
from .._models import first_position, obstacle_to_packing

TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
# Arrays that a head passes on with all else, and that its backbone never reads.
FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "cache_position")
_TREE_LAYERS = frozenset(("full_attention", "sliding_attention"))


def obstacle_in_model(forward: Forward) -> str | None:
    model, config = forward.model, forward.model.config
    if forward.has_own_attention and config.get_text_config() is config:
        return "it keeps its own attention"
    if obstacle := obstacle_to_packing(model, forward.arguments, forward.names, is_fused=False):
        return obstacle
    if "position_ids" not in forward.names:
        return "it takes no position_ids"
    if (
        not _TREE_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        or any(getattr(config, name, False) for name in ("alibi", "attn_temperature_tuning"))
        or hasattr(model, "rope_deltas")
    ):
        return "its attention depends on where a token lies in its row"
    modules = list(model.modules())
    if not any(vars(module).get("is_causal") for module in modules):
        return "none of its layers is marked as causal"
    for module in modules:
        if hasattr(type(module), "create_position_ids_from_input_ids") and not first_position(
            model
        ):
            return "it numbers its tokens in a way of its own"
        if has_adapters_by_row(module):
            return "its adapters are chosen for each row"
        if module.training and "neftune_noise_alpha" in vars(module):
            return "NEFTune scales its noise by the length of a row"
    return None


def obstacle_in_call(forward: Forward) -> str | None:
    """The call's mask, which `generate` may have prepared, is for the caller to check."""
    arguments = forward.arguments
    if forward.ids is not None:
        return "its rows are packed"
    if forward.cache is not None and forward.cache.get_seq_length() > 0:
        return "its cache already holds tokens"
    for name, value in arguments.items():
        if name not in (*TOKEN_ARGUMENTS, *FOR_THE_HEAD) and _holds_data(value):
            return f"it was given {name}, which may differ between rows of equal tokens"
    shape = arguments["input_ids"].shape
    for name in ("position_ids", "token_type_ids"):
        value = arguments.get(name)
        fits = isinstance(value, Tensor) and value.shape in (shape, (1, shape[1]))
        if value is not None and (not fits or value.is_floating_point()):
            return f"its {name} are not one integer for each token"
    positions = arguments.get("position_ids")
    is_unmasked = arguments.get("attention_mask") is None
    if is_unmasked and positions is not None and (positions.diff() != 1).any():
        return "its position_ids jump, which without an attention_mask may start a document"
    return None


def _holds_data(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_data, value))
    return isinstance(value, Tensor | nn.Module) or hasattr(value, "__array__")
