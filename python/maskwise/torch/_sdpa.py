"""The drop-in for PyTorch's scaled_dot_product_attention: reads its arguments."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._masks import Mask, causal, dense
from .._options import read_options
from .._plan import Plan
from ._broadcast import attend_any_rank
from ._jagged import attend_jagged

_CAUSAL = causal()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | Plan | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As ``torch.nn.functional.scaled_dot_product_attention``, in memory linear in length.

    ``attn_mask`` may also be a sparse tensor, a `Mask` or a `Plan`. For those, the third axis from
    the end holds the heads, and all axes before it together are the batch.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(x).__name__ for x in (query, key, value))
        raise TypeError(
            f"query, key and value are of type {kinds}; expected PyTorch tensors. For other "
            "arrays, call maskwise.attention."
        )
    if type(is_causal) is not bool or type(enable_gqa) is not bool:
        raise TypeError(
            f"is_causal is {is_causal!r} and enable_gqa {enable_gqa!r}; expected True or False."
        )
    options = read_options("bhsd", scale, None, dropout_p)
    mask, array = (None, None) if attn_mask is None else _read_mask(attn_mask, query, key)
    if is_causal:
        if isinstance(mask, Plan):
            raise ValueError(
                "is_causal can't be joined to a Plan, which is finished. Plan mask & causal(), "
                "and leave is_causal False."
            )
        mask = _CAUSAL if mask is None else mask & _CAUSAL
    attend = (
        attend_jagged if query.is_nested or key.is_nested or value.is_nested else attend_any_rank
    )
    return attend(query, key, value, mask, array, options, enable_gqa)


def _read_mask(
    attn_mask: Any, query: Tensor, key: Tensor
) -> tuple[Mask | Plan | None, Tensor | None]:
    """Returns a strided tensor apart, because its axes have to follow those of the inputs."""
    if isinstance(attn_mask, (Mask, Plan)):
        return attn_mask, None
    if not isinstance(attn_mask, Tensor) or attn_mask.is_nested:
        kind = "nested tensor" if isinstance(attn_mask, Tensor) else type(attn_mask).__name__
        raise TypeError(
            f"attn_mask is a {kind}; expected a strided or sparse tensor, a Mask or a Plan."
        )
    if type(attn_mask) is not Tensor:
        biases = sys.modules.get("torch.nn.attention.bias")  # Importing it takes seconds.
        if biases is not None and isinstance(attn_mask, biases.CausalBias):
            return _read_causal_bias(attn_mask, query, key), None
    if attn_mask.layout != torch.strided:
        return dense(attn_mask), None
    if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise TypeError(
            f"attn_mask has dtype {attn_mask.dtype}; expected bool, or floats to add to the "
            "scores. For ones and zeros, pass attn_mask.bool()."
        )
    return None, attn_mask


def _read_causal_bias(bias: Any, query: Tensor, key: Tensor) -> Mask:
    if bias.variant.name == "UPPER_LEFT":
        return _CAUSAL
    lengths = (*query.shape[-2:-1], *key.shape[-2:-1])
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ValueError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}); expected the "
            f"lengths of query and key, {lengths}. causal('bottom_right') fits any lengths."
        )
    return causal("bottom_right")
