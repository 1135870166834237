"""Mask expressions. They only record their arguments: what they mean is the C++ planner's job."""

from __future__ import annotations

from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array, as_traceable, is_compiling, is_jax, is_plain_tensor, is_tensor, to_numpy
from ._options import read_integer
from ._predicates import Predicate
from ._pytrees import register_pytree
from ._sparse import is_sparse

Align: TypeAlias = Literal["top_left", "bottom_right"]

UNBOUNDED = -1  # A window's open side, among a mask's numbers.

# The array arguments of each kind of leaf, in the order that a mask stores them.
ARRAY_ARGUMENTS = {
    "window": (),
    "prefix": ("lengths",),
    "alibi": ("slopes",),
    "padding": ("key_lengths", "query_lengths"),
    "documents": ("ids", "key_ids"),
    "ragged": ("offsets", "key_offsets", "lengths", "key_lengths"),
    "dense": ("array",),
    "select": ("indices",),
    "sparse": ("array",),
    "predicate": ("fn",),
}

_TENSOR_OPERATORS = {
    **dict.fromkeys(("__and__", "__rand__", "and_", "bitwise_and"), "&"),
    **dict.fromkeys(("__or__", "__ror__", "or_", "bitwise_or"), "|"),
}


class Mask:
    """Says which keys each query sees. Combine masks with ``&``, ``|`` and ``~``.

    A mask refers to the arrays it was given, and reads them anew in every call.
    """

    # The expression is flat, so that it passes through compilers as plain arguments: `_steps` names
    # its leaves and operators in postfix order, and each leaf takes its share of the other two.
    __slots__ = ("_arrays", "_numbers", "_steps")
    __array_ufunc__ = None  # Makes `array & mask` come here.

    def __init__(
        self, _steps: str, _numbers: tuple[int, ...], _arrays: tuple[Array | None, ...]
    ) -> None:
        self._steps = _steps
        self._numbers = _numbers
        self._arrays = _arrays
        if not is_compiling():
            register_pytree(Mask)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, (self._steps, self._numbers, self._arrays)

    def to_dense(
        self,
        query_length: int,
        key_length: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
    ) -> NDArray[np.bool_]:
        """Which pairs are visible, as ``[B, H, Lq, Lk]`` with size 1 where B or H doesn't matter.

        ``batch`` and ``heads`` are needed only for a `predicate` that reads ``b`` or ``h``.
        """
        from ._dense import to_dense

        return to_dense(self, query_length, key_length, batch, heads)

    def __and__(self, other: Mask | Array) -> Mask:
        return _join(self, as_mask(other), "&")

    def __rand__(self, other: Array) -> Mask:
        return _join(as_mask(other), self, "&")

    def __or__(self, other: Mask | Array) -> Mask:
        return _join(self, as_mask(other), "|")

    def __ror__(self, other: Array) -> Mask:
        return _join(as_mask(other), self, "|")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """torch.compile comes here for ``mask & tensor``, and never to the methods above."""
        symbol = _TENSOR_OPERATORS.get(function.__name__)
        if symbol is None or kwargs:
            return NotImplemented
        return _join(as_mask(args[0]), as_mask(args[1]), symbol)

    def __invert__(self) -> Mask:
        if self._steps.endswith(" ~"):
            return Mask(self._steps[:-2], self._numbers, self._arrays)
        return Mask(self._steps + " ~", self._numbers, self._arrays)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Mask has no truth value. Combine masks with &, | and ~, not and/or/not.")

    def __repr__(self) -> str:
        numbers = iter(self._numbers)
        stack: list[str] = []
        for step in self._steps.split():
            if step == "~":
                stack.append("~" + stack.pop())
            elif step in "&|":
                second = stack.pop()
                stack.append(f"({stack.pop()} {step} {second})")
            elif step == "window":
                stack.append(_window_text(next(numbers), next(numbers), next(numbers)))
            else:
                if step == "alibi":
                    next(numbers)
                stack.append(f"{step}(...)")
        return stack[0][1:-1] if stack[0].startswith("(") else stack[0]


def causal(align: Align = "top_left") -> Mask:
    """Query ``i`` sees key ``j`` when ``j <= i``.

    With ``align="bottom_right"``, when ``j <= i + len_k - len_q``. Positions and lengths are those
    of the sequence that a `padding`, `documents` or `ragged` mask joined by ``&`` defines.
    """
    return window(None, 0, align)


def window(left: int | None, right: int | None, align: Align = "top_left") -> Mask:
    """Query ``i`` sees key ``j`` when ``i - left <= j <= i + right``. ``None`` is unbounded.

    ``align`` and the counting of positions are as for `causal`.
    """
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align is {align!r}; expected 'top_left' or 'bottom_right'.")
    numbers = (_reach(left, "left"), _reach(right, "right"), int(align == "bottom_right"))
    return Mask("window", numbers, ())


def prefix(lengths: int | Array) -> Mask:
    """Every query sees the first ``lengths[b]`` keys of its sequence, or one number of them."""
    return _indexed("prefix", lengths)


def alibi(slopes: Array, align: Align) -> Mask:
    """Hides nothing, and adds ``-slopes[b, h] * |i - j|``, lined up as for `causal`."""
    return Mask("alibi", (int(align == "bottom_right"),), (slopes,))


