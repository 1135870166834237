"""Causal attention inside each document of one packed row: maskwise's way, and PyTorch's."""

from collections.abc import Sequence, Sized

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import maskwise as mw


class Maskwise:
    """Plans the mask in the first layer, and uses that plan in the others."""

    def __init__(self, row: Sequence[Sized]) -> None:
        self.mask = mw.documents(document_ids(row)) & mw.causal()
        self.plan: mw.Plan | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if self.plan is None:
            self.plan = mw.plan(self.mask, q, k)
        return mw.attention(q, k, v, self.plan, dropout=dropout)


class Sdpa:
    """Gives SDPA the same mask, as a square bool array."""

    def __init__(self, row: Sequence[Sized]) -> None:
        ids = document_ids(row)
        self.mask = (ids[:, None] == ids).tril()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return scaled_dot_product_attention(q, k, v, self.mask, dropout)


CONTENDERS: dict[str, type[Maskwise | Sdpa]] = {"maskwise": Maskwise, "PyTorch SDPA": Sdpa}


def document_ids(row: Sequence[Sized]) -> Tensor:
    """For each token, the number of its document."""
    return torch.repeat_interleave(torch.tensor([len(document) for document in row]))
