"""A batch's real tokens as one row, ``[1, T, ...]``, and attention among them."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import Plan, attention, dense, plan, ragged
from ._batch import Batch


class Sequences:
    """Tokens that see all others of their sequence, and no more."""

    def __init__(self, offsets: Tensor, keys: Tensor | None = None) -> None:
        self._mask = ragged(offsets) if keys is None else ragged(offsets) & dense(keys)
        self._plan: Plan | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if self._plan is None:
            self._plan = plan(self._mask, q, k, layout="bshd")
        return attention(q, k, v, self._plan, dropout=dropout, layout="bshd")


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
        return all(x is None for x in (batch.keys, batch.pairs, batch.bias, batch.rotary))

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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        batch = self._batch
        if batch.rotary is not None:
            q, k = self._turn(q), self._turn(k)
            v = self._turn(v) if batch.rotary.turns_values else v
        if batch.pairs is None and batch.bias is None:
            return self._sequences(q, k, v, dropout)
        # An array over pairs goes by position, so attention alone works in the padded shape.
        ids = batch.ids
        if batch.real is not None:
            ids = torch.where(batch.real, 0 if ids is None else ids, -1)
        q, k, v = map(self.unpack, (q, k, v))
        mask = batch.mask(ids)
        return self.pack(attention(q, k, v, mask, bias=batch.bias, dropout=dropout, layout="bshd"))

    @functools.cached_property
    def _sequences(self) -> Sequences:
        keys = self._batch.keys
        return Sequences(self.offsets, None if keys is None else self.pack(keys))

    def _turn(self, heads: Tensor) -> Tensor:
        assert self._batch.rotary is not None
        sines, cosines = (
            self.pack(table.expand(self._rows, -1, -1))[:, :, None].to(heads.dtype)
            for table in self._batch.rotary[:2]
        )
        x, y = heads[..., 0::2], heads[..., 1::2]
        return torch.stack((x * cosines - y * sines, y * cosines + x * sines), -1).flatten(-2)
