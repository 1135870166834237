"""The table of leaves, and their constructors. bindings/leaves.cpp has a row for each too."""

from typing import Literal, TypeAlias

import numpy as np

from .._base.arrays import Array, as_traceable, is_jax, is_tensor, to_numpy
from .._base.options import Sizes, read_count, read_integer, read_sizes
from .expression import KINDS, Kind, Node
from .mask import Bias, Mask, in_blocks
from .predicates import Predicate

Align: TypeAlias = Literal["top_left", "bottom_right"]

UNBOUNDED = -1  # A window's open side, among its numbers.


def _window_text(left: int, right: int, bottom_right: int) -> str:
    arguments = [str(None if side == UNBOUNDED else side) for side in (left, right)]
    is_causal = arguments == ["None", "0"]
    arguments = [] if is_causal else arguments
    if bottom_right:
        arguments.append("align='bottom_right'")
    return f"{'causal' if is_causal else 'window'}({', '.join(arguments)})"


KINDS.update(
    window=Kind(numbers=3, text=_window_text),
    prefix=Kind(("lengths",), "b"),
    padding=Kind(("key_lengths", "query_lengths"), "b"),
    documents=Kind(("ids", "key_ids"), "b."),
    ragged=Kind(("offsets", "key_offsets", "lengths", "key_lengths"), "b."),
    tree=Kind(("parents",), "b.", blank=-1, is_read_by_host=True),
    dense=Kind(("mask",), "bh.."),
    select=Kind(("indices",), "bh..", blank=-1),
    sparse=Kind(("mask",), ".", is_opaque=True),
    predicate=Kind(("fn",), "bh..", is_opaque=True),
    dense_blocks=Kind(("mask",), "bh..", numbers=2),
    select_blocks=Kind(("indices",), "bh..", numbers=2, blank=-1),
    neighborhood=Kind(numbers=11),
    alibi=Kind(("slopes",), "bh", numbers=1),
    # In a call, the first of these is the second, and its table is the call's bias.
    relative_bias=Kind(("table",), "bh.", numbers=1),
    distances=Kind(numbers=1),
)


def causal(align: Align = "top_left") -> Mask:
    """Query ``i`` sees key ``j`` when ``j <= i``.

    With ``align="bottom_right"``, when ``j <= i + len_k - len_q``. Positions and lengths are those
    of the sequence that a `padding`, `documents` or `ragged` mask joined by ``&`` defines.
    """
    return Mask((Node("window", (UNBOUNDED, 0, _read_align(align))),), ())


def window(left: int | None, right: int | None, align: Align = "top_left") -> Mask:
    """Query ``i`` sees key ``j`` when ``i - left <= j <= i + right``. ``None`` is unbounded.

    ``align`` and the counting of positions are as for `causal`.
    """
    numbers = (_reach(left, "left"), _reach(right, "right"), _read_align(align))
    return Mask((Node("window", numbers),), ())


def prefix(lengths: int | Array) -> Mask:
    """Every query sees the first ``lengths[b]`` keys of its sequence, or one number of them."""
    return _indexed("prefix", lengths)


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


def tree(parents: Array) -> Mask:
    """A query sees itself and its ancestors.

    ``parents`` is ``[L]`` or ``[B, L]``: for each token an earlier one, or -1 for a root. The
    tokens are the last ``L`` keys, and the queries the last of those. Any keys before them are a
    cached prefix, from which the roots descend. A `window` or a `prefix` that is joined by ``&``
    counts depth.
    """
    return _indexed("tree", parents)


def neighborhood(
    shape: Sizes,
    size: Sizes,
    dilation: Sizes = 1,
    *,
    edges: Literal["shift", "clip"] = "shift",
    start: int = 0,
) -> Mask:
    """Tokens are a row-major grid of one to three axes, and each sees those around it.

    On each axis a query sees ``size`` keys, ``dilation`` apart, from ``size // 2`` steps before
    itself. Those two are one number, or one for each axis.

    Args:
        edges: At a border the window moves inward (``"shift"``), or is cut (``"clip"``).
        start: The grid's first token. Those outside it are in no pair: join their mask by ``|``.
    """
    if edges not in ("shift", "clip"):
        raise ValueError(f"neighborhood: edges is {edges!r}; expected 'shift' or 'clip'.")
    axes = read_sizes(shape, None, "neighborhood: shape")
    if not 1 <= len(axes) <= 3:
        raise ValueError(f"neighborhood: shape is {axes}; expected one to three axes.")
    sizes = read_sizes(size, len(axes), "neighborhood: size")
    steps = read_sizes(dilation, len(axes), "neighborhood: dilation")
    if edges == "shift" and any(a * b > n for a, b, n in zip(sizes, steps, axes, strict=True)):
        raise ValueError(
            f"neighborhood: size {sizes} with dilation {steps} doesn't fit shape {axes}. Make it "
            "smaller, or pass edges='clip'."
        )
    ones = (1,) * (3 - len(axes))
    last = int(edges == "clip"), read_count(start, "neighborhood: start")
    return Mask((Node("neighborhood", (*ones, *axes, *ones, *sizes, *ones, *steps, *last)),), ())


