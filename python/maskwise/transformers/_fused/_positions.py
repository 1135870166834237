"""What a call's layers know of positions: windows, causality, rotation and biases."""

from typing import Any

import torch
from torch import Tensor

from .._forward import Forward
from .._internals import has_plain_windows
from ._batch import Batch, Reach, Rotary
from ._families import follow, source_of
from ._layers import Stack
from ._readers import Reads
from ._stock import UnservedError


def can_state_windows(forward: Forward, reads: Reads) -> bool:
    """Whether counting real tokens gives the model's masks. If not, it has to build them."""
    mask = forward.arguments.get("attention_mask")
    is_bidirectional = getattr(forward.config, "use_bidirectional_attention", False)
    if is_bidirectional and not has_plain_windows(source_of(type(forward.model)).__module__):
        return False
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return mask is None
    real = mask.bool()
    if real.all():
        return True
    if reads is Reads.ALL or _has_holes(real):
        return False
    return reads is Reads.NONE or torch.equal(real[:, 0], real.any(1))


def read_positions(batch: Batch, stack: Stack, hidden: Tensor, args: Any, kwargs: Any) -> None:
    """Takes a layer's arguments."""
    rows, length, _ = hidden.shape
    positions = stack.family.positions
    if positions == "bias":
        _add_relative(batch, args[2], length)
    elif positions == "own bias":
        if hidden.dtype is torch.float16:
            raise UnservedError("in float16 its layers clamp their states, and mix in float32")
        attention = follow(stack.layers[0].module, stack.family.parts.heads.rpartition(".")[0])
        size = max(min(length, attention.relative_attention_max_distance + 1), 1)
        _add_relative(batch, attention.compute_bias(size, size, hidden.device), length)
    elif positions == "rotary":
        sines, cosines = args[2][0].expand(rows, -1, -1).chunk(2, -1)
        turns_values = follow(stack.layers[0].module, "attention.self.rotary_value")
        batch.reaches = {None: Reach(rotary=Rotary(sines, cosines, turns_values, False))}
    elif positions == "rotary halves":
        batch.reaches = {None: Reach(rotary=_halves(kwargs["position_embeddings"], rows))}


def state_windows(batch: Batch, forward: Forward, hidden: Tensor, is_causal: bool) -> None:
    """Gives each kind of layer its reach, where `batch` has the first layer's rotation."""
    config, rotary_module = forward.model.config, forward.model.rotary_emb
    first = batch.reaches.pop(None).rotary
    batch.kinds = config.layer_types
    for kind in dict.fromkeys(batch.kinds):
        rotary = first
        if kind != batch.kinds[0] and hasattr(rotary_module, "layer_types"):
            ids = forward.arguments.get("position_ids")
            ids = torch.arange(hidden.shape[1], device=hidden.device)[None] if ids is None else ids
            rotary = _halves(rotary_module(hidden, ids, kind), len(hidden))
        size = config.sliding_window if kind == "sliding_attention" else None
        left = size - 1 if size and is_causal else size
        batch.reaches[kind] = Reach(left, 0 if is_causal else size, rotary)


def _add_relative(batch: Batch, square: Tensor, length: int) -> None:
    """`square` is the bias of the first tokens, among which is every distance that has its own."""
    table = torch.cat([square[0, :, 1:, 0].flip(1), square[0, :, 0]], 1)
    if batch.real is None or not _has_holes(batch.real):
        batch.table = table
        return
    places, reach = torch.arange(length, device=table.device), table.shape[1] // 2
    batch.bias = table[:, (places - places[:, None]).clamp(-reach, reach) + reach]


def _has_holes(real: Tensor) -> bool:
    """The model counts those in a distance, and our masks and biases don't."""
    return bool(((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any())


def _halves(embeddings: tuple[Tensor, Tensor], rows: int) -> Rotary:
    cosines, sines = (x[..., : x.shape[-1] // 2].expand(rows, -1, -1) for x in embeddings)
    return Rotary(sines, cosines, False, True)
