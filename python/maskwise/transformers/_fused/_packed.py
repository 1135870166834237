"""The layers on packed tokens, by the model's own linear modules and our attention.

This is differentiable and runs on any device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from .._internals import checkpoint_function
from ._layers import Layer, Stack, follow

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Takes q, k and v as ``[1, T, H, D]``, and the dropout probability."""

_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


def run(
    stack: Stack, layers: Sequence[Layer], tokens: Tensor, attend: Attend, results: int
) -> list[Tensor]:
    """Returns the states after each of the last `results` layers."""
    outputs = []
    for index, layer in enumerate(layers):
        step = functools.partial(_run_layer, stack, layer, attend)
        checkpoint = checkpoint_function(layer.module) if torch.is_grad_enabled() else None
        tokens = step(tokens) if checkpoint is None else checkpoint(step, tokens)
        if index >= len(layers) - results:
            outputs.append(tokens)
    return outputs


def _run_layer(stack: Stack, layer: Layer, attend: Attend, tokens: Tensor) -> Tensor:
    parts = stack.family.parts

    def drop(states: Tensor, path: str | None) -> Tensor:
        rate = _rate(layer.module, path)
        return dropout(states, rate) if rate else states

    def self_attention(states: Tensor) -> Tensor:
        q, k, v = (linear(states).unflatten(2, (stack.heads, -1)) for linear in layer[:3])
        heads = attend(q, k, v, _rate(layer.module, parts.weights_dropout))
        return drop(layer.output(heads.flatten(2)), parts.output_dropout)

    def feed_forward(states: Tensor) -> Tensor:
        inner = drop(layer.activation(layer.up(states)), parts.inner_dropout)
        return drop(layer.down(inner), parts.down_dropout)

    steps = (self_attention, layer.attention_norm), (feed_forward, layer.feed_forward_norm)
    for step, norm in steps:
        if stack.family.norms_first:
            tokens = tokens + step(norm(tokens))
        else:
            tokens = norm(tokens + step(tokens))
    if stack.family.clamps_float16 and tokens.dtype is torch.float16:
        tokens = tokens.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)
    return tokens


def _rate(layer: nn.Module, path: str | None) -> float:
    """Each module has a mode of its own: Monte Carlo dropout trains the `Dropout` modules only."""
    if path is None:
        return 0.0
    parent_path, _, name = path.rpartition(".")
    parent = follow(layer, parent_path) if parent_path else layer
    source = follow(parent, name)
    if isinstance(source, nn.Module):
        return getattr(source, "p", 0.0) if source.training else 0.0
    return source if parent.training else 0.0
