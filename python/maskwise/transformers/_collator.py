"""Packs tokenized examples end to end into rows."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .._base.options import read_integer

NO_LABEL = -100

TooLong: TypeAlias = Literal["split", "truncate", "error"]
Document: TypeAlias = dict[str, NDArray[Any]]

# Their models keep the position at the padding id for padding, and count on from there.
_COUNT_AFTER_PADDING = ("Camembert", "Esm", "Longformer", "MPNet", "Roberta", "XLMRoberta")
_PER_TOKEN = ("input_ids", "labels", "token_type_ids")
# Trainers leave a token out of the loss where one of these is 0.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
# A tokenizer's notes on the text, which no model takes.
_NOTES = ("special_tokens_mask", "offset_mapping", "word_ids", "length")


class PackingCollator:
    """Packs a batch of examples into as few rows as it can, for `Trainer` or a `DataLoader`.

    An example is a mapping with ``input_ids``, and perhaps ``labels``, ``token_type_ids`` and an
    ``attention_mask``, whose padding is dropped. A token has no label where ``completion_mask``,
    ``assistant_masks`` or ``loss_mask`` is 0. Other numbers for each token are refused.

    The batch has the first three, ``position_ids`` that restart at each example, and if it has
    padding, ``seq_idx``, which is -1 there. Only a model on maskwise keeps examples apart.

    Args:
        tokenizer: Gives the padding token, and the defaults of `causal` and `first_position`.
        max_length: The most tokens in a row. Rows are padded to the longest of the batch.
        too_long: A longer example is ``"split"`` into several, or cut short (``"truncate"``), or
            is an ``"error"``. By default it is split, with one warning.
        causal: Whether each token predicts the next. If so, labels default to ``input_ids``, and
            an example's first label, which its neighbour would predict, is dropped. It is true
            unless the tokenizer has both a CLS and a mask token.
        first_position: The position of an example's first token: 0, or for the tokenizers of
            RoBERTa and its kin, the padding id plus 1.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        *,
        too_long: TooLong | None = None,
        causal: bool | None = None,
        first_position: int | None = None,
    ) -> None:
        if not hasattr(tokenizer, "pad_token_id"):
            raise TypeError(
                f"PackingCollator: tokenizer is a {type(tokenizer).__name__}; expected a "
                "Transformers tokenizer. For a processor, pass its .tokenizer."
            )
        if too_long is not None and too_long not in get_args(TooLong):
            raise ValueError(
                f"PackingCollator: too_long is {too_long!r}; expected one of {get_args(TooLong)}."
            )
        # Padding is never seen and never predicted, so without a token of its own any will do.
        self._padding_id: int = tokenizer.pad_token_id or 0
        if first_position is None:
            family = type(tokenizer).__name__.partition("Tokenizer")[0]
            first_position = self._padding_id + 1 if family in _COUNT_AFTER_PADDING else 0
        if causal is None:
            causal = any(getattr(tokenizer, f"{x}_token_id", None) is None for x in ("cls", "mask"))
        self._max_length = _at_least(max_length, 1, "max_length")
        self._first_position = _at_least(first_position, 0, "first_position")
        self._too_long = too_long
        self._causal = causal

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        read = [_read(x, number, self._causal) for number, x in enumerate(examples)]
        _refuse_lost_fields(examples)
        given = [[x for x in (*_PER_TOKEN, "label") if y.get(x) is not None] for y in examples]
        for number, names in enumerate(given):
            if len(names) != len(given[0]) or read[number].keys() != read[0].keys():
                raise ValueError(
                    f"PackingCollator: example {number} has {names}, but example 0 has "
                    f"{given[0]}; expected the same fields in all."
                )
        documents = [
            part for number, whole in enumerate(read) for part in self._fitted(whole, number)
        ]
        if not documents:
            raise ValueError("PackingCollator: the batch has no tokens; expected at least one.")
        lengths = [len(document["input_ids"]) for document in documents]
        rows = _assign_rows(lengths, self._max_length)
        shape = (len(rows), max(sum(lengths[number] for number in row) for row in rows))
        # Each padding token restarts the positions, so it is a document that sees only itself.
        fill = {"input_ids": self._padding_id, "labels": NO_LABEL, "token_type_ids": 0}
        batch = {name: np.full(shape, fill[name], np.int64) for name in documents[0]}
        positions = np.zeros(shape, np.int64)
        numbers = np.full(shape, -1, np.int64)
        for index, row in enumerate(rows):
            for name, array in batch.items():
                values = np.concatenate([documents[number][name] for number in row])
                array[index, : len(values)] = values
            places = np.concatenate([np.arange(lengths[number]) for number in row])
            positions[index, : len(places)] = places
            numbers[index, : len(places)] = np.cumsum(places == 0) - 1
        batch["position_ids"] = positions + self._first_position
        # An `attention_mask` would stop other attention from seeing the packing at all.
        if sum(lengths) < numbers.size:
            batch["seq_idx"] = numbers
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def _fitted(self, whole: Document, number: int) -> Iterator[Document]:
        """The parts of an example that fit a row, with the labels to train on."""
        length = len(whole["input_ids"])
        if length > self._max_length:
            self._meet_long_example(length, number)
        end = min(length, self._max_length) if self._too_long == "truncate" else length
        for start in range(0, end, self._max_length):
            part = {name: x[start : start + self._max_length] for name, x in whole.items()}
            if self._causal:
                part["labels"] = np.append(NO_LABEL, part["labels"][1:])
            yield part

    def _meet_long_example(self, length: int, number: int) -> None:
        found = f"PackingCollator: example {number} has {length} tokens, but max_length is "
        found += f"{self._max_length}."
        if self._too_long == "error":
            raise ValueError(f'{found} Shorten it, or pass too_long="split" or "truncate".')
        if self._too_long is None:
            warnings.warn(
                f"{found} Such examples are split into parts that don't see each other. To choose, "
                'pass too_long="split", "truncate" or "error".',
                stacklevel=4,
            )
            self._too_long = "split"


