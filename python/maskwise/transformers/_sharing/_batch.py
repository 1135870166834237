"""Reads a call's rows on the host, and decides which of their slots are computed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._forward import Forward, UnsharedError
from .._layer_mask import LayerMask
from ._positions import own_positions, reads_largest_position, reads_only_distances
from ._trie import Integers, Trie, merge_rows


class Batch:
    """Padding at a row's ends is left out. A hole stays as a hidden key, since windows count it."""

    def __init__(self, forward: Forward, fills_cache: bool) -> None:
        model, arguments = forward.model, forward.arguments
        self._model = model
        self.ids = ids = _on_host(arguments["input_ids"])
        mask = arguments.get("attention_mask")
        self.prepared = mask if isinstance(mask, LayerMask | dict) else None
        """For a static cache, `generate` makes the masks: one, or one for each kind of layer."""
        self.real = real = _real_tokens(mask, ids.shape)
        self.types = _on_host(arguments.get("token_type_ids"), ids.shape)
        self._read = _read_by_head(forward.outer, ids) & ~real
        length, has_any = ids.shape[1], real.any(1)
        self._starts = np.where(has_any, real.argmax(1), length)
        needed = real | self._read
        self._ends = np.maximum(length - needed[:, ::-1].argmax(1), self._starts)

        self.positions = _on_host(arguments.get("position_ids"), ids.shape)
        self._counts_padding = self.positions is None and self._starts[has_any].any()
        if self.positions is None:
            self.positions = own_positions(model, ids, real)
            if self._counts_padding and not fills_cache and reads_only_distances(model):
                self.positions, self._counts_padding = self._from_starts(), False

    def merge(self) -> Trie:
        trie = self._merge(self.positions)
        alone = self._read & (trie.nodes < 0)  # Padding on the left, which sees nothing.
        if reads_largest_position(self._model) and (trie.nodes >= 0).any():
            slot = np.unravel_index(self.positions.argmax(), alone.shape)
            alone[slot] |= self.positions[slot] > self.positions[trie.nodes >= 0].max()
        return trie.with_roots(np.flatnonzero(alone))

    def advice(self, trie: Trie) -> str | None:
        """What to do, if left padding moves rows that begin alike to different positions."""
        if not self._counts_padding:
            return None
        if len(self._merge(self._from_starts()).slots) > 0.9 * len(trie.slots):
            return None
        cure = "use_cache=False, or " if reads_only_distances(self._model) else ""
        return (
            "left padding puts equal tokens at different positions. Pad on the right, or pass "
            f"{cure}position_ids that count from each row's first token"
        )

    def _from_starts(self) -> Integers:
        places: Integers = np.arange(self.ids.shape[1]) - self._starts[:, None]
        return places.clip(min=0)

    def _merge(self, positions: Integers) -> Trie:
        features = [self.ids, 2 * positions + self.real]
        features += [] if self.types is None else [self.types]
        return merge_rows(features, self._starts, self._ends)


def _on_host(values: Tensor | None, shape: tuple[int, ...] | None = None) -> Any:
    if values is None:
        return None
    return np.broadcast_to(values.long().numpy(force=True), shape or values.shape)


def _real_tokens(mask: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    if masks and all(isinstance(x, LayerMask) and x.is_as_asked for x in masks):
        padding = masks[0].request.padding
        mask = None if padding is None else padding[:, : shape[1]]
    if mask is None:
        return np.ones(shape, np.bool_)
    if not isinstance(mask, Tensor) or mask.shape not in (shape, (1, shape[1])):
        raise UnsharedError("its attention_mask is not one number for each token")
    return np.broadcast_to(mask.bool().numpy(force=True), shape)


def _read_by_head(head: Forward | None, ids: Integers) -> NDArray[np.bool_]:
    """The slots whose states reach a loss or a score, whether or not they are padding."""
    read = np.zeros(ids.shape, np.bool_)
    if head is None:
        return read
    for name in ("labels", "shift_labels"):
        labels = head.arguments.get(name)
        if isinstance(labels, Tensor) and labels.shape == ids.shape:
            counted = (labels != head.arguments.get("ignore_index", -100)).numpy(force=True)
            read |= counted
            if name == "labels":
                read[:, :-1] |= counted[:, 1:]
    if type(head.model).__name__.endswith("ForSequenceClassification"):
        # It reads the last token that is not its configuration's padding, whatever the mask says.
        is_token = ids != getattr(head.model.config.get_text_config(), "pad_token_id", None)
        read[np.arange(len(ids)), (np.arange(ids.shape[1]) * is_token).argmax(1)] = True
    return read
