"""The tensors of one problem, and each way to compute it, with its mask built beforehand."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ... import Mask, attention, explain
from ..._masks import map_arrays
from . import cases
from .patterns import Causal, Sequences
from .timing import Timer, difference, require_agreement, timed

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_BACK_ENDS = {
    cases.SDPA_FLASH: SDPBackend.FLASH_ATTENTION,
    cases.SDPA_CUDNN: SDPBackend.CUDNN_ATTENTION,
    cases.SDPA_MATH: SDPBackend.MATH,
}


class Workload:
    def __init__(self, name: str, problem: cases.Problem, dtype: str) -> None:
        self.name, self.problem = name, problem
        self.dtype: torch.dtype = getattr(torch, problem.dtype or dtype)
        batch, heads, keys, size = problem.shape
        device = problem.device
        generator = torch.Generator(device).manual_seed(0)

        def draw(*shape: int) -> Tensor:
            order = problem.memory_order if len(shape) == 4 else range(len(shape))
            empty = torch.empty_permuted(shape, tuple(order), dtype=self.dtype, device=device)
            return empty.normal_(generator=generator).requires_grad_()

        if problem.one_3d_input:
            self.q = self.k = self.v = draw(batch, keys, size)
        else:
            self.q = draw(batch, heads, problem.queries or keys, size)
            self.k, self.v = (draw(batch, problem.key_heads or heads, keys, size) for _ in "kv")
        self.upstream = draw(*self.q.shape).detach()
        visible = problem.pattern.visible(keys)
        self.visible = None if visible is None else torch.from_numpy(visible).to(device)

    @cached_property
    def array(self) -> Tensor | None:
        """The mask for those who take only arrays."""
        if self.problem.spelling == "bias":
            _, heads, keys, _ = self.problem.shape
            return torch.arange(heads * keys * keys).sin().view(1, heads, keys, keys).to(self.q)
        if self.visible is None or self.problem.spelling != "float":
            return self.visible
        return torch.where(self.visible, 0.0, -math.inf).to(self.dtype)

    @cached_property
    def mask(self) -> Mask | Tensor | None:
        """The mask as maskwise gets it: never a plan, so that every call pays for reading it."""
        if self.problem.spelling != "structure":
            return self.array
        mask = self.problem.pattern.structure()
        if mask is None or self.q.is_cpu:
            return mask
        return map_arrays(mask, lambda x: torch.as_tensor(x, device=self.q.device))

    def kernel(self) -> str:
        q, k, v = (x[:, None] if x.ndim == 3 else x for x in (self.q, self.k, self.v))
        return explain(q, k, v, self.mask, dropout=self.problem.dropout).kernel

    def useful_flop(self, which: str) -> float:
        """For each visible pair and feature: 4 forward, and 10 more backward."""
        share = 1.0
        if self.visible is not None:
            share = int(self.visible.count_nonzero()) / self.visible.numel()
        return (14 if which == cases.BOTH else 4) * self.q.numel() * self.problem.shape[2] * share

    def timers(self, which: str, peers: Sequence[str]) -> dict[str, Timer]:
        """For maskwise and each peer, once they are known to agree."""
        ours = self.call(cases.OURS, which)()  # With no dropout: no two libraries drop alike.
        for peer in (peer for peer in peers if peer != cases.NO_MASK):
            error = difference(ours, self.call(peer, which)())
            require_agreement(f"{self.name} ({which})", peer, error, self.dtype)
        dropout, device = self.problem.dropout, self.problem.device
        return {x: timed(self.call(x, which, dropout), device) for x in (cases.OURS, *peers)}

    def call(self, contender: str, which: str, dropout: float = 0.0) -> Callable[[], list[Tensor]]:
        """A function that gives the output and, for both passes, the gradients."""
        attend = self.spelling(contender, dropout)
        if which == cases.FORWARD:
            q, k, v = self.q.detach(), self.k.detach(), self.v.detach()
            return lambda: [attend(q, k, v)]
        leaves = [self.q] if self.problem.one_3d_input else [self.q, self.k, self.v]

        def both() -> list[Tensor]:
            out = attend(self.q, self.k, self.v)
            return [out.detach(), *torch.autograd.grad(out, leaves, self.upstream)]

        return both

    def spelling(self, contender: str, dropout: float) -> Attend:
        pattern = self.problem.pattern
        attend: Attend
        if contender == cases.FLEX:
            return _flex(pattern, self.problem.device)
        if contender == cases.SDPA_LOOP:
            assert isinstance(pattern, Sequences)
            return partial(_sdpa_loop, pattern.lengths, dropout)
        if contender.startswith(cases.SDPA):
            attend = partial(
                scaled_dot_product_attention,
                attn_mask=None if pattern == Causal() else self.array,
                dropout_p=dropout,
                is_causal=pattern == Causal(),
                enable_gqa=self.problem.key_heads is not None,
            )
            if contender != cases.SDPA_4D:
                return (
                    sdpa_kernel(_BACK_ENDS[contender])(attend)
                    if contender in _BACK_ENDS
                    else attend
                )
        else:
            masks = {cases.STRUCTURED: pattern.structure(), cases.NO_MASK: None}
            dropout *= contender != cases.NO_DROPOUT
            attend = partial(attention, mask=masks.get(contender, self.mask), dropout=dropout)
        if not self.problem.one_3d_input:
            return attend
        return lambda q, k, v: attend(q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)).squeeze(1)


def _sdpa_loop(lengths: Sequence[int], dropout: float, *inputs: Tensor) -> Tensor:
    attend = partial(scaled_dot_product_attention, dropout_p=dropout, is_causal=True)
    # The gradient of a split is one concatenation. Slices would each fill a whole tensor.
    return torch.cat(list(map(attend, *(x.split(lengths, dim=2) for x in inputs))), dim=2)


@lru_cache(maxsize=1)  # Compiling takes seconds.
def _flex(pattern: Sequences, device: str) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    ids, reach = torch.from_numpy(pattern.ids()).to(device), pattern.reach

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = (ids[query] == ids[key]) & (key <= query)
        return visible if reach is None else visible & (query - key <= reach)

    blocks = create_block_mask(is_visible, None, None, len(ids), len(ids), device=device)
    torch.compiler.reset()  # After a few recompilations, it would run FlexAttention uncompiled.
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, block_mask=blocks)