def _read(example: Mapping[str, Any], number: int, is_causal: bool) -> Document:
    """The example's fields as arrays, without its padding, and with the labels that count."""
    if not isinstance(example, Mapping) or "input_ids" not in example:
        found = f"has {list(example)}" if isinstance(example, Mapping) else "is no mapping"
        raise TypeError(
            f"PackingCollator: example {number} {found}; expected a mapping with input_ids, as a "
            "tokenizer returns for one text."
        )
    fields = {}
    for name in (*_PER_TOKEN, "attention_mask", "label", *_LOSS_MASKS):
        if example.get(name) is None:
            continue
        array = fields[name] = np.asarray(example[name])
        if array.ndim == 2 and len(array) == 1:  # As from return_tensors="pt".
            array = fields[name] = array[0]
        is_integer = array.dtype.kind in "iub" or array.size == 0 or name in _LOSS_MASKS
        if array.ndim != 1 or array.shape != fields["input_ids"].shape or not is_integer:
            raise ValueError(
                f"PackingCollator: {name} of example {number} has shape {array.shape} and dtype "
                f"{array.dtype}; expected one integer for each token. Examples that have one "
                "label, or a target text, can't share a row."
            )
    if "label" in fields:
        fields.setdefault("labels", fields.pop("label"))
    if is_causal:
        fields.setdefault("labels", fields["input_ids"])
    for name in filter(fields.__contains__, _LOSS_MASKS):
        counts = fields.pop(name)
        if "labels" not in fields or not np.isin(counts, (0, 1)).all():
            raise ValueError(
                f"PackingCollator: {name} of example {number} can't be honoured; expected only 0 "
                "and 1, and labels to apply them to."
            )
        fields["labels"] = np.where(counts, fields["labels"].astype(np.int64), NO_LABEL)
    mask = fields.pop("attention_mask", np.ones(len(fields["input_ids"])))
    real = mask != 0
    positions = example.get("position_ids")
    steps = () if positions is None else np.diff(np.asarray(positions).reshape(-1)[real])
    for name, is_several in (
        ("attention_mask", len(np.unique(mask[real])) > 1),
        ("position_ids", np.not_equal(steps, 1).any()),
        ("seq_lengths", np.size(example.get("seq_lengths", ())) > 1),
    ):
        if is_several:
            raise ValueError(
                f"PackingCollator: by its {name}, example {number} is not one plain sequence, and "
                "that would be lost. Give each document as an example."
            )
    return {name: array[real] for name, array in fields.items()}


def _refuse_lost_fields(examples: Sequence[Mapping[str, Any]]) -> None:
    known = (*_PER_TOKEN, *_LOSS_MASKS, *_NOTES, "attention_mask", "label", "position_ids")
    for name in examples[0].keys() - known if examples else ():
        sized = [(x.get(name), np.shape(x["input_ids"])[-1]) for x in examples]
        found = [_is_per_token(value, length) for value, length in sized if length > 1]
        if found and all(found):
            raise ValueError(
                f"PackingCollator: {name} has numbers for each token, which the batch would lose. "
                "If the model and its loss don't need them, remove that field."
            )


def _is_per_token(value: Any, length: int) -> bool:
    """By its first item, since other fields may be ragged, or text."""
    while isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        if len(value) == length:
            return not isinstance(value[0], str | bytes | Mapping)
        value = value[0] if len(value) == 1 else None
    return False


def _assign_rows(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The documents of each row, in their own order.

    Longest first, each goes to the row that it fits most tightly. That settles the number of
    rows; the narrowest capacity that needs no more of them is then found by bisection.
    """
    rows = _best_fit(lengths, capacity)
    too_narrow = max(*lengths, -(-sum(lengths) // len(rows))) - 1
    while capacity - too_narrow > 1:
        middle = (too_narrow + capacity) // 2
        narrower = _best_fit(lengths, middle)
        if len(narrower) <= len(rows):
            rows, capacity = narrower, middle
        else:
            too_narrow = middle
    return sorted(map(sorted, rows))


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # Each row's free space and index, in rising order.
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        place = bisect.bisect_left(gaps, (lengths[number], 0))
        if place == len(gaps):
            gaps.append((capacity, len(rows)))
            rows.append([])
        space, index = gaps.pop(place)
        rows[index].append(number)
        bisect.insort(gaps, (space - lengths[number], index))
    return rows


def _at_least(value: int, least: int, name: str) -> int:
    value = read_integer(value, f"PackingCollator: {name}")
    if value < least:
        raise ValueError(f"PackingCollator: {name} is {value}; expected {least} or more.")
    return value
