"""Finds the documents of packed rows, as ids that start at 0 in each row and rise along it."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base import torch_private
from ..torch._mode import is_eager

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")


def find_documents(
    arguments: Mapping[str, Any], batch: int, length: int, *, is_enabled: bool = True
) -> Tensor | None:
    """``[batch, length]`` ids from a model's arguments, or None if they describe no packing.

    A graph can't look at values, so there each row may well turn out to be one document.
    """
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    offsets = [arguments[name] for name in _OFFSETS if arguments.get(name) is not None]
    if offsets:
        _check_same(offsets[0], offsets[-1])
        return from_offsets(offsets[0], batch, length, real_tokens(mask, batch, length))
    if length < 2 or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        return None  # A mask given pair by pair is the whole truth: its positions may form a tree.
    if arguments.get("seq_idx") is not None:
        return _from_numbers(torch.as_tensor(arguments["seq_idx"]), batch, length)
    numbered = None if mask is None else _from_mask(mask, batch, length, positions is not None)
    ids = _from_positions(positions, mask, batch, length)
    if ids is not None and is_readable(ids) and not ids.any():
        ids = None
    if ids is None or mask is None:
        return numbered if ids is None else ids
    if is_enabled:
        return ids if numbered is None else ids + numbered.to(ids.device)
    if numbered is None and is_readable(ids):
        warnings.warn(
            "maskwise: position_ids restart, but beside an attention_mask Transformers reads each "
            "row as one text. If they are documents, pass seq_idx or no mask, or call enable().",
            stacklevel=2,
        )
    return numbered


def real_tokens(mask: object, batch: int, length: int) -> Tensor | None:
    """Bool, ``[batch, length]``, if `mask` says which are padding. It may cover cached ones too."""
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return None
    fits = mask.shape[0] in (1, batch) and mask.shape[1] >= length
    return mask[:, mask.shape[1] - length :].bool().expand(batch, length) if fits else None


def from_offsets(offsets: Any, batch: int, length: int, real: Tensor | None = None) -> Tensor:
    """The offsets run through the real tokens, or the rows end to end, or each row alike."""
    offsets = torch.as_tensor(offsets)
    if offsets.ndim != 1 or len(offsets) < 2 or offsets.is_floating_point():
        raise ValueError(
            f"cu_seq_lens_q has shape {tuple(offsets.shape)} and dtype {offsets.dtype}; expected "
            "one axis of integers: 0, and then where each document ends."
        )
    if is_readable(offsets):
        _check_offsets(offsets, batch, length, real)
    index = torch.arange(batch * length, device=offsets.device).view(batch, length)
    index = torch.where(offsets[-1] <= length, index % length, index)
    if real is not None:
        counted = real.to(offsets.device).flatten().cumsum(0).view(batch, length)
        index = torch.where(offsets[-1] == counted[-1, -1], counted - 1, index)
    numbers = torch.searchsorted(offsets.long().contiguous(), index, right=True)
    return _count(numbers[:, 1:] != numbers[:, :-1])


def places_in_documents(ids: Tensor, real: Tensor | None = None) -> Tensor:
    """For each token, how many real ones come before it in its document."""
    counts = torch.ones_like(ids) if real is None else real.to(ids)
    before = counts.cumsum(1) - counts
    return (before - torch.where(ids != ids.roll(1, 1), before, 0).cummax(1).values) * counts


def is_readable(values: Tensor) -> bool:
    """Reading waits for a GPU, so it is done once for a model, and never for a layer."""
    is_captured = values.is_cuda and torch.cuda.is_current_stream_capturing()
    return is_eager() and not (values.is_meta or is_captured)


def refuse_if(is_wrong: Tensor, message: str) -> None:
    """In a graph the check runs with it, and raises `RuntimeError`."""
    if is_readable(is_wrong):
        if is_wrong.any():
            raise ValueError(message)
    elif not torch_private.is_tracing():  # ONNX's older exporter has no such operator.
        while not is_dynamo_compiling() and torch_private.is_transformed(is_wrong):
            is_wrong = torch_private.unwrap(is_wrong)  # `vmap` has no rule for it.
        torch_private.assert_async(~is_wrong.bool().any(), message)


def _from_numbers(numbers: Tensor, batch: int, length: int) -> Tensor | None:
    starts = numbers[..., 1:] != numbers[..., :-1]
    if numbers.shape in ((batch, length), (1, length), (length,)):
        return _count(starts.expand(batch, length - 1))
    refuse_if(starts, "maskwise: seq_idx doesn't have the shape of the tokens, [batch, length].")
    return None


def _from_mask(mask: Tensor, batch: int, length: int, has_positions: bool) -> Tensor | None:
    """Some collators number the documents in the mask: 1, 1, 2, 3, 3, and 0 for padding."""
    if (
        mask.dtype == torch.bool
        or mask.shape[1] < length
        or len(mask) not in (1, batch)
        or not batch
    ):
        return None
    if is_readable(mask) and mask.max().item() <= 1:
        return None
    cause = "maskwise: attention_mask numbers its documents, but"
    is_numbered = (mask >= 1) & (mask != mask.amax(1, keepdim=True))
    if is_readable(mask):
        if not is_numbered.any():
            return None
    elif not has_positions:
        if not (is_dynamo_compiling() and torch_private.are_transforms_active()):
            refuse_if(is_numbered, f"{cause} in a graph that needs position_ids too.")
        return None
    if mask.shape[1] > length:
        refuse_if(is_numbered, f"{cause} a cache doesn't remember their boundaries.")
        return None
    rises, falls, _ = _steps(mask, mask != 0)
    refuse_if(falls, f"{cause} the numbers fall; expected them to rise along a row.")
    return _count(rises > 0).expand(batch, length)


def _from_positions(positions: Any, mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    """A document starts where the position falls, or stays at the row's lowest.

    Padding is passed over, whatever its positions.
    """
    if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # The text's own, ahead of the three axes of multimodal RoPE.
    if not isinstance(positions, Tensor) or positions.numel() == 0:
        return None
    if positions.shape not in ((batch, length), (1, length), (length,)):
        return None
    if is_readable(positions) and (positions[..., 1:] > positions[..., :-1]).all():
        return None
    positions, real = positions.expand(batch, length), real_tokens(mask, batch, length)
    counted = torch.ones_like(positions).bool() if real is None else real.to(positions.device)
    rises, falls, stays = _steps(positions, counted)
    lowest = torch.where(counted, positions, positions.max()).amin(1, keepdim=True)
    is_above = positions[:, 1:] != lowest
    # Positions may also be shared by neighbours, or shuffled, or all alike, in one sequence.
    is_shared = (stays & is_above).any(1, keepdim=True)
    is_shuffled = (falls & is_above).any(1, keepdim=True) & (rises > 1).any(1, keepdim=True)
    starts = (falls | (stays & ~is_shared)) & ~is_shuffled
    return _count(starts if real is None else starts & (rises > 0).any())


def _steps(values: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From the real token before each: by how much the value rises, if it falls, if it stays."""
    index = torch.arange(values.shape[1], device=values.device)
    last_real = torch.where(real, index, -1).cummax(1).values[:, :-1]
    previous, current = values.gather(1, last_real.clamp(min=0)), values[:, 1:]
    follows = real[:, 1:] & (last_real >= 0)
    rises = (current - previous) * (follows & (current > previous))
    return rises, follows & (current < previous), follows & (current == previous)


def _check_same(offsets: Any, key_offsets: Any) -> None:
    if key_offsets is offsets:
        return
    first, second = torch.as_tensor(offsets), torch.as_tensor(key_offsets)
    if is_readable(first) and is_readable(second) and first.tolist() != second.tolist():
        raise ValueError(
            f"cu_seq_lens_k is {second}, but cu_seq_lens_q is {first}; expected the same offsets, "
            "since a row attends to itself. Cached tokens count as part of its first document."
        )


def _check_offsets(offsets: Tensor, batch: int, length: int, real: Tensor | None) -> None:
    values = offsets.tolist()
    fits = values[-1] <= length if batch == 1 else values[-1] in (length, batch * length)
    fits = fits or (real is not None and values[-1] == int(real.sum()))
    if values[0] != 0 or not fits or values != sorted(values):
        raise ValueError(
            f"cu_seq_lens_q is {offsets}, for {batch} x {length} tokens; expected offsets that "
            f"start at 0, never fall, and end at {batch * length} or at the number of real tokens."
        )


def _count(starts: Tensor) -> Tensor:
    """`starts` marks, from each row's second token on, those that begin a document."""
    return torch.nn.functional.pad(starts.cumsum(1), (1, 0))
