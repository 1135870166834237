"""Attention as float64 math that PyTorch can differentiate to any order, beside the product's."""

import functools
import math
from dataclasses import replace

import torch
from hypothesis import assume
from hypothesis import strategies as st

import maskwise as mw
from call_strategies import SHORT, calls, shapes
from calls import _forward, normal
from dropout_pattern import kept_pairs
from gpus import moved
from mask_specs import distances, evaluate
from mask_strategies import alignments

# The error that is allowed, as a share of the largest result. Derivatives of high order multiply
# several rounded numbers.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def with_formula(call, kind, align):
    """The call with a "table", which is then its `bias`, or with "slopes"."""
    batch, heads = call.shape[:2]
    if kind == "table":
        table = normal(batch, heads, 7, dtype=call.dtype, seed=8)[0 if heads % 2 else ...]
        formula = functools.partial(mw.relative_bias, align=align)
        return replace(call, bias=table, formula=formula, planned=False)
    return replace(
        call, bias=None, formula=functools.partial(_alibi, heads, align=align), planned=False
    )


def _slopes(heads):
    return [0.5**head / 8 for head in range(heads)]


def _alibi(heads, _bias, align):
    return mw.alibi(_slopes(heads), align)


def pairs_of(call):
    """Which are visible, what is added to them whatever the inputs, and any table's entries."""
    bias = call.bias if call.formula is None else None
    visible, added = map(torch.tensor, evaluate(call.mask, call.shape, bias))
    if call.formula is None:
        return visible, added, None
    apart = torch.tensor(distances(call.mask, call.shape, call.formula.keywords["align"]))
    if call.bias is None:
        slopes = torch.tensor(_slopes(call.shape[1]))[:, None, None]
        return visible, added - slopes * apart.abs(), None
    reach = call.bias.shape[-1] // 2
    return visible, added, (apart.clamp(-reach, reach) + reach).expand(call.shape)


def plain_weights(call, pairs, q, k, bias=0, sinks=None):
    """Returns them and the log-sum-exp, which is 0 in a row that sees nothing."""
    visible, added, entries = pairs
    if entries is not None:
        bias = bias[..., None, :].expand(*call.shape[:3], -1).gather(3, entries)
    scale = q.shape[-1] ** -0.5 if call.scale is None else call.scale
    scores = q @ k.repeat_interleave(call.group, 1).mT * scale
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    sees = visible.any(-1, keepdim=True)
    scores = (scores + added + bias).where(visible, -math.inf).where(sees, 0)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(sees.shape)], -1)
    top = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else 0
    powers = (scores - top).exp()
    total = powers.sum(-1, keepdim=True).where(sees, 1)
    weights = (powers / total)[..., : call.shape[3]].where(visible, 0)
    if call.dropout > 0:
        kept = torch.tensor(kept_pairs(call.seed, call.dropout, call.shape))
        weights = weights * kept * (0 if call.dropout == 1 else 1 / (1 - call.dropout))
    return weights, (top + total.log()).where(sees, 0)[..., 0]


def plain(call):
    """A function from the call's differentiable inputs, by name, to its results."""
    pairs = pairs_of(call)

    def function(inputs):
        others = {name: x for name, x in inputs.items() if name != "v"}
        weights, lse = plain_weights(call, pairs, **others)
        out = weights @ inputs["v"].repeat_interleave(call.group, 1)
        return {"out": out, "lse": lse} if call.return_lse else {"out": out}

    return function


def ours(call):
    def function(inputs):
        results = _forward(call, inputs)
        return {name: x.where(~x.isneginf(), 0) for name, x in results.items()}

    return function


@st.composite
def small_calls(draw):
    call = draw(calls(shapes(SHORT, SHORT), head_sizes=st.sampled_from([3, 1, 8, 32])))
    kind = draw(st.sampled_from([None, None, "table", "slopes"]))
    call = call if kind is None else with_formula(call, kind, draw(alignments))
    assume(_is_smooth(call))
    return call


def _is_smooth(call):
    """Whether no added number is so large that it rounds the scores."""
    return bool((pairs_of(call)[1].abs() < 50).all())


def compare(call, derive):
    """`derive(function, inputs)` gives a dictionary of tensors."""
    inputs = call.differentiable()
    found = derive(ours(call), {name: moved(x.clone()) for name, x in inputs.items()})
    wanted = derive(plain(call), {name: x.double().clone() for name, x in inputs.items()})
    assert_near(found, wanted, call.dtype)


def assert_near(found, wanted, dtype):
    assert found.keys() == wanted.keys()
    size = max([1.0, *(x.abs().max().item() for x in wanted.values() if x.numel())])
    for name, x in found.items():
        limit = TOLERANCES[dtype] * size
        torch.testing.assert_close(
            x.detach().cpu().double(),
            wanted[name].detach(),
            rtol=0,
            atol=limit,
            msg=lambda text, name=name: f"{name}: {text}",
        )
