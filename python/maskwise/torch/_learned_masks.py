"""Moves the float masks that need a gradient into the bias, which gets one."""

import torch
from torch import Tensor

from .._masks import ARRAY_ARGUMENTS, Mask


def is_learned(mask: Mask) -> bool:
    for array in mask._arrays:
        if getattr(array, "requires_grad", False):
            return torch.is_grad_enabled()
    return False


def move_to_bias(mask: Mask, bias: Tensor | None) -> tuple[Mask | None, Tensor | None]:
    """Joined by ``&``, a float mask means what a bias does. Returns what is left, and the sum."""
    rest, learned = _split(mask)
    for array in learned:
        bias = array if bias is None else _add(bias, array)
    return rest, bias


def _split(mask: Mask) -> tuple[Mask | None, list[Tensor]]:
    arrays = iter(mask._arrays)
    kept = []
    stack: list[tuple[str, list[Tensor]]] = []  # Each operand's other steps, and learned arrays.
    for step in mask._steps.split():
        if step in ("&", "|", "~"):
            operands = [stack.pop() for _ in range(1 if step == "~" else 2)][::-1]
            learned = [array for _, found in operands for array in found]
            if learned and step != "&":
                raise ValueError(
                    f"mask holds a float array that requires a gradient under {step}, where it "
                    "can't get one. Join it to the whole mask by &, pass it as bias, or detach it."
                )
            parts = [steps for steps, _ in operands if steps]
            if len(parts) == len(operands):
                parts.append(step)
            stack.append((" ".join(parts), learned))
            continue
        count = len(ARRAY_ARGUMENTS[step]) if step in ARRAY_ARGUMENTS else 1
        own = [next(arrays) for _ in range(count)]
        learned = [array for array in own if isinstance(array, Tensor) and array.requires_grad]
        if learned and step != "dense":
            raise ValueError(
                f"mask holds a {step} array that requires a gradient, which only a strided array "
                "can get. Pass its to_dense(), or detach it."
            )
        stack.append(("" if learned else step, learned))
        kept += [] if learned else own
    steps, learned = stack[0]
    return Mask(steps, mask._numbers, tuple(kept)) if steps else None, learned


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
