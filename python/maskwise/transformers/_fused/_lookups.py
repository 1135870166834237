"""The ids by which the library makes the embeddings of BERT, or of RoBERTa and its kin."""

import torch
from torch import Tensor

from .._forward import Forward
from ._layers import Stack

_IDS = ("input_ids", "token_type_ids", "position_ids")
_UNDERSTOOD = frozenset((*_IDS, "attention_mask", "return_dict"))


def ids_of(forward: Forward, stack: Stack) -> list[Tensor] | None:
    """None unless the call has just those and a mask, and asks for the usual output."""
    embeddings, given = stack.embeddings, forward.arguments
    if embeddings is None or forward.ids is not None or not forward.option("return_dict"):
        return None
    if any(value is not None for name, value in given.items() if name not in _UNDERSTOOD):
        return None
    words, types, positions = found = list(map(given.get, _IDS))
    if words is None or not all(x is None or _are_ids(x) for x in found):
        return None
    buffers, length = embeddings._buffers, words.shape[1]
    if positions is None and stack.family.looks_up == "roberta":
        is_word = words != embeddings.padding_idx
        positions = is_word.cumsum(1) * is_word + embeddings.padding_idx
    elif positions is None and length <= buffers["position_ids"].shape[1]:
        positions = buffers["position_ids"][:, :length]
    if types is None and not buffers["token_type_ids"].any():
        types = buffers["token_type_ids"][:, :1]
    return None if types is None or positions is None else [words, types, positions]


def _are_ids(value: object) -> bool:
    is_plain = type(value) is Tensor and value.is_cpu and value.ndim == 2
    return is_plain and value.dtype in (torch.int64, torch.int32)  # type: ignore[attr-defined]
