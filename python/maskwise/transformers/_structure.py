"""Translates a mask function of Transformers, a tree of closures, into a `Mask`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import masking_utils

from .._masks import Mask, causal, dense, documents, predicate, window
from ._documents import places_in_documents

MaskFunction: TypeAlias = Callable[[Any, Any, Any, Any], Any]

# Each factory makes all its closures from one code object, which tells them apart.
_FACTORIES = (
    "and_masks",
    "or_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "blockwise_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)
_KINDS = {
    masking_utils.causal_mask_function.__code__: "causal",
    masking_utils.bidirectional_mask_function.__code__: "bidirectional",
    **{
        constant: name
        for name, factory in vars(masking_utils).items()
        if name in _FACTORIES
        for constant in factory.__code__.co_consts
        if getattr(constant, "co_argcount", None) == 4
    },
}


@dataclass(frozen=True)
class Request:
    """What a model asks of the mask hook. Offsets turn indices into absolute positions."""

    function: MaskFunction
    needs_vmap: bool
    padding: Tensor | None
    """``[B, keys]``, true at real keys."""
    batch: int
    queries: int
    keys: int
    query_offset: int | Tensor
    key_offset: int
    device: torch.device | str
    ids: Tensor | None
    """``[B, queries]``, the number of each query's document, where rows may be packed."""

    def query_positions(self) -> Tensor:
        return torch.arange(self.queries, device=self.device) + self.query_offset

    def key_positions(self) -> Tensor:
        return torch.arange(self.keys, device=self.device) + self.key_offset

    def key_ids(self, ids: Tensor) -> Tensor:
        """Cached keys continue into the first document. Slots past the last query are in none."""
        index = self.key_positions() - self.query_offset
        return torch.where(index < self.queries, ids[:, index.clamp(0, self.queries - 1)], -1)

    def to_array(self) -> Tensor:
        """``[B, 1, queries, keys]``, evaluated by Transformers on the device."""
        shown = masking_utils.sdpa_mask(
            batch_size=self.batch,
            q_length=self.queries,
            kv_length=self.keys,
            q_offset=self.query_offset,  # type: ignore[arg-type]
            kv_offset=self.key_offset,
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.needs_vmap,
            device=self.device,
        )
        assert shown is not None
        if self.ids is not None:
            shown = shown & (self.ids[:, None, :, None] == self.key_ids(self.ids)[:, None, None, :])
        return shown if self.padding is None else shown & self.padding[:, None, None, :]


def translate(request: Request) -> Mask | None:
    """None if every query sees every key.

    Windows are aligned at the bottom right of a document, which needs no offset: so the offset of
    a static cache, a tensor, is never read.
    """
    terms = _conjuncts(request.function)
    ends_together = not isinstance(request.query_offset, Tensor) and (
        request.query_offset + request.queries == request.key_offset + request.keys
    )
    is_causal = any(_kind(term) == "causal" for term, _ in terms)
    ids = request.ids
    for term, _ in terms:
        if _kind(term) == "packed_sequence_mask_function":
            found = _captured(term)["packed_sequence_mask"]
            ids = found if ids is None else ids + found  # Both only ever rise along a row.
    if ids is None and is_causal and not ends_together:
        ids = torch.zeros((1, request.queries), dtype=torch.int64, device=request.device)

    mask = None if ids is None else documents(ids, request.key_ids(ids))
    for term, original in terms:
        if _kind(term) not in ("bidirectional", "packed_sequence_mask_function"):
            known = _structured(term, request, ids) if ends_together or is_causal else None
            part = _evaluated(original, request) if known is None else known
            mask = part if mask is None else mask & part
    if request.padding is not None:
        # Unlike `padding` and `documents`, an array leaves the counting of positions alone.
        real_keys = dense(request.padding[:, None, None, :])
        mask = real_keys if mask is None else mask & real_keys
    return mask


def _conjuncts(function: MaskFunction) -> list[tuple[MaskFunction, MaskFunction]]:
    """The terms joined by "and": each as it is, and as it has to be called on plain indices."""
    kind = _kind(function)
    if kind == "and_masks":
        return [term for part in _captured(function)["mask_functions"] for term in _conjuncts(part)]
    if kind == "remap_positions_for_packed_sequence":
        # Inside a document, positions are indices less a constant, which no window notices.
        inner, positions = (_captured(function)[x] for x in ("mask_function", "position_ids"))
        remap = masking_utils.remap_positions_for_packed_sequence
        return [(term, remap(original, positions)) for term, original in _conjuncts(inner)]
    return [(function, function)]


def _structured(function: MaskFunction, request: Request, ids: Tensor | None) -> Mask | None:
    """None for a function that we don't know."""
    kind = _kind(function)
    if kind is None:
        return None
    held = _captured(function)
    if kind == "bidirectional":
        return window(None, None)
    if kind == "causal":
        return causal("bottom_right")
    if kind == "sliding_window_overlay" and held["sliding_window"] > 0:
        return window(held["sliding_window"] - 1, None, "bottom_right")
    if kind == "sliding_window_bidirectional_overlay":
        return window(held["sliding_window"], held["sliding_window"], "bottom_right")
    if kind == "chunked_overlay":
        return _chunks(held["chunk_size"], held["left_padding"][:, None], request, ids)
    if kind == "blockwise_overlay":
        blocks = held["block_sequence_ids"]
        return documents(blocks[:, request.query_positions()], blocks[:, request.key_positions()])
    if kind in ("and_masks", "or_masks"):
        whole, join = None, Mask.__and__ if kind == "and_masks" else Mask.__or__
        for part in held["mask_functions"]:
            known = _structured(part, request, ids)
            if known is None:
                return None
            whole = known if whole is None else join(whole, known)
        return whole
    return None


def _chunks(size: int, left_padding: Tensor, request: Request, ids: Tensor | None) -> Mask:
    """Chunks are counted from a row's first real token, and anew in each later document."""
    queries = request.query_positions() - left_padding
    keys = request.key_positions() - left_padding
    if ids is not None:
        places = places_in_documents(ids)
        queries = torch.where(ids > 0, places, queries)
        keys = torch.where(request.key_ids(ids) > 0, request.key_ids(places), keys)
    return documents(queries // size, keys // size)


def _evaluated(function: MaskFunction, request: Request) -> Mask:
    def shows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        # Transformers builds one mask for all heads, as head 0.
        batch, query, key = (index.to(request.device) for index in (batch, query, key))
        first_head = torch.zeros((), dtype=torch.int64, device=request.device)
        return function(batch, first_head, query + request.query_offset, key + request.key_offset)

    return predicate(shows)


def _kind(function: MaskFunction) -> str | None:
    return _KINDS.get(getattr(function, "__code__", None))


def _captured(function: MaskFunction) -> dict[str, Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, cells, strict=True))
