"""Finds the documents of packed rows, as ids that start at 0 in each row and rise along it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..torch._mode import is_eager


def find_documents(arguments: Mapping[str, Any], batch: int, length: int) -> Tensor | None:
    """``[batch, length]`` ids from a model's arguments, or None if they can't describe a packing.

    It reads no values on an accelerator, so each row may well turn out to be one document.
    """
    offsets, numbers = arguments.get("cu_seq_lens_q"), arguments.get("seq_idx")
    if offsets is not None:
        _check_same(offsets, arguments.get("cu_seq_lens_k"))
        return from_offsets(offsets, batch, length)
    padding = arguments.get("attention_mask")
    if padding is not None and not (isinstance(padding, Tensor) and padding.ndim == 2):
        return None  # A mask given pair by pair is the whole truth: its positions may form a tree.
    if isinstance(numbers, Tensor) and numbers.shape == (batch, length):
        return _count(numbers[:, 1:] != numbers[:, :-1])
    return from_positions(arguments.get("position_ids"), padding, batch, length)


def from_positions(
    positions: Any, padding: Tensor | None, batch: int, length: int
) -> Tensor | None:
    """A document starts where the position falls, or stays at the row's lowest.

    Padding is passed over, whatever its positions. `padding` may cover cached tokens too.
    """
    if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # The text's own, ahead of the three axes of multimodal RoPE.
    if not isinstance(positions, Tensor) or length < 2:
        return None
    if positions.ndim > 2 or positions.shape[-1] != length or positions.numel() > batch * length:
        return None
    positions = positions.expand(batch, length)
    if padding is None or padding.shape[0] != batch or padding.shape[1] < length:
        real = torch.ones_like(positions, dtype=torch.bool)
    else:
        real = padding[:, -length:].to(positions.device, torch.bool)
    index = torch.arange(length, device=positions.device)
    last_real = torch.where(real, index, -1).cummax(1).values[:, :-1]
    previous, current = positions.gather(1, last_real.clamp(min=0)), positions[:, 1:]
    lowest = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
    return _count(real[:, 1:] & (last_real >= 0) & ((current < previous) | (current == lowest)))


def from_offsets(offsets: Any, batch: int, length: int) -> Tensor:
    """The offsets run through the rows laid end to end, or through one row that all are like."""
    offsets = torch.as_tensor(offsets)
    if offsets.ndim != 1 or len(offsets) < 2 or offsets.is_floating_point():
        raise ValueError(
            f"cu_seq_lens_q has shape {tuple(offsets.shape)} and dtype {offsets.dtype}; expected "
            "one axis of integers: 0, and then where each document ends."
        )
    if _is_readable(offsets):
        _check_offsets(offsets, batch, length)
    index = torch.arange(batch * length, device=offsets.device).view(batch, length)
    index = torch.where(offsets[-1] <= length, index % length, index)
    numbers = torch.searchsorted(offsets.long().contiguous(), index, right=True)
    return _count(numbers[:, 1:] != numbers[:, :-1])


def places_in_documents(ids: Tensor) -> Tensor:
    """For each token, how many come before it in its document."""
    index = torch.arange(ids.shape[1], device=ids.device)
    return index - torch.where(ids != ids.roll(1, 1), index, 0).cummax(1).values


def is_packed(ids: Tensor | None) -> bool:
    """Waits for the device, so it is asked only on the way to an error or a warning."""
    return ids is not None and bool(ids.any())


def _is_readable(values: Tensor) -> bool:
    return values.is_cpu and is_eager()


def _check_same(offsets: Any, key_offsets: Any) -> None:
    if key_offsets is None or key_offsets is offsets:
        return
    first, second = torch.as_tensor(offsets), torch.as_tensor(key_offsets)
    if _is_readable(first) and _is_readable(second) and first.tolist() != second.tolist():
        raise ValueError(
            f"cu_seq_lens_k is {second}, but cu_seq_lens_q is {first}; expected the same offsets, "
            "since a row attends to itself. Cached tokens count as part of its first document."
        )


def _check_offsets(offsets: Tensor, batch: int, length: int) -> None:
    first, last = int(offsets[0]), int(offsets[-1])
    fits = last <= length if batch == 1 else last in (length, batch * length)
    if first != 0 or not fits or bool((offsets.diff() < 0).any()):
        raise ValueError(
            f"cu_seq_lens_q is {offsets}, for {batch} x {length} tokens; expected offsets that "
            f"start at 0, never fall, and end at {batch * length}."
        )


def _count(starts: Tensor) -> Tensor:
    """`starts` marks, from each row's second token on, those that begin a document."""
    return torch.nn.functional.pad(starts.cumsum(1), (1, 0))