def padding(key_lengths: Array, query_lengths: Array | None = None) -> Mask:
    """Batch row ``b`` has ``key_lengths[b]`` real keys, and ``query_lengths[b]`` real queries."""
    return _indexed("padding", key_lengths, query_lengths)


def documents(ids: Array, key_ids: Array | None = None) -> Mask:
    """A query sees the keys whose id equals its own, unless that is negative.

    Ids have shape ``[L]`` or ``[B, L]``. A document need not be contiguous.
    """
    return _indexed("documents", ids, key_ids)


def ragged(
    offsets: Array,
    key_offsets: Array | None = None,
    *,
    lengths: Array | None = None,
    key_lengths: Array | None = None,
) -> Mask:
    """Sequence ``s`` lies from ``offsets[s]`` to ``offsets[s + 1]``, and sees only itself.

    ``lengths`` leaves a gap at the end of each slot. Without ``key_offsets``, keys are laid out as
    queries are.
    """
    return _indexed("ragged", offsets, key_offsets, lengths, key_lengths)


def dense(array: Array) -> Mask:
    """A mask given pair by pair, in an array that broadcasts to ``[B, H, Lq, Lk]``.

    Bool and integer entries show a pair unless they are zero. Float entries are added to the
    scores, and hide a pair where they are ``-inf``, or lie 8,192 or more below the largest entry
    among the row's otherwise visible keys.

    In a sparse tensor of PyTorch or a sparse matrix of SciPy, entries that are not stored are
    hidden, and the stored ones are read as above.
    """
    if is_plain_tensor(array):
        return Mask("dense", (), (array,))
    if type(array).__name__ == "CausalBias":  # A tensor whose entries mean nothing.
        raise TypeError("mask is PyTorch's CausalBias; expected causal(), with its alignment.")
    if is_sparse(array):
        return Mask("sparse", (), (array,))
    array = as_traceable(array)
    if not (is_tensor(array) or is_jax(array)):
        converted = to_numpy(array, "mask")
        if converted.dtype.kind in "OUS":
            advice = " Wrap a function in predicate()." if callable(array) else ""
            kind = type(array).__name__
            raise TypeError(f"mask is a {kind}; expected a Mask or an array.{advice}")
        array = converted
    return Mask("dense", (), (array,))


def select(indices: Array) -> Mask:
    """Query ``i`` sees the keys listed in ``indices[..., i, :]``.

    The leading axes broadcast to ``[B, H, Lq]``. Negative entries are blanks, and a repeat counts
    once.
    """
    return _indexed("select", indices)


def predicate(fn: Predicate) -> Mask:
    """Query ``i`` of head ``h`` in batch row ``b`` sees key ``j`` when ``fn(b, h, i, j)`` is true.

    With tensors as inputs, ``fn`` runs under ``torch.vmap``, as a FlexAttention ``mask_mod`` does,
    and with JAX arrays under ``jax.vmap``. With NumPy inputs it gets index arrays that broadcast
    against each other. It is evaluated in strips, in every call that plans the mask.
    """
    if not callable(fn):
        raise TypeError(f"predicate: fn is a {type(fn).__name__}; expected fn(b, h, i, j).")
    return Mask("predicate", (), (fn,))


def as_mask(value: Mask | Array) -> Mask:
    return value if isinstance(value, Mask) else dense(value)


def _join(a: Mask, b: Mask, operator: str) -> Mask:
    return Mask(f"{a._steps} {b._steps} {operator}", a._numbers + b._numbers, a._arrays + b._arrays)


def _reach(distance: int | None, side: str) -> int:
    if distance is None:
        return UNBOUNDED
    distance = read_integer(distance, f"window: {side}")
    if distance < 0:
        raise ValueError(f"window: {side} is {distance}; expected 0 or more, or None for no bound.")
    return min(distance, 2**62)


def _window_text(left: int, right: int, bottom_right: int) -> str:
    arguments = [str(None if side == UNBOUNDED else side) for side in (left, right)]
    is_causal = arguments == ["None", "0"]
    arguments = [] if is_causal else arguments
    if bottom_right:
        arguments.append("align='bottom_right'")
    return f"{'causal' if is_causal else 'window'}({', '.join(arguments)})"


def _indexed(kind: str, *values: Array | None) -> Mask:
    names = ARRAY_ARGUMENTS[kind]
    if values[0] is None:
        raise TypeError(f"{kind}: {names[0]} is None; expected integers.")
    arrays = [_indices(value, f"{kind}: {name}") for name, value in zip(names, values, strict=True)]
    return Mask(kind, (), tuple(arrays))


def _indices(value: Array | None, argument: str) -> Array | None:
    if value is None:
        return None
    value = as_traceable(value)
    if is_tensor(value):
        is_integer = not (value.is_floating_point() or value.is_complex())
    else:
        value = value if is_jax(value) else to_numpy(value, argument)
        if value.size == 0:  # NumPy reads an empty list as floats.
            return np.zeros(value.shape, np.int64)
        is_integer = value.dtype.kind in "iub"
    if not is_integer:
        raise TypeError(f"{argument} has dtype {value.dtype}; expected integers.")
    return value
