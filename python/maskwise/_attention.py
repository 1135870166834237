"""The attention function: it reads the plain arguments, and picks the framework's adapter."""

import sys
from typing import Literal, TypeVar, overload

from . import _numpy
from ._arrays import Array, is_jax, is_tensor, is_tracer
from ._masks import Mask, dense
from ._options import read_options, read_seed
from ._plan import Plan

ArrayT = TypeVar("ArrayT")


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    mask: Mask | Plan | Array | None = None,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhsd",
    return_lse: Literal[False] = False,
) -> ArrayT: ...


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    mask: Mask | Plan | Array | None = None,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhsd",
    return_lse: Literal[True],
) -> tuple[ArrayT, ArrayT]: ...


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Plan | Array | None = None,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhsd",
    return_lse: bool = False,
) -> Array:
    """Exact ``softmax(q kᵀ * scale + bias) v`` over the pairs that the mask shows.

    Args:
        q, k, v: NumPy, PyTorch or JAX arrays of one float dtype, with any strides. The heads of
            ``k`` and ``v`` divide those of ``q``, and the head size of ``v`` may differ.
        mask: A `Mask`, a `Plan`, or an array, which means ``dense(array)``.
        bias: Added to the scores. It broadcasts to ``[B, H, Lq, Lk]``.
        scale: ``1 / sqrt(head size)`` by default.
        dropout: The probability of dropping each pair.
        seed: Fixes the dropped pairs. Without it, tensors draw one from PyTorch's generator.
            JAX arrays need one, which may be a key.
        softcap: Scores become ``softcap * tanh(score / softcap)``, before bias and mask.
        sinks: ``[H]`` logits that join each row's softmax and carry no value.
        layout: ``"bhsd"``, ``"bshd"``, ``"sbhd"`` or ``"thd"``.
        return_lse: Also return each row's log-sum-exp, ``[B, H, Lq]`` or, for ``"thd"``,
            ``[H, T]``. It is float64 for float64 inputs, and otherwise float32.

    Returns:
        An array of the kind, dtype and layout of ``q``. A query that sees no key gives zeros.
    """
    options = read_options(layout, scale, softcap, dropout)
    if mask is not None and not isinstance(mask, (Mask, Plan)):
        mask = dense(mask)
    if not is_tensor(q):
        if _needs_jax((q, k, v), (bias, sinks, seed, *getattr(mask, "_arrays", ()))):
            from .jax._attend import attend

            return attend(q, k, v, mask, bias, sinks, options, seed, return_lse)
        seed = None if seed is None else read_seed(seed)
        return _numpy.attend(q, k, v, mask, bias, sinks, options, seed, return_lse)
    if seed is not None and type(seed) is not int:  # Reading an int would fix it in a graph.
        seed = read_seed(seed)
    import maskwise.torch._attend as adapter

    return adapter.attend(q, k, v, mask, bias, sinks, options, seed, return_lse)


def _needs_jax(inputs: tuple[Array, ...], others: tuple[Array, ...]) -> bool:
    """JAX code mixes NumPy arrays in freely, so q alone doesn't tell."""
    return "jax" in sys.modules and (any(map(is_jax, inputs)) or any(map(is_tracer, others)))
