"""Each way to compute a case, in its best spelling, with its mask built beforehand."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ... import Mask, attention
from .goals import Contender
from .patterns import Causal, Sequences
from .workload import Attend, Workload


def build(contender: Contender, workload: Workload, dropout: float) -> Attend:
    pattern = workload.case.pattern
    match contender:
        case Contender.OURS:
            return _ours(workload, workload.mask, dropout)
        case Contender.STRUCTURED:
            return _ours(workload, pattern.structure(), dropout)
        case Contender.UNMASKED:
            return _ours(workload, None, dropout)
        case Contender.NO_DROPOUT:
            return _ours(workload, workload.mask, 0.0)
        case Contender.SDPA:
            return _sdpa(workload, dropout)
        case Contender.SDPA_4D:
            return _with_head_axis(_sdpa(workload, dropout))
        case Contender.SDPA_FLASH:
            return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(_sdpa(workload, dropout))
        case Contender.SDPA_CUDNN:
            return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(_sdpa(workload, dropout))
        case Contender.SDPA_LOOP:
            assert isinstance(pattern, Sequences)
            return _sdpa_loop(pattern, dropout)
        case Contender.FLEX:
            assert isinstance(pattern, Sequences)
            return _flex(pattern, workload.case.device)


def _ours(workload: Workload, mask: Mask | Tensor | None, dropout: float) -> Attend:
    attend: Attend = partial(attention, mask=mask, dropout=dropout)
    return _with_head_axis(attend) if workload.case.one_3d_input else attend


def _with_head_axis(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)).squeeze(1)


def _sdpa(workload: Workload, dropout: float) -> Attend:
    is_causal = isinstance(workload.case.pattern, Causal)
    return partial(
        scaled_dot_product_attention,
        attn_mask=None if is_causal else workload.array,
        dropout_p=dropout,
        is_causal=is_causal,
        enable_gqa=workload.case.key_heads is not None,
    )


def _sdpa_loop(pattern: Sequences, dropout: float) -> Attend:
    attend_one = partial(scaled_dot_product_attention, dropout_p=dropout, is_causal=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The gradient of a split is one concatenation. Slices would each fill a whole tensor.
        pieces = (x.split(pattern.lengths, dim=2) for x in (q, k, v))
        return torch.cat([attend_one(*document) for document in zip(*pieces, strict=True)], dim=2)

    return attend


@lru_cache(maxsize=1)  # Compiling takes seconds.
def _flex(pattern: Sequences, device: str) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    ids = torch.from_numpy(pattern.ids()).to(device)
    reach = pattern.reach

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = (ids[query] == ids[key]) & (key <= query)
        return visible if reach is None else visible & (query - key <= reach)

    blocks = create_block_mask(is_visible, None, None, len(ids), len(ids), device=device)
    torch.compiler.reset()  # After a few recompilations, it would run FlexAttention uncompiled.
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, block_mask=blocks)
