"""Moves the float masks that are differentiated into the bias, which can be."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._masks import Mask
from .._masks.expression import split_biases
from ._mode import in_forward_mode

_REFUSAL = (
    "mask holds a float array that requires a gradient under {}, where it can't get one. Join it "
    "to the whole mask by &, pass it as bias, or detach it."
)


def is_learned(array: object) -> bool:
    """Whether autograd follows the array, in either mode."""
    needs_gradient = getattr(array, "requires_grad", False) and torch.is_grad_enabled()
    return needs_gradient or has_tangent(array)


def has_tangent(array: object) -> bool:
    if not (isinstance(array, Tensor) and array.is_floating_point() and in_forward_mode()):
        return False
    return array.layout == torch.strided and unpack_dual(array).tangent is not None


def move_to_bias(mask: Mask, bias: Tensor | None) -> tuple[Mask | None, Tensor | None]:
    """Returns what is left of the mask, and the sum."""
    rest, learned = split_biases(mask, is_learned, _REFUSAL)
    for array in learned:
        bias = array if bias is None else _add(bias, array)
    return rest, bias


def _add(bias: Tensor, array: Tensor) -> Tensor:
    if not bias.is_floating_point():
        raise ValueError(f"bias has dtype {bias.dtype}; expected floats. Booleans go in mask.")
    for first, second in zip(bias.shape[::-1], array.shape[::-1], strict=False):
        if first != second and first != 1 and second != 1:
            raise ValueError(
                f"mask has shape {tuple(array.shape)} and bias or another mask "
                f"{tuple(bias.shape)}; expected both to broadcast to [B, H, Lq, Lk]."
            )
    wide = torch.float64 if torch.float64 in (bias.dtype, array.dtype) else torch.float32
    return bias.to(wide) + array.to(wide)
