"""The drop-in for PyTorch's flex_attention: reads its arguments."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._base.options import read_options
from .._calls.plan import Plan, read_mask
from .._masks import Mask
from .._masks.block_masks import is_block_mask, lengths_of
from . import _ops
from ._arguments import check_heads, check_tensors
from ._attend import attend, operator_call, prepare


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As ``torch.nn.attention.flex_attention.flex_attention``, with no compile step.

    ``block_mask`` may also be a `Mask` or a `Plan`. ``score_mod`` and ``kernel_options`` are
    refused.
    """
    if score_mod is not None:
        raise ValueError(
            "score_mod is given, but maskwise compiles no functions; expected None. Call "
            "maskwise.attention with softcap, or with bias: an array, alibi() or relative_bias(). "
            "A score_mod that only hides pairs is a predicate()."
        )
    if kernel_options:
        raise ValueError(
            f"kernel_options is {kernel_options!r}, which tunes PyTorch's kernels; expected None."
        )
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; expected one at most.")
    check_tensors(4, query=query, key=key, value=value)
    check_heads(query, key, enable_gqa)
    _check_mask(block_mask, query, key)
    inputs, mask = (query, key, value, None, None), read_mask(block_mask, None)[0]
    options = read_options("bhsd", scale, None, 0.0)
    if return_aux is None:
        return attend(inputs, mask, options, None, return_lse)

    largest = None
    if return_aux.max_scores:
        call = operator_call(prepare(inputs), mask, options, None)
        out, lse, statistics = _ops.operators_for(call)[0](*call)
        largest = statistics[..., 0].masked_fill(lse.isneginf(), -math.inf)
    else:
        out, lse = attend(inputs, mask, options, None, True)
    results = sys.modules["torch.nn.attention.flex_attention"].AuxOutput
    return out, results(lse if return_aux.lse else None, largest)


def _check_mask(block_mask: Any, query: Tensor, key: Tensor) -> None:
    if block_mask is None or isinstance(block_mask, (Mask, Plan)):
        return
    if not is_block_mask(block_mask):
        raise TypeError(
            f"block_mask is a {type(block_mask).__name__}; expected a BlockMask, a Mask or a Plan. "
            "Wrap a mask_mod in predicate(), and an array in dense()."
        )
    lengths = (query.shape[2], key.shape[2])
    if lengths_of(block_mask) not in (None, lengths):
        raise ValueError(
            f"block_mask has shape {block_mask.shape}; expected one made for the lengths of query "
            f"and key, {lengths}."
        )
