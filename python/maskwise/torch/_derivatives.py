"""Differentiates both passes along any number of directions, strip by strip.

This is attention's plain math, done on jets by PyTorch's own operations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._base.arrays import describe_inputs, describe_tensor
from .._base.options import LAYOUTS, Options, row_shape, scores_shape
from .._base.threads import torch_processor
from . import _native
from ._jets import Jet, Terms, chain_terms, linear, product, tanh, terms, times
from ._strips import KEYS, PAIRS, QUERIES, TABLE, Strip, strips

# The results of the forward pass, and then those of the backward pass.
OUT, LSE, Q, K, V, BIAS, SINKS = RESULTS = range(7)


def empty_results(
    inputs: _native.Inputs, layout: int, wanted: Sequence[bool]
) -> list[Tensor | None]:
    out, lse, _ = _native.empty_results(inputs, layout, wanted[LSE], False)
    return [
        torch.empty_like(x) if x is not None and is_wanted else None
        for x, is_wanted in zip((out, lse, *inputs), wanted, strict=True)
    ]


def differentiate(
    inputs: _native.Inputs,
    mask: _core.Mask | _core.Plan,
    options: Options,
    seed: int,
    upstream: Sequence[Tensor | None],
    directions: Sequence[Sequence[Tensor | None]],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The mixed derivative of each wanted result. A direction has a tensor or None for each input.

    `upstream`, the gradients of the output and of the lse, is held constant.
    """
    q, k = inputs[:2]
    described = describe_inputs(inputs, describe_tensor)
    _core.check(described, options, mask)
    results = empty_results(inputs, options.layout, wanted)
    shape = scores_shape(q.shape, k.shape, options.layout)
    if 0 in shape:
        return linear(Tensor.zero_, results)
    plan = _core.host_plan(described, mask, options, torch_processor(q))
    group = shape[1] // row_shape(k.shape, options.layout)[1]
    like = q.new_empty(0, dtype=torch.promote_types(q.dtype, torch.float32))

    def arranged(tensors: Sequence[Tensor | None], first: int) -> list[Tensor | None]:
        return [
            None if x is None else _arrange(x, result, options.layout, like.dtype)
            for result, x in enumerate(tensors, first)
        ]

    jets: list[Jet] = [[None] * 2 ** len(directions) for _ in RESULTS]
    given = {0: arranged((*upstream, *inputs), OUT)}
    given |= {2**index: [None, None, *arranged(x, Q)] for index, x in enumerate(directions)}
    for part, tensors in given.items():
        for jet, tensor in zip(jets, tensors, strict=True):
            jet[part] = tensor
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    axes = (*[QUERIES] * 3, KEYS, KEYS, TABLE if _core.takes_table(plan) else PAIRS, PAIRS)
    problem = _Problem(jets, axes, scale, options.softcap, options.dropout, seed, wanted)

    # A hidden pair's weight of 0 doesn't remove a NaN. That is rare, and guarding against it slow.
    for is_guarded in (False, True):
        sums = linear(lambda x: torch.zeros_like(x, dtype=like.dtype), results)
        totals = arranged(sums, OUT)
        with torch.autocast(q.device.type, enabled=False):
            for strip in strips(plan, shape, group, like):
                for result, value in _Passes(problem, strip, is_guarded).results():
                    if (total := totals[result]) is not None and value is not None:
                        strip.add(total, axes[result], value)
        if all(x.sum().isfinite() for x in sums if x is not None):
            break
    return [
        x if x is None or y is None else y.to(x.dtype) for x, y in zip(results, sums, strict=True)
    ]


def _arrange(x: Tensor, result: int, layout: int, dtype: torch.dtype) -> Tensor:
    """With the four axes that a strip takes. A bias may be large, so it keeps its own dtype."""
    x = x if result == BIAS else x.to(dtype)
    if result in (LSE, BIAS, SINKS):
        x = x if result == BIAS else x[..., None] if result == LSE else x[:, None, None]
        return x[(None,) * (4 - x.dim())]
    name = LAYOUTS[layout]
    return x.transpose(0, 1)[None] if name == "thd" else x.permute([*map(name.index, "bhsd")])


@dataclass(frozen=True)
class _Problem:
    jets: list[Jet]
    """For each result, what it is the gradient of; or for the first two, their own gradients."""
    axes: Sequence[str]
    scale: float
    softcap: float | None
    dropout: float
    seed: int
    wanted: Sequence[bool]


