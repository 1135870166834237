"""The layers on packed tokens, by the model's own linear modules and our attention.

This is differentiable and runs on any device.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from .._internals import checkpoint_function
from ._families import follow
from ._layers import Layer, Stack

Attend: TypeAlias = Callable[..., Tensor]
"""Takes a layer's index, q, k and v as ``[1, T, H, D]``, and the options of `attention`."""

_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


def run(stack: Stack, indices: range, tokens: Tensor, attend: Attend, results: int) -> list[Tensor]:
    """Returns the states after each of the last `results` layers."""
    outputs = []
    for index in indices:
        layer = stack.layers[index]
        step = functools.partial(_run_layer, stack, layer, functools.partial(attend, index))
        checkpoint = checkpoint_function(layer.module) if torch.is_grad_enabled() else None
        tokens = step(tokens) if checkpoint is None else checkpoint(step, tokens)
        if index >= indices.stop - results:
            outputs.append(tokens)
    return outputs


def _run_layer(stack: Stack, layer: Layer, attend: Attend, tokens: Tensor) -> Tensor:
    parts = stack.family.parts

    def drop(states: Tensor, path: str | None) -> Tensor:
        rate = _rate(layer.module, path)
        return dropout(states, rate) if rate else states

    def self_attention(states: Tensor) -> Tensor:
        if parts.query == parts.key:
            rows = layer.query(states).chunk(3, -1)
        else:
            rows = [linear(states) for linear in layer[:3]]
        q, k, v = (each.unflatten(2, (-1, stack.head_size)) for each in rows)
        q, k = _maybe(layer.query_norm, q), _maybe(layer.key_norm, k)
        rate = _rate(layer.module, parts.weights_dropout)
        heads = attend(q, k, v, dropout=rate, scale=stack.scale)
        return drop(_maybe(layer.output_norm, layer.output(heads.flatten(2))), parts.output_dropout)

    def feed_forward(states: Tensor) -> Tensor:
        if parts.gate == parts.up:
            inner, gate = layer.up(states).chunk(2, -1)
        else:
            inner, gate = layer.up(states), None if layer.gate is None else layer.gate(states)
        inner = layer.activation(inner) if gate is None else layer.activation(inner) * gate
        result = layer.down(drop(inner, parts.inner_dropout))
        return drop(_maybe(layer.down_norm, result), parts.down_dropout)

    steps = (self_attention, layer.attention_norm), (feed_forward, layer.feed_forward_norm)
    for step, norm in steps:
        if stack.family.norms_first:
            tokens = tokens + step(norm(tokens))
        else:
            tokens = norm(tokens + step(tokens))
    if stack.family.clamps_float16 and tokens.dtype is torch.float16:
        tokens = tokens.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)
    return tokens


def _maybe(norm: Any, states: Tensor) -> Any:
    return states if norm is None else norm(states)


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
