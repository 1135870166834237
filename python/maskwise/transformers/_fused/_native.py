"""Inference on a CPU: the whole stack in one call of the compiled library."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from ... import _core
from ..._base.arrays import Descriptor, describe_optional, describe_tensor
from ..._base.threads import torch_threads
from ..._masks import NO_MASK, lower
from ._batch import Batch
from ._layers import Layer, Stack

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# In the order of the C++ enumeration Activation.
_GELU, _GELU_TANH, _QUICK_GELU, _SILU, _RELU = range(5)
_ACTIVATIONS: dict[type, int] = {
    activations.GELUActivation: _GELU,
    activations.AccurateGELUActivation: _GELU_TANH,
    activations.FastGELUActivation: _GELU_TANH,
    activations.GELUTanh: _GELU_TANH,
    activations.NewGELUActivation: _GELU_TANH,
    activations.QuickGELUActivation: _QUICK_GELU,
    activations.SiLUActivation: _SILU,
    nn.SiLU: _SILU,
    nn.ReLU: _RELU,
}


def activation_code(activation: object) -> int | None:
    if type(activation) is nn.GELU:
        return _GELU_TANH if activation.approximate == "tanh" else _GELU
    code = _ACTIVATIONS.get(type(activation))
    inner = vars(activation).get("act") if code is not None else None  # What two of them call.
    if inner is None or getattr(inner, "__self__", None) is activation:
        return code
    options = {"approximate": "tanh"} if code == _GELU_TANH else {}
    is_gelu = getattr(inner, "func", inner) is nn.functional.gelu
    return code if is_gelu and getattr(inner, "keywords", {}) == options else None


def run(
    stack: Stack, layers: Sequence[Layer], hidden: Tensor, batch: Batch, results: int
) -> list[Tensor]:
    """Returns the states after each of the last `results` layers."""
    mask = batch.mask(batch.ids)
    native_mask, _held = NO_MASK if mask is None else lower(mask, hidden)
    rotary = None
    if batch.rotary is not None:
        sines, cosines, turns_values = batch.rotary
        rotary = describe_tensor(sines, "sines"), describe_tensor(cosines, "cosines"), turns_values
    outputs = [hidden.new_empty(hidden.shape) for _ in range(results)]
    _core.encode(
        [_describe_layer(layer) for layer in layers],
        (
            describe_tensor(hidden, "hidden_states"),
            describe_optional(batch.real, "attention_mask"),
            native_mask,
            describe_optional(batch.bias, "position_bias"),
            rotary,
        ),
        stack.heads,
        stack.family.norms_first,
        torch_threads(),
        [describe_tensor(output, "output") for output in outputs],
    )
    return outputs


def _describe_layer(layer: Layer) -> Any:
    query, key, value, output, first_norm, up, down, second_norm = map(_weights, layer[:8])
    first = (*first_norm, layer.attention_norm.eps)
    second = (*second_norm, layer.feed_forward_norm.eps)
    return query, key, value, output, first, up, down, second, activation_code(layer.activation)


def _weights(module: Any) -> tuple[Descriptor | None, Descriptor | None]:
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    return (
        None if weight is None else describe_tensor(weight, "a layer's weight"),
        None if bias is None else describe_tensor(bias, "a layer's bias"),
    )
