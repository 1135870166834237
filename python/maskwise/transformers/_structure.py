"""Translates a mask function of Transformers, a tree of closures, into a `Mask`."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .. import Plan
from .._masks import Mask, causal, dense, documents, predicate, window
from ..torch._mode import is_eager
from ._arrays import to_array
from ._documents import places_in_documents
from ._forward import UnsharedError
from ._internals import MaskFunction, read_mask_function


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
    """``[B, queries or more]``, the documents of the call's tokens. The queries are the last."""
    given: Mask | Plan | None = None
    """The caller's own mask, which takes the place of all the above."""
    tree: Mask | None = None
    """If the tokens are a batch's distinct ones, the function is meant along each path of this."""
    config: object = None

    @property
    def is_stated(self) -> bool:
        """Whether the function alone, on plain indices, would give the wrong pairs."""
        return self.given is not None or self.tree is not None

    def query_positions(self) -> Tensor:
        return torch.arange(self.queries, device=self.device) + self.query_offset

    def key_positions(self) -> Tensor:
        return torch.arange(self.keys, device=self.device) + self.key_offset

    def query_ids(self, ids: Tensor) -> Tensor:
        return ids[:, ids.shape[1] - self.queries :]

    def key_ids(self, ids: Tensor) -> Tensor:
        """Cached keys continue into the first document. Slots past the last query are in none."""
        length = ids.shape[1]
        index = self.key_positions() - self.query_offset + length - self.queries
        return torch.where(index < length, ids[:, index.clamp(0, length - 1)], -1)

    @property
    def ends_together(self) -> bool:
        """The offset of a static cache is a tensor, which is never read."""
        return not isinstance(self.query_offset, Tensor) and (
            self.query_offset + self.queries == self.key_offset + self.keys
        )

    def to_array(self) -> Tensor:
        """``[B, 1, queries, keys]``, evaluated by Transformers on the device."""
        if self.is_stated and (stated := translate(self)) is not None:
            shape = (self.batch, self.queries, self.keys)
            return to_array(stated, shape, self.config).to(self.device)
        shown = masking_utils.sdpa_mask(
            batch_size=self.batch,
            q_length=self.queries,
            kv_length=self.keys,
            q_offset=self.query_offset,  # type: ignore[arg-type]
            cache_position=self.query_positions(),  # As the first releases of Transformers 5 ask.
            kv_offset=self.key_offset,
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.needs_vmap,
            device=self.device,
        )
        assert shown is not None
        if self.ids is not None:
            queries, keys = self.query_ids(self.ids), self.key_ids(self.ids)
            shown = shown & (queries[:, None, :, None] == keys[:, None, None, :])
        return shown if self.padding is None else shown & self.padding[:, None, None, :]


def translate(request: Request) -> Mask | Plan | None:
    """None if every query sees every key.

    Windows are aligned at the bottom right of a document, which needs no offset.
    """
    if request.given is not None:
        return request.given
    terms = _conjuncts(request.function)
    is_causal = any(form == "causal_mask_function" for form, _, _ in terms)
    if request.tree is not None and not _is_causal_window(request.function):
        raise UnsharedError("its attention is not plainly causal, with or without a window")
    ids = request.ids
    for form, held, _ in terms:
        if form == "packed_sequence_mask_function":
            ids = held[0] if ids is None else ids + held[0]  # Both only ever rise along a row.
    if ids is None and is_causal and not request.ends_together:
        ids = torch.zeros((1, request.queries), dtype=torch.int64, device=request.device)

    mask = None if ids is None else documents(request.query_ids(ids), request.key_ids(ids))
    mask = mask if request.tree is None else request.tree
    for form, held, function in terms:
        if form not in ("bidirectional_mask_function", "packed_sequence_mask_function"):
            is_aligned = is_causal or request.ends_together
            known = _structured(form, held, request, ids) if is_aligned else None
            part = _evaluated(function, request) if known is None else known
            mask = part if mask is None else mask & part
    if request.padding is not None:
        # Unlike `padding` and `documents`, an array leaves the counting of positions alone.
        real_keys = dense(request.padding[:, None, None, :])
        mask = real_keys if mask is None else mask & real_keys
    return mask


def plain_causality(request: Request) -> bool | None:
    """SDPA's ``is_causal``, if that says all that the mask does."""
    if request.ids is not None or request.padding is not None or request.is_stated:
        return None
    is_causal = False
    for form, held, _ in _conjuncts(request.function):
        if form != "bidirectional_mask_function" and not request.ends_together:
            return None
        if form == "causal_mask_function" and request.queries in (1, request.keys):
            is_causal = request.queries > 1
        elif form != "bidirectional_mask_function":
            is_window = form in ("sliding_window_overlay", "sliding_window_bidirectional_overlay")
            if not (is_window and is_eager() and request.keys <= held[0]):
                return None
    return is_causal


def _is_causal_window(function: MaskFunction) -> bool:
    """Whether it is causal, with at most a sliding window beside that."""
    forms = {form for form, _, _ in _conjuncts(function)}
    return forms - {"sliding_window_overlay"} == {"causal_mask_function"}


def _conjuncts(function: MaskFunction) -> list[tuple[str | None, list[Any], MaskFunction]]:
    """The terms joined by "and": each as we read it, and as it is called on plain indices."""
    form, held = read_mask_function(function)
    if form == "and_masks":
        return [term for part in held[0] for term in _conjuncts(part)]
    if form == "remap_positions_for_packed_sequence":
        # Inside a document, positions are indices less a constant, which no window notices.
        remap = masking_utils.remap_positions_for_packed_sequence
        return [(x, y, remap(inner, held[1])) for x, y, inner in _conjuncts(held[0])]
    return [(form, held, function)]


def _structured(
    form: str | None, held: list[Any], request: Request, ids: Tensor | None
) -> Mask | None:
    """None for a function that we don't know."""
    if form == "bidirectional_mask_function":
        return window(None, None)
    if form == "causal_mask_function":
        return causal("bottom_right")
    if form == "sliding_window_overlay" and held[0] > 0:
        return window(held[0] - 1, None, "bottom_right")
    if form == "sliding_window_bidirectional_overlay":
        return window(held[0], held[0], "bottom_right")
    if form == "chunked_overlay":
        return _chunks(held[0], held[1][:, None], request, ids)
    if form == "blockwise_overlay":
        return documents(held[0][:, request.query_positions()], held[0][:, request.key_positions()])
    if form in ("and_masks", "or_masks"):
        whole, join = None, Mask.__and__ if form == "and_masks" else Mask.__or__
        for part in held[0]:
            known = _structured(*read_mask_function(part), request, ids)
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
        queries = torch.where(request.query_ids(ids) > 0, request.query_ids(places), queries)
        keys = torch.where(request.key_ids(ids) > 0, request.key_ids(places), keys)
    return documents(queries // size, keys // size)


def _evaluated(function: MaskFunction, request: Request) -> Mask:
    def shows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        # Transformers builds one mask for all heads, as head 0.
        batch, query, key = (index.to(request.device) for index in (batch, query, key))
        first_head = torch.zeros((), dtype=torch.int64, device=request.device)
        return function(batch, first_head, query + request.query_offset, key + request.key_offset)

    warn(
        "maskwise can't read a part of this model's mask function, so it evaluates that for every "
        "pair of tokens. The result is right, but the time to plan grows as the length squared."
    )
    return predicate(shows)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn(message: str) -> None:
    """It also runs while Dynamo traces, and leaves nothing in the graph."""
    warnings.warn(message, stacklevel=2)
