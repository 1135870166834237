"""The drop-in for PyTorch's varlen_attn: reads its arguments."""

import math
from typing import Any

from torch import Tensor

from .._base.options import read_options, read_window_size
from .._masks import ragged, window
from ._arguments import check_heads, check_tensors
from ._attend import attend


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """As ``torch.nn.attention.varlen.varlen_attn``, in any float dtype, and on a CPU too.

    Windows are bottom-right, and a query that sees no key has a log-sum-exp of +inf, as in the
    flash kernel behind the original. ``max_q`` and ``max_k`` size that kernel's launch, and have no
    bearing on results. ``block_table`` and ``num_splits`` are refused.
    """
    if block_table is not None:
        raise ValueError(
            "block_table is given, but maskwise has no paged keys; expected None. Gather each "
            "sequence's pages into [T, H, D], and pass cu_seq_k and seqused_k."
        )
    if num_splits is not None:
        raise ValueError(
            f"num_splits is {num_splits!r}, but maskwise divides the keys itself, and a sequence's "
            "last bits may depend on the others; expected None."
        )
    if cu_seq_k is None:
        raise ValueError("cu_seq_k is None, which needs a block_table; expected the keys' offsets.")
    check_tensors(3, query=query, key=key, value=value)
    check_heads(query, key, enable_gqa)
    options = read_options("thd", scale, None, 0.0)
    if options.scale is not None and not options.scale > 0:
        raise ValueError(f"scale is {scale}; expected a number above 0.")
    left, right = (None if side < 0 else side for side in read_window_size(window_size))
    mask = ragged(cu_seq_q, cu_seq_k, key_lengths=seqused_k) & window(left, right, "bottom_right")
    return_lse = return_aux is not None and return_aux.lse
    results = attend((query, key, value, None, None), mask, options, None, return_lse)
    if not return_lse:
        return results
    out, lse = results
    return out, lse.masked_fill(lse.isneginf(), math.inf)
