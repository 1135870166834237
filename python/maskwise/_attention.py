"""The entry points: they read the plain arguments, and pick the framework's adapter."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, TypeVar, cast, overload

import numpy as np

from ._base.arrays import Array, Inputs, is_compiling, is_jax, is_tensor, is_tracer
from ._base.options import read_options, read_seed
from ._calls import numpy
from ._calls.one_hot import by_one_hot_values
from ._calls.plan import Plan, make_plan, read_mask
from ._masks import Mask, arrays_of
from ._masks.mask import takes_table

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
        bias: Added to the scores. An array that broadcasts to ``[B, H, Lq, Lk]``, an `alibi` or
            a `relative_bias`.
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
    if bias is not None or not (mask is None or type(mask) is Mask):  # Spares a call.
        mask, bias = read_mask(mask, bias)
    inputs = q, k, v, bias, sinks
    if not is_tensor(q):
        if "jax" in sys.modules and _needs_jax(inputs, mask, seed):
            from .jax._attend import attend

            return attend(inputs, mask, options, seed, return_lse)
        seed = None if seed is None else read_seed(seed)
        return numpy.attend(inputs, mask, options, seed, return_lse)
    if seed is not None and type(seed) is not int:  # Reading an int would fix it in a graph.
        seed = read_seed(seed)
    # An import statement shows in a small call, and torch.compile warns of a cache.
    adapter = _torch_adapter() if is_compiling() else _kept_torch_adapter()
    return adapter(inputs, mask, options, seed, return_lse)


def _torch_adapter() -> Callable[..., Array]:
    import maskwise.torch._attend as adapter

    return adapter.attend


_kept_torch_adapter = cache(_torch_adapter)


def attention_weights(
    q: ArrayT,
    k: ArrayT,
    mask: Mask | Plan | Array | None = None,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhsd",
) -> ArrayT:
    """The ``[B, H, Lq, Lk]`` weights by which `attention` would multiply the values.

    They have the kind and dtype of ``q``, and are 0 at hidden pairs. With ``dropout`` and the same
    ``seed``, they are those that `attention` keeps, scaled up.
    """
    options = read_options(layout, scale, softcap, dropout)
    mask, bias = read_mask(mask, bias)
    inputs = q, k, k, bias, sinks
    adapter: Any
    if is_tensor(q):
        import maskwise.torch._weights as of_tensors

        adapter, functions = of_tensors, sys.modules["torch"]
    elif "jax" in sys.modules and _needs_jax(inputs, mask, seed):
        import maskwise.jax._attend as of_jax

        adapter, functions = of_jax, sys.modules["jax"].numpy
    else:
        adapter, functions = numpy, np
    if seed is not None and (is_tensor(q) or adapter is numpy):
        seed = read_seed(seed)
    # The gradient of a pair's bias is weight * (dO . v - dO . out + dlse). So it is the weight when
    # v and dO are a single 1 and dlse is the output. But a table takes the place of that bias.
    if not takes_table(mask):
        return cast(ArrayT, adapter.weights(inputs, mask, options, seed))
    attend = partial(adapter.attend, mask=mask, options=options, seed=seed, return_lse=False)
    return cast(ArrayT, by_one_hot_values(attend, functions, inputs, options))


def plan(mask: Mask | Array | None, q: Array, k: Array, *, layout: str = "bhsd") -> Plan:
    """Does the mask's work once, for reuse across layers and steps.

    Only the shapes of ``q`` and ``k`` are read. The plan serves every call with the same batch
    size, query heads and lengths, whatever its layout, dtype and head size.
    """
    if is_tensor(q):
        import maskwise.torch._planning as adapter

        return adapter.plan(mask, q, k, layout)
    if is_jax(q) or is_jax(k):
        from .jax._masks import plan as plan_arrays

        return plan_arrays(mask, q, k, layout)
    return make_plan(mask, q, k, layout, q)


def _needs_jax(inputs: Inputs, mask: object, seed: object) -> bool:
    """JAX code mixes NumPy arrays in freely, so q alone doesn't tell."""
    others = (*inputs[3:], seed, *(arrays_of(mask) if isinstance(mask, Mask) else ()))
    return any(map(is_jax, inputs[:3])) or any(map(is_tracer, others))