class _Passes:
    """Both passes over one strip, which holds all the keys of its rows."""

    def __init__(self, problem: _Problem, strip: Strip, is_guarded: bool) -> None:
        self.problem, self.strip = problem, strip
        self.parts = range(len(problem.jets[Q]))
        self.hidden = strip.find_hidden() if is_guarded or strip.has_blind_rows else None
        self.blind = None if self.hidden is None else self.hidden.all(-1, keepdim=True)
        self.hidden = self.hidden if is_guarded else None

    def results(self) -> Iterator[tuple[int, Tensor | None]]:
        problem, wanted, last = self.problem, self.problem.wanted, self.parts[-1]
        q = linear(lambda x: x * problem.scale, self._features(Q))
        k, v = self._features(K), self._features(V)
        scores, slopes = self._scores(q, k)
        weights, lse = self._softmax(scores)
        del scores
        keys = self.strip.shape[3]
        sink_weights = linear(lambda x: x[..., keys:], weights)
        kept = weights = linear(lambda x: self._shown(x[..., :keys]), weights)
        if problem.dropout > 0:
            kept = linear(self.strip.dropout_factors(problem.dropout, problem.seed).mul, weights)
        yield LSE, lse[last]
        if wanted[OUT]:
            yield OUT, self._mixed(terms(kept, v, last))
        if not any(wanted[Q:]):
            return

        upstream = self._features(OUT)
        if wanted[V]:
            yield V, self._mixed(terms(kept, upstream, last), by_key=True)
        by_pair = self._pair_products(upstream, v)
        gradients = [times(terms(kept, by_pair, part)) for part in self.parts]
        del by_pair
        means = linear(lambda x: x.sum(-1, keepdim=True), gradients)
        if (lse_gradient := self._features(LSE)[0]) is not None:
            means[0] = self._seeing(-lse_gradient if means[0] is None else means[0] - lse_gradient)
        gradients = [times(terms(weights, means, part), gradients[part], -1) for part in self.parts]
        gradients = linear(self._shown, gradients)
        yield BIAS, gradients[last]
        if wanted[SINKS]:
            yield SINKS, times(terms(sink_weights, means, last), sign=-1)
        if slopes is not None:
            gradients = [times(terms(gradients, slopes, part)) for part in self.parts]
        if wanted[Q] and (unscaled := self._mixed(terms(gradients, k, last))) is not None:
            yield Q, unscaled.mul_(problem.scale)
        if wanted[K]:
            yield K, self._mixed(terms(gradients, q, last), by_key=True)

    def _features(self, result: int) -> Jet:
        axes = self.problem.axes[result]
        return linear(lambda x: self.strip.matrices(x, axes), self.problem.jets[result])

    def _pair_products(self, of_queries: Jet, of_keys: Jet) -> Jet:
        columns = linear(lambda x: x.mT, of_keys)
        return linear(self._shown, [product(terms(of_queries, columns, x)) for x in self.parts])

    def _scores(self, q: Jet, k: Jet) -> tuple[Any, Jet | None]:
        """With a last column for the sinks, if there are any; and the softcap's slopes."""
        strip, softcap, jets = self.strip, self.problem.softcap, self.problem.jets
        scores: Any = self._pair_products(q, k)
        slopes = None
        if softcap is not None:
            scores, slopes = tanh(linear(lambda x: x.div_(softcap), scores))
            scores = linear(lambda x: x.mul_(softcap), scores)

        def filled(part: int) -> Any:
            return torch.zeros_like(scores[0]) if scores[part] is None else scores[part]

        for part, bias in enumerate(jets[BIAS]):
            if bias is not None:
                scores[part] = filled(part)
                strip.unfolded(scores[part]).add_(strip.take(bias, self.problem.axes[BIAS]))
                self._shown(scores[part])
        strip.add_mask(scores[0])
        if jets[SINKS][0] is not None:
            none = scores[0].new_zeros(*scores[0].shape[:2], 1)
            sinks = [none if x is None else x for x in self._features(SINKS)]
            scores = [torch.cat([filled(part), sinks[part]], -1) for part in self.parts]
        return scores, slopes

    def _softmax(self, scores: Any) -> tuple[Jet, Jet]:
        """Returns the log-sum-exp's derivatives too."""
        weights: Jet = [self._seeing(scores[0].softmax(-1))]
        lse: Jet = [None]
        for part in self.parts[1:]:
            moved = times(chain_terms(scores, weights, part))
            lse.append(None if moved is None else self._seeing(moved.sum(-1, keepdim=True)))
            weights.append(times(chain_terms(lse, weights, part), moved, -1))
        return weights, lse

    def _mixed(self, factors: Terms, by_key: bool = False) -> Tensor | None:
        """Sums features over each query's pairs, or over each key's."""
        listed = [(x.mT if by_key else x, y) for x, y in factors]
        if self.hidden is None or not listed:
            return product(iter(listed))
        total: Any = product((x, y.nan_to_num(0, 0, 0)) for x, y in listed)
        shown = (~(self.hidden.mT if by_key else self.hidden)).to(total.dtype)
        reached: Any = product((shown, (~y.isfinite()).to(y.dtype)) for _, y in listed)
        return total.masked_fill_(reached > 0, torch.nan)  # type: ignore[no-any-return]

    def _shown(self, pairs: Tensor) -> Tensor:
        return pairs if self.hidden is None else pairs.masked_fill_(self.hidden, 0)

    def _seeing(self, rows: Tensor) -> Tensor:
        return rows if self.blind is None else rows.masked_fill_(self.blind, 0)
