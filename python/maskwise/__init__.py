"""Exact attention in which a mask saves work."""

from ._attention import attention
from ._explain import Explanation, explain
from ._mask_types import MaskType, from_mask_type
from ._masks import (
    Mask,
    causal,
    dense,
    documents,
    padding,
    predicate,
    prefix,
    ragged,
    select,
    window,
)
from ._plan import Plan, plan

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "Mask",
    "MaskType",
    "Plan",
    "attention",
    "causal",
    "dense",
    "documents",
    "explain",
    "from_mask_type",
    "padding",
    "plan",
    "predicate",
    "prefix",
    "ragged",
    "select",
    "window",
]
