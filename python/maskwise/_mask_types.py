"""Transformer Engine's mask types, and the masks that they stand for."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from ._base.options import read_window_size
from ._masks import Mask, window
from ._masks.expression import names_in
from ._masks.leaves import Align

_SEQUENCE_NODES = {"padding", "documents", "ragged", "&"}


class MaskType(enum.Enum):
    """Made from a name, such as ``MaskType("padding_causal")``, or from the engine's own enum."""

    NO_MASK = "no_mask"
    PADDING = "padding"
    CAUSAL = "causal"
    PADDING_CAUSAL = "padding_causal"
    CAUSAL_BOTTOM_RIGHT = "causal_bottom_right"
    PADDING_CAUSAL_BOTTOM_RIGHT = "padding_causal_bottom_right"

    def is_causal(self) -> bool:
        return "causal" in self.value

    def is_padding(self) -> bool:
        return "padding" in self.value

    def is_bottom_right(self) -> bool:
        return "bottom_right" in self.value

    @classmethod
    def _missing_(cls, value: object) -> MaskType:
        name = value.name if isinstance(value, enum.Enum) else value
        for member in cls:
            if isinstance(name, str) and _words(name) == _words(member.value):
                return member
        names = ", ".join(repr(member.value) for member in cls)
        raise ValueError(f"mask_type is {value!r}; expected a MaskType or one of {names}.")


def from_mask_type(
    mask_type: MaskType | str,
    sequences: Mask | None = None,
    window_size: Sequence[int] | None = None,
) -> Mask:
    """The mask that Transformer Engine means by a mask type and a window.

    Args:
        mask_type: A `MaskType` or its name.
        sequences: A `padding`, `documents` or `ragged` mask. The padding types need one. The
            others keep to it too, if it is given.
        window_size: ``(left, right)``, ends included, with -1 for no bound. It is aligned as the
            type is: top-left, unless that is bottom-right.
    """
    kind = MaskType(mask_type)
    _check_sequences(kind, sequences)
    left, right = (-1, -1) if window_size is None else read_window_size(window_size)
    if min(left, right) < -1:
        raise ValueError(f"window_size is {window_size}; expected 0 or more, or -1 for no bound.")
    if kind.is_causal():
        if right > 0:
            raise ValueError(
                f"window_size is {window_size}, which looks ahead and so contradicts the causal "
                f"mask type '{kind.value}'. Expected 0 or -1 on the right."
            )
        right = 0
    if sequences is not None and left == right == -1:
        return sequences
    align: Align = "bottom_right" if kind.is_bottom_right() else "top_left"
    band = window(None if left < 0 else left, None if right < 0 else right, align)
    return band if sequences is None else sequences & band


def _words(name: str) -> list[str]:
    """The engine takes the words in several orders, and ends its enum's names in _MASK."""
    return sorted(name.lower().removesuffix("_mask").replace(",", "_").split("_"))


def _check_sequences(kind: MaskType, sequences: object) -> None:
    expected = "a padding(), documents() or ragged() mask"
    if sequences is None:
        if kind.is_padding():
            raise ValueError(f"mask type '{kind.value}' needs sequences; expected {expected}.")
    elif not isinstance(sequences, Mask):
        raise TypeError(f"sequences is a {type(sequences).__name__}; expected {expected}.")
    elif not names_in(sequences) <= _SEQUENCE_NODES:
        raise ValueError(f"sequences is {sequences}; expected {expected}.")
