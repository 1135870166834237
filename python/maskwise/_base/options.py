"""Reads attention's plain arguments. Their ranges are checked by the compiled library."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

LAYOUTS = ("bhsd", "bshd", "sbhd", "thd")  # In the order of the C++ enumeration Layout.

Sizes: TypeAlias = int | Sequence[int]
Shape: TypeAlias = tuple[int, int, int, int]
"""That of the scores: batch, heads, queries and keys."""


class Options(NamedTuple):
    """The library and the PyTorch operators take these in this order."""

    layout: int = 0
    """An index in LAYOUTS."""
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0


_PLAIN = {name: Options(index) for index, name in enumerate(LAYOUTS)}


def read_options(layout: str, scale: Any, softcap: Any, dropout: Any) -> Options:
    is_plain = softcap is None and type(dropout) is float and dropout == 0 and layout in LAYOUTS
    if is_plain and (scale is None or type(scale) is float):  # Spares the calls below.
        return _PLAIN[layout] if scale is None else Options(LAYOUTS.index(layout), scale)
    return Options(
        read_layout(layout),
        None if scale is None else _number(scale, "scale"),
        None if softcap is None else _number(softcap, "softcap"),
        _number(dropout, "dropout"),
    )


def read_layout(layout: str) -> int:
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; expected 'bhsd', 'bshd', 'sbhd' or 'thd'.")
    return LAYOUTS.index(layout)


def read_integer(value: Any, argument: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{argument} is {value!r}; expected an integer.")


def read_count(value: Any, argument: str, least: int = 0) -> int:
    count = read_integer(value, argument)
    if not least <= count < 2**63:
        raise ValueError(f"{argument} is {count}; expected a size, {least} or more.")
    return count


def read_sizes(value: Any, count: int | None, argument: str) -> tuple[int, ...]:
    """Takes one for each of `count` axes, or one for all."""
    is_one = not isinstance(value, Sequence) and getattr(value, "ndim", 0) == 0
    sizes = tuple(
        [read_count(x, argument, 1) for x in ([value] * (count or 1) if is_one else value)]
    )
    if count is not None and len(sizes) != count:
        raise ValueError(f"{argument} is {sizes}; expected one number, or {count} of them.")
    return sizes


def read_seed(seed: Any) -> int:
    return read_integer(seed, "seed") % 2**64


def read_window_size(window_size: Sequence[int]) -> tuple[int, int]:
    try:
        first, second = window_size
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}; expected (left, right).") from None
    return read_integer(first, "window_size[0]"), read_integer(second, "window_size[1]")


def row_shape(shape: Sequence[int], layout: int, argument: str = "q") -> tuple[int, int, int]:
    """The batch size, heads and tokens of an array of this shape."""
    name = LAYOUTS[layout]
    if len(shape) != len(name):
        raise ValueError(
            f"{argument} has shape {tuple(shape)}; layout '{name}' expects {len(name)} axes."
        )
    if name == "thd":
        return 1, shape[1], shape[0]
    return shape[name.index("b")], shape[name.index("h")], shape[name.index("s")]


def scores_shape(q_shape: Sequence[int], k_shape: Sequence[int], layout: int) -> Shape:
    return *row_shape(q_shape, layout), row_shape(k_shape, layout, "k")[2]


def lse_shape(q_shape: Sequence[int], layout: int) -> tuple[int, ...]:
    rows = row_shape(q_shape, layout)
    return rows[1:] if LAYOUTS[layout] == "thd" else rows


def as_rows(array: Any, layout: int) -> Any:
    """An array laid out as q is, with one feature, in the shape of the log-sum-exp."""
    rows = array[..., 0]
    rows = rows.swapaxes(0, 1) if LAYOUTS[layout] in ("sbhd", "thd") else rows
    return rows.swapaxes(1, 2) if LAYOUTS[layout] in ("sbhd", "bshd") else rows


def for_each_batch_row(shape: Sequence[int], q_shape: Sequence[int], layout: int) -> list[int]:
    """Keys of batch size 1 serve every batch row, and get a gradient from each."""
    axes = zip(LAYOUTS[layout], shape, q_shape, strict=True)
    return [of_q if axis == "b" else own for axis, own, of_q in axes]


def _number(value: Any, argument: str) -> float:
    if type(value) is float:
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{argument} requires a gradient, but is a plain number and gets none.")
    if not isinstance(value, str | bytes):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise TypeError(f"{argument} is {value!r}; expected a number.")
