"""The one function that our pickles name, so that all else may move. It must never move itself."""

from pkgutil import resolve_name
from typing import Any

VERSION = 1  # Raise it when a kind's state changes, and go on reading the older ones.

# What makes each kind from its state. They are imported only when one is read.
_MAKERS = {
    "Bias": "maskwise._masks:Bias",
    "Mask": "maskwise._masks:Mask",
    "Replacement": "maskwise.transformers._replacement:Replacement",
    "Replicate": "maskwise.transformers._replacement:Replicate",
    "SharedLoss": "maskwise.transformers._sharing._head:SharedLoss",
    "SharingBackbone": "maskwise.transformers._sharing._methods:SharingBackbone",
    "SharingHead": "maskwise.transformers._sharing._methods:SharingHead",
    "Watch": "maskwise.transformers._forward:Watch",
    **{
        kind: f"maskwise.transformers._fused._methods:{kind}"
        for kind in (
            "FinalNormForward",
            "HeadForward",
            "LayerForward",
            "ModelForward",
            "PositionBias",
        )
    },
}


def reduce(kind: str, *state: object) -> tuple[Any, ...]:
    """The result of a ``__reduce__``."""
    return restore, (VERSION, kind, *state)


def restore(version: int, kind: str, *state: object) -> Any:
    if version > VERSION or kind not in _MAKERS:
        raise ValueError(
            f"This {kind} was pickled by a later maskwise. Run: pip install --upgrade maskwise"
        )
    return resolve_name(_MAKERS[kind])(*state)
