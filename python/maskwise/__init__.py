"""Exact attention in which a mask saves work."""

from ._attention import attention, attention_weights, plan
from ._calls.explain import Explanation, explain
from ._calls.plan import Plan
from ._mask_types import MaskType, from_mask_type
from ._masks.leaves import (
    alibi,
    causal,
    documents,
    neighborhood,
    padding,
    predicate,
    prefix,
    ragged,
    relative_bias,
    select,
    tree,
    window,
)
from ._masks.mask import Mask, dense

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "Mask",
    "MaskType",
    "Plan",
    "alibi",
    "attention",
    "attention_weights",
    "causal",
    "dense",
    "documents",
    "explain",
    "from_mask_type",
    "neighborhood",
    "padding",
    "plan",
    "predicate",
    "prefix",
    "ragged",
    "relative_bias",
    "select",
    "tree",
    "window",
]
