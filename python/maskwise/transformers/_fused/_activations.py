"""The activations that the library has kernels for."""

from torch import nn
from transformers import activations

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
