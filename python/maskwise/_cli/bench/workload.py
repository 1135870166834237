"""The tensors of one case, and the passes that run on them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from ... import Mask, explain
from ..._masks import map_arrays
from .goals import AttentionCase, Pass

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

# For each visible pair and feature: 4 forward, and 10 more backward.
USEFUL_FLOP = {Pass.FORWARD: 4, Pass.BOTH: 14}


class Workload:
    def __init__(self, case: AttentionCase, dtype: str) -> None:
        self.case = case
        self.dtype: torch.dtype = getattr(torch, case.dtype or dtype)
        batch, heads, keys, size = case.shape
        generator = torch.Generator(case.device).manual_seed(0)

        def draw(*shape: int) -> Tensor:
            order = case.memory_order if len(shape) == 4 else range(len(shape))
            empty = torch.empty_permuted(shape, tuple(order), dtype=self.dtype, device=case.device)
            return empty.normal_(generator=generator).requires_grad_()

        if case.one_3d_input:
            self.leaves = [draw(batch, keys, size)]
            self.q = self.k = self.v = self.leaves[0]
        else:
            self.q = draw(batch, heads, case.queries or keys, size)
            self.k = draw(batch, case.key_heads or heads, keys, size)
            self.v = draw(*self.k.shape)
            self.leaves = [self.q, self.k, self.v]
        self.upstream = draw(*self.q.shape).detach()
        visible = case.pattern.visible(keys)
        self.visible = None if visible is None else torch.from_numpy(visible).to(case.device)

    @cached_property
    def array(self) -> Tensor | None:
        """The mask for those who take only arrays."""
        if self.visible is None or self.case.spelling != "float":
            return self.visible
        return torch.where(self.visible, 0.0, -math.inf).to(self.dtype)

    @cached_property
    def mask(self) -> Mask | Tensor | None:
        """The mask as maskwise gets it: never a plan, so that every call pays for reading it."""
        if self.case.spelling != "structure":
            return self.array
        mask = self.case.pattern.structure()
        if mask is None or self.case.device == "cpu":
            return mask
        return map_arrays(mask, lambda x: torch.as_tensor(x, device=self.case.device))

    def kernel(self) -> str:
        q, k, v = (x[:, None] if x.ndim == 3 else x for x in (self.q, self.k, self.v))
        return explain(q, k, v, self.mask, dropout=self.case.dropout).kernel

    def useful_flop(self, which: Pass) -> float:
        share = 1.0
        if self.visible is not None:
            share = int(self.visible.count_nonzero()) / self.visible.numel()
        return USEFUL_FLOP[which] * self.q.numel() * self.case.shape[2] * share

    def call(self, attend: Attend, which: Pass) -> Callable[[], list[Tensor]]:
        """A function that gives the output and, for both passes, the gradients."""
        if which is Pass.FORWARD:
            q, k, v = self.q.detach(), self.k.detach(), self.v.detach()
            return lambda: [attend(q, k, v)]

        def both() -> list[Tensor]:
            out = attend(self.q, self.k, self.v)
            return [out.detach(), *torch.autograd.grad(out, self.leaves, self.upstream)]

        return both
