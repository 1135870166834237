"""The drop-in for PyTorch's scaled_dot_product_attention: reads its arguments."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._base.options import read_options
from .._calls.plan import Plan
from .._masks import Mask, causal, dense
from .._masks.block_masks import is_block_mask
from .._masks.expression import is_same
from . import _routing
from ._broadcast import attend_any_rank
from ._jagged import attend_jagged

_CAUSAL = causal()
_BOTTOM_RIGHT = causal("bottom_right")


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

    ``attn_mask`` may also be a sparse tensor, a ``BlockMask``, a `Mask` or a `Plan`. For those, the
    third axis from the end holds the heads, and all axes before it together are the batch. On a
    GPU, a call that has no work to skip is left to PyTorch's fused kernels.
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
    if _routing.is_on_gpu(query):
        inputs = query, key, value
        if isinstance(attn_mask, Mask) and (flag := _as_flag(attn_mask, query, key)) is not None:
            attn_mask, is_causal = None, is_causal or flag
        if attn_mask is None or (
            isinstance(attn_mask, Tensor) and attn_mask.layout == torch.strided
        ):
            _, scale, _, dropout_p = read_options("bhsd", scale, None, dropout_p)
            if reason_to_leave(*inputs, attn_mask, dropout_p, is_causal, scale=scale):
                return torch.nn.functional.scaled_dot_product_attention(
                    *inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
                )
    return serve(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def reason_to_leave(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> str | None:
    """`_routing.reason_to_leave`, for arguments that PyTorch's function takes."""
    is_plain = attn_mask is None
    if _is_causal_bias(attn_mask) and not is_causal:
        is_plain, is_causal = True, _read_causal_bias(attn_mask, query, key) is _CAUSAL
    # Fused kernels scale a hidden score's -inf too, which only a positive scale leaves as it is.
    is_plain = is_plain and not query.is_nested and (scale is None or scale > 0)
    return _routing.reason_to_leave(
        query, key, value, is_plain=is_plain, is_causal=is_causal, dropout=dropout_p
    )


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | Plan | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes the call on our kernels."""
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
    if is_block_mask(attn_mask):
        return dense(attn_mask), None
    if not isinstance(attn_mask, Tensor) or attn_mask.is_nested:
        kind = "nested tensor" if isinstance(attn_mask, Tensor) else type(attn_mask).__name__
        raise TypeError(
            f"attn_mask is a {kind}; expected a strided or sparse tensor, a Mask or a Plan."
        )
    if type(attn_mask) is not Tensor and _is_causal_bias(attn_mask):
        return _read_causal_bias(attn_mask, query, key), None
    if attn_mask.layout != torch.strided:
        return dense(attn_mask), None
    if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise TypeError(
            f"attn_mask has dtype {attn_mask.dtype}; expected bool, or floats to add to the "
            "scores. For ones and zeros, pass attn_mask.bool()."
        )
    return None, attn_mask


def _as_flag(mask: Mask, query: Tensor, key: Tensor) -> bool | None:
    """The ``is_causal`` that means the same as the mask, if there is one."""
    if is_same(mask, _CAUSAL):
        return True
    if not is_same(mask, _BOTTOM_RIGHT) or query.is_nested or query.dim() < 2 or key.dim() < 2:
        return None
    if query.shape[-2] == 1:
        return False
    return True if query.shape[-2] == key.shape[-2] else None


def _is_causal_bias(attn_mask: Tensor | None) -> bool:
    biases = sys.modules.get("torch.nn.attention.bias")  # Importing it takes seconds.
    return biases is not None and isinstance(attn_mask, biases.CausalBias)


def _read_causal_bias(bias: Any, query: Tensor, key: Tensor) -> Mask:
    if bias.variant.name == "UPPER_LEFT":
        return _CAUSAL
    lengths = (*query.shape[-2:-1], *key.shape[-2:-1])
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ValueError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}); expected the "
            f"lengths of query and key, {lengths}. causal('bottom_right') fits any lengths."
        )
    return _BOTTOM_RIGHT
