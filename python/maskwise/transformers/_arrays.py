"""Spells a `Mask` or a `Plan` out, for the code that takes only arrays."""

import torch
from torch import Tensor

from .. import Mask, Plan
from .._masks.expression import has_floats


def to_array(mask: Mask | Plan, shape: tuple[int, int, int], config: object) -> Tensor:
    """Bool, on the CPU, and ``[B, 1 or H, Lq, Lk]`` for a `shape` of ``(B, Lq, Lk)``."""
    batch, queries, keys = shape
    if mask._has_floats if isinstance(mask, Plan) else has_floats(mask):
        raise ValueError(
            f"attention_mask is {mask}, which holds floats, but here maskwise can only tell the "
            "model which pairs are visible. Pass one float array of four axes."
        )
    if isinstance(mask, Plan):
        shown = mask.to_dense()
    else:
        heads = getattr(config, "num_attention_heads", None)
        shown = mask.to_dense(queries, keys, batch=batch, heads=heads)
    if shown.shape[0] not in (1, batch) or shown.shape[2:] != (queries, keys):
        raise ValueError(
            f"attention_mask is {mask}, but the call has batch {batch}, {queries} queries and "
            f"{keys} keys."
        )
    return torch.from_numpy(shown).expand(batch, -1, -1, -1)
