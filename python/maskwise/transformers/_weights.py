"""Serves ``output_attentions``."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import Mask, Plan, attention, attention_weights
from ..torch._mode import is_eager
from ._forward import innermost_forward
from ._layer_mask import LayerMask


def asks_for_weights(module: nn.Module, mask: object, kwargs: dict[str, Any]) -> bool:
    """Some models, such as GPT-2, don't hand the argument on to their layers."""
    if kwargs.get("output_attentions"):
        return True
    forward = innermost_forward()
    if forward is None and isinstance(mask, LayerMask) and mask.gave_weights:
        return True  # A checkpoint recomputes the layer, after the model's call has ended.
    while forward is not None and forward.arguments.get("output_attentions") is None:
        forward = forward.outer
    if forward is None:
        return bool(getattr(getattr(module, "config", None), "output_attentions", False))
    is_asked = bool(forward.arguments["output_attentions"])
    if is_asked and isinstance(mask, LayerMask) and is_eager():
        mask.gave_weights = True
    return is_asked


def attend_by_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Plan | None,
    sinks: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """As in eager attention, the output is made from the weights, which so get a gradient."""
    weights = attention_weights(query, key, mask, **options)
    if sinks is not None:
        undropped: dict[str, Any] = {**options, "dropout": 0.0}
        _, lse = attention(query, key, value, mask, return_lse=True, **undropped)
        weights = weights * torch.sigmoid(lse[..., None] - sinks).to(weights.dtype)
    out = weights @ value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return out.transpose(1, 2).contiguous(), weights
