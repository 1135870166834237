"""What the layers of one call need to know of its tokens: which are real, and which see which."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ... import Mask, dense, documents
from .._internals import read_mask_function
from .._layer_mask import LayerMask
from ._readers import Reads
from ._stock import UnservedError

# A float entry this far below its row's largest hides its pair, as it does in `attention`.
_HIDING = -8192


class Rotary(NamedTuple):
    sines: Tensor
    """``[B, L, head size / 2]``, as is `cosines`."""
    cosines: Tensor
    turns_values: bool
    pairs_halves: bool


class Reach(NamedTuple):
    """How far a kind of layer sees on each side, and how it tells positions."""

    left: int | None = None
    right: int | None = None
    rotary: Rotary | None = None


@dataclass
class Batch:
    real: Tensor | None = None
    """Bool, ``[B, L]``: the tokens to compute."""
    keys: Tensor | None = None
    """Those of them that are seen, if some are padding."""
    ids: Tensor | None = None
    """``[B, L]``, for documents that follow each other in a row."""
    pairs: Tensor | None = None
    """A mask that is more than padding. It broadcasts to ``[B, H, L, L]``, as does `bias`."""
    bias: Tensor | None = None
    table: Tensor | None = None
    """That of a relative bias."""
    lookups: Sequence[Tensor] = ()
    """The ids of words, token types and positions, if the library makes the embeddings."""
    kinds: Sequence[str] = ()
    """Of each layer, if they differ."""
    reaches: dict[str | None, Reach] = field(default_factory=lambda: {None: Reach()})

    def kind_of(self, index: int) -> str | None:
        return self.kinds[index] if self.kinds else None

    def mask(self, ids: Tensor | None) -> Mask | None:
        pairs = self.pairs if self.keys is None else self.keys[:, None, None]
        if ids is None:
            return None if pairs is None else dense(pairs)
        return documents(ids) if pairs is None else documents(ids) & dense(pairs)

    @property
    def needs_gradient(self) -> bool:
        arrays = [self.pairs, self.bias, self.table]
        arrays += [x for reach in self.reaches.values() for x in (reach.rotary or ())[:2]]
        return any(array is not None and array.requires_grad for array in arrays)


def read_mask(mask: object, hidden: Tensor, reads: Reads | None) -> Batch:
    """Takes what a model gives its layers. With no `reads`, it doesn't look for padding."""
    batch, length, _ = hidden.shape
    if isinstance(mask, LayerMask):
        is_padding = read_mask_function(mask.request.function)[0] == "bidirectional_mask_function"
        mask = mask.request.padding if is_padding else mask.as_tensor()
    if mask is None:
        return Batch()
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        raise UnservedError(f"its attention mask is a {type(mask).__name__} of an unknown form")
    if mask.ndim == 2:
        if mask.is_cpu and reads is not None and mask.shape == (batch, length) and mask.all():
            return Batch()
        mask = mask[:, None, None].bool()
    if mask.shape[0] not in (1, batch) or mask.shape[2] not in (1, length):
        raise _misfit(mask, hidden)
    if mask.shape[3] != length:
        raise _misfit(mask, hidden)
    if mask.device != hidden.device:
        mask = mask.to(hidden.device)
    real = None if reads is None else _as_padding(mask)
    if real is None:
        return Batch(pairs=mask)
    if reads is Reads.ALL:  # As in eager attention, a row of padding alone attends evenly.
        lowest = torch.finfo(hidden.dtype).min
        return Batch(pairs=torch.where(real[:, None, None], hidden.new_zeros(()), lowest))
    real = real.expand(batch, length)
    if reads is Reads.NONE or all(real[:, 0].tolist()):
        return Batch(real)
    first = real.any(1, keepdim=True)
    if torch.equal(first, real[:, :1]):
        return Batch(real)
    return Batch(torch.cat([first, real[:, 1:]], 1), keys=real)


def _as_padding(mask: Tensor) -> Tensor | None:
    """The real tokens, if the mask does no more than hide the others from every query."""
    if mask.requires_grad or mask.numel() == 0:
        return None
    keys = mask[:, 0, 0]
    if keys.numel() < mask.numel() and not torch.equal(mask, keys[:, None, None].expand_as(mask)):
        return None
    if not mask.is_floating_point():
        return keys.bool()
    real = keys == 0
    return real if bool((real | (keys <= _HIDING)).all()) else None


def _misfit(mask: Tensor, hidden: Tensor) -> ValueError:
    batch, length, _ = hidden.shape
    return ValueError(
        f"attention_mask is for {mask.shape[0]} rows of {mask.shape[3]} tokens, but the input has "
        f"{batch} of {length}; expected shape ({batch}, {length}), or one that broadcasts to "
        f"({batch}, heads, {length}, {length})."
    )