def select(indices: Array, block_size: Sizes = 1) -> Mask:
    """Query ``i`` sees the keys listed in ``indices[..., i, :]``.

    The leading axes broadcast to ``[B, H, Lq]``. Negative entries are blanks, and a repeat counts
    once. With ``block_size``, which is one number or those of queries and keys, each row is for a
    block of queries, and lists blocks of keys.
    """
    return in_blocks(_indexed("select", indices), block_size)


def predicate(fn: Predicate) -> Mask:
    """Query ``i`` of head ``h`` in batch row ``b`` sees key ``j`` when ``fn(b, h, i, j)`` is true.

    With tensors as inputs, ``fn`` runs under ``torch.vmap``, as a FlexAttention ``mask_mod`` does,
    and with JAX arrays under ``jax.vmap``. With NumPy inputs it gets index arrays that broadcast
    against each other. It is evaluated in strips, in every call that plans the mask.
    """
    if not callable(fn):
        raise TypeError(f"predicate: fn is a {type(fn).__name__}; expected fn(b, h, i, j).")
    return Mask((Node("predicate", (), 1),), (fn,))


def alibi(slopes: Array, align: Align = "top_left") -> Bias:
    """A ``bias`` of ``-slopes[h] * abs(j - i)``, with positions counted as for `causal`.

    ``slopes`` is ``[H]`` or ``[B, H]``, and gets no gradient.
    """
    return Bias((Node("alibi", (_read_align(align),), 1),), (_floats(slopes, "alibi: slopes"),))


def relative_bias(table: Array, align: Align = "top_left") -> Bias:
    """A ``bias`` of ``table[h, clamp(j - i, -R, R) + R]``, with positions counted as for `causal`.

    ``table`` is ``[H, 2R + 1]`` or ``[B, H, 2R + 1]``, and gets a gradient.
    """
    table = _floats(table, "relative_bias: table")
    if table.ndim not in (2, 3) or table.shape[-1] % 2 == 0:
        raise ValueError(
            f"relative_bias: table has shape {tuple(table.shape)}; expected (heads, 2R + 1), with "
            "an entry for each distance from -R to R."
        )
    return Bias((Node("relative_bias", (_read_align(align),), 1),), (table,))


def _floats(value: Array, argument: str) -> Array:
    is_list = isinstance(value, list | tuple)
    value = as_traceable(value)
    if not (is_tensor(value) or is_jax(value)):
        value = to_numpy(value, argument)
        value = value.astype(float) if is_list and value.dtype.kind in "iu" else value
    if "float" not in str(value.dtype):
        raise TypeError(f"{argument} has dtype {value.dtype}; expected floats.")
    return value


def _read_align(align: Align) -> int:
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align is {align!r}; expected 'top_left' or 'bottom_right'.")
    return int(align == "bottom_right")


def _reach(distance: int | None, side: str) -> int:
    if distance is None:
        return UNBOUNDED
    distance = read_integer(distance, f"window: {side}")
    if distance < 0:
        raise ValueError(f"window: {side} is {distance}; expected 0 or more, or None for no bound.")
    return min(distance, 2**62)


def _indexed(kind: str, *values: Array | None) -> Mask:
    names = KINDS[kind].arrays
    if values[0] is None:
        raise TypeError(f"{kind}: {names[0]} is None; expected integers.")
    arrays = list(values)
    for place, value in enumerate(values):
        if value is not None:
            arrays[place] = _indices(value, f"{kind}: {names[place]}")
    return Mask((Node(kind, (), len(names)),), tuple(arrays))


def _indices(value: Array, argument: str) -> Array:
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
