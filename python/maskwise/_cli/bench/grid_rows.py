"""Grids, blocks and biases by distance: beside our own plain calls, SDPA and FlexAttention."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ... import Mask, alibi, attention, causal, dense, neighborhood, relative_bias, select, window
from .cases import BOTH, FLEX, FORWARD, OURS, SDPA
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .table import MEBIBYTES, MIB, Figure, Row, Settings, race
from .timing import difference, fastest, require_agreement, timed

REACH = 128
MOST_BIAS_COST, MOST_BIAS_MEBIBYTES = 1.3, 16


def rows(
    name: str, settings: Settings, form: str, heads: int, tokens: Any, size: Any, gain: float = 0
) -> Iterator[Row]:
    """`size` is that of a window or a block, and `gain` the target over our plainer call."""
    length = math.prod(tokens)
    inputs = _inputs(heads, length, settings.dtype)
    mask, bias, plain = _call(form, heads, tokens, size)
    against = "our causal" if form == "picks" else "our unmasked" if gain else "ours, no bias"
    array = _as_array(mask, form, heads, length)
    contenders: dict[str, Callable[..., Tensor]] = {
        OURS: partial(attention, mask=mask, bias=bias),
        against: partial(attention, mask=plain),
        SDPA: partial(scaled_dot_product_attention, attn_mask=array),
    }
    if settings.flex and bias is None:
        contenders[FLEX] = _flex(array)
    with torch.no_grad():
        for peer in contenders.keys() - {OURS, against}:
            error = difference(*([contenders[x](*inputs)] for x in (OURS, peer)))
            require_agreement(name, peer, error, inputs[0].dtype)
    for stage in (FORWARD, BOTH):
        peers = [x for x in contenders if stage == FORWARD or x != FLEX]  # It has no CPU backward.
        timers = {x: timed(partial(_run, contenders[x], inputs, stage)) for x in peers}
        seconds = fastest(timers, settings.seconds)
        for peer in peers[1:]:
            target = (gain or MOST_BIAS_COST) if peer == against else None
            yield race(name, stage, peer, seconds[OURS], seconds[peer], target)
    if bias is not None and can_measure_memory():
        sizes = [in_fresh_process(partial(_memory, form, heads, tokens, x)) for x in (True, False)]
        extra = Figure((sizes[0] - sizes[1]) / MIB, MEBIBYTES, at_most=MOST_BIAS_MEBIBYTES)
        yield Row(name, BOTH, "extra memory", extra)


def _inputs(heads: int, length: int, dtype: str = "float32") -> list[Tensor]:
    torch.manual_seed(0)
    return [
        torch.randn(1, heads, length, 64).to(getattr(torch, dtype)).requires_grad_() for _ in "qkv"
    ]


def _call(form: str, heads: int, tokens: Any, size: Any) -> tuple[Mask, Any, Mask | None]:
    """The mask, the bias, and the mask of the call that they are compared with."""
    if form == "grid":
        return neighborhood(tokens, size), None, None
    if form == "blocks":
        shown = torch.rand(heads, tokens[0] // size, tokens[0] // size) < 0.1
        return (
            dense(
                shown | torch.eye(tokens[0] // size, dtype=torch.bool) & ~shown.any(2, True), size
            ),
            None,
            None,
        )
    if form == "picks":
        own = torch.arange(tokens[0])[:, None] // size
        earlier = torch.arange(tokens[0] // size) <= own
        picks = (torch.rand(heads, *earlier.shape) + earlier).topk(4).indices
        return select(picks, (1, size)) & causal(), None, causal()
    table = _table(form, heads)
    bias = alibi(-table[:, REACH + 1]) if form == "alibi" else relative_bias(table.requires_grad_())
    return window(REACH, REACH), bias, window(REACH, REACH)


def _table(form: str, heads: int) -> Tensor:
    slopes = 0.5 ** torch.arange(4, 4 + heads)[:, None]
    distances = torch.arange(-REACH, REACH + 1)
    return -slopes * distances.abs() if form == "alibi" else (slopes * distances).sin()


def _as_array(mask: Mask, form: str, heads: int, length: int) -> Tensor:
    shown = torch.from_numpy(mask.to_dense(length, length))
    if form not in ("alibi", "table"):
        return shown
    places = torch.arange(length, dtype=torch.int32)
    entries = (places - places[:, None]).clamp_(-REACH, REACH).add_(REACH)
    return _table(form, heads)[None, :, entries].masked_fill_(~shown, -math.inf)


def _flex(shown: Tensor) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads, length = shown.shape[1:3]
    blocks = create_block_mask(
        lambda b, h, i, j: shown[0, h % heads, i, j], None, heads, length, length, "cpu"
    )
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda *inputs: compiled(*map(Tensor.detach, inputs), block_mask=blocks)


def _run(attend: Callable[..., Tensor], inputs: list[Tensor], stage: str) -> None:
    with torch.set_grad_enabled(stage == BOTH):
        out = attend(*inputs)
    if stage == BOTH:
        torch.autograd.grad(out, inputs, out)


def _memory(form: str, heads: int, tokens: Any, has_bias: bool) -> int:
    mask, bias, _ = _call(form, heads, tokens, None)
    attend = partial(attention, mask=mask, bias=bias if has_bias else None)
    _run(attend, _inputs(heads, 64), BOTH)  # Starts the threads and pages the code in.
    return peak_growth(partial(_run, attend, _inputs(heads, tokens[0]), BOTH))
