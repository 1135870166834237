"""A batch's real tokens as one row, ``[1, T, ...]``, and attention among them."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import Mask, Plan, attention, dense, plan, ragged, relative_bias, window
from ._batch import Batch, Reach

_ALL = Reach()


class Sequences:
    """Tokens that see the others of their sequence, and no more."""

    def __init__(self, offsets: Tensor, keys: Tensor | None = None) -> None:
        self._mask = ragged(offsets) if keys is None else ragged(offsets) & dense(keys)
        self._plans: dict[object, Plan] = {}

    def attend(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, reach: Reach = _ALL, **options: Any
    ) -> Tensor:
        is_formula = "bias" in options  # It is planned with the mask.
        if not is_formula and reach[:2] not in self._plans:
            self._plans[reach[:2]] = plan(_within(reach, self._mask), q, k, layout="bshd")
        mask = _within(reach, self._mask) if is_formula else self._plans[reach[:2]]
        out: Tensor = attention(q, k, v, mask, layout="bshd", **options)
        return out


class Packing:
    def __init__(self, batch: Batch, hidden: Tensor) -> None:
        self._batch = batch
        self._rows, self._length, _ = hidden.shape
        self._device = hidden.device
        # The number of tokens sets the shape of every product, so a GPU is waited for here, once.
        places = None if batch.real is None else batch.real.flatten().nonzero()[:, 0]
        is_padded = places is not None and len(places) < self._rows * self._length
        self._places = places if is_padded else None

    @property
    def is_plain(self) -> bool:
        """Whether `offsets` say all that attention needs to know."""
        batch = self._batch
        parts = (
            batch.keys,
            batch.pairs,
            batch.bias,
            batch.table,
            *(x for y in batch.reaches.values() for x in y),
        )
        return all(x is None for x in parts)

    def pack(self, padded: Tensor) -> Tensor:
        tokens = padded.flatten(0, 1)
        return (tokens if self._places is None else tokens.index_select(0, self._places))[None]

    def unpack(self, packed: Tensor) -> Tensor:
        tokens = packed[0]
        if self._places is not None:
            zeros = tokens.new_zeros(self._rows * self._length, *tokens.shape[1:])
            tokens = zeros.index_copy_(0, self._places, tokens)
        return tokens.view(self._rows, self._length, *tokens.shape[1:])

    @functools.cached_property
    def offsets(self) -> Tensor:
        batch = self._batch
        if batch.ids is not None:
            rows = torch.arange(self._rows, device=self._device)[:, None]
            numbers = self.pack(batch.ids + rows * self._length)[0]
            lengths = numbers.unique_consecutive(return_counts=True)[1]
        elif batch.real is not None and self._places is not None:
            lengths = batch.real.sum(1)
        else:
            return torch.arange(self._rows + 1, device=self._device) * self._length
        return pad(lengths.cumsum(0), (1, 0))

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        batch = self._batch
        reach = batch.reaches[batch.kind_of(index)]
        if (rotary := reach.rotary) is not None:
            sines, cosines = (self.pack(table)[:, :, None].to(v.dtype) for table in rotary[:2])
            turn = functools.partial(_turn, sines, cosines, rotary.pairs_halves)
            q, k, v = turn(q), turn(k), turn(v) if rotary.turns_values else v
        if batch.bias is not None or batch.table is not None:
            options["bias"] = batch.bias if batch.table is None else relative_bias(batch.table)
        if batch.pairs is None and batch.bias is None:
            return self._sequences.attend(index, q, k, v, reach, **options)
        # An array over pairs goes by position, so attention alone works in the padded shape. No
        # window comes with one.
        ids = batch.ids
        if batch.real is not None:
            ids = torch.where(batch.real, 0 if ids is None else ids, -1)
        q, k, v = map(self.unpack, (q, k, v))
        mask = batch.mask(ids)
        return self.pack(attention(q, k, v, mask, layout="bshd", **options))

    @functools.cached_property
    def _sequences(self) -> Sequences:
        keys = self._batch.keys
        return Sequences(self.offsets, None if keys is None else self.pack(keys))


def _within(reach: Reach, mask: Mask) -> Mask:
    return mask if reach[:2] == (None, None) else mask & window(reach.left, reach.right)


def _turn(sines: Tensor, cosines: Tensor, pairs_halves: bool, heads: Tensor) -> Tensor:
    axis, shape = (-2, (2, -1)) if pairs_halves else (-1, (-1, 2))
    x, y = heads.to(sines.dtype).unflatten(-1, shape).unbind(axis)
    return torch.stack((x * cosines - y * sines, y * cosines + x * sines), axis).flatten(-2)
