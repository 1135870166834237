"""Evaluates a predicate inside the traced program, a strip of queries at a time, into bits."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from .._base.options import Shape
from .._masks.predicates import USAGE, Predicate, one_boolean

STRIP_PAIRS = 2**20


def _look_up(bits: Array, b: Any, h: Any, i: Any, j: Any) -> Any:
    """`bits` is [B, H, Lq, bytes], with size 1 where the predicate ignores an index.

    Key j is bit j % 8 of byte j // 8.
    """
    row = (0 if size == 1 else x for x, size in zip((b, h, i), bits.shape, strict=False))
    return np.asarray(bits)[(*row, j // 8)] >> j % 8 & 1 == 1


def bits_of(evaluated: Any) -> Any:
    return evaluated.args[0]


def evaluate(predicate: Predicate, shape: Shape) -> Predicate:
    """Returns a predicate that looks its answers up, and whose bits are a pytree's leaf.

    As in FlexAttention, the predicate sees scalars, and vmap makes it work on many.
    """
    if getattr(predicate, "func", None) is _look_up:
        return predicate

    for_one_pair = partial(_ask, predicate)
    program = jax.make_jaxpr(for_one_pair)(*[jnp.int32(0)] * 4).jaxpr
    read = {id(variable) for equation in program.eqns for variable in equation.invars}
    sizes = [n if id(x) in read else 1 for x, n in zip(program.invars, shape, strict=True)]
    batch, heads, queries, keys = *sizes[:3], shape[3]
    if 0 in shape:
        return Partial(_look_up, jnp.zeros((1, 1, 1, math.ceil(keys / 8)), jnp.uint8))

    mapped: Any = for_one_pair
    for axis in (3, 1, 0):
        mapped = jax.vmap(mapped, tuple(0 if other == axis else None for other in range(4)))

    def for_one_query(query: Array) -> Array:
        answers = mapped(_indices(batch), _indices(heads), query, _indices(keys))
        return jnp.packbits(answers, axis=-1, bitorder="little")

    strip = min(queries, max(1, STRIP_PAIRS // (batch * heads * keys)))
    bits = jax.lax.map(for_one_query, _indices(queries), batch_size=strip)
    return Partial(_look_up, jnp.moveaxis(bits, 0, 2))


def _indices(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)


def _ask(predicate: Predicate, *pair: Array) -> Array:
    try:
        answer = predicate(*pair)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            "predicate: fn branches on its indices, but they are traced. In place of if, and, or "
            f"and not, use &, | and ~, {USAGE}."
        ) from error
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "predicate: fn hands its indices to NumPy, but they are JAX arrays, as the inputs are. "
            "Make the tables that it reads JAX arrays too, with jnp.asarray()."
        ) from error
    return jnp.asarray(one_boolean(answer, Array | np.ndarray | np.generic | bool))
