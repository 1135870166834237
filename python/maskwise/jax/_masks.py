"""Splits a Mask into the handler's operands and the static program that reads them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import is_tensor
from .._masks import ARRAY_ARGUMENTS, Mask
from .._pytrees import refuse_wrapping
from .._sparse import describe_sparse
from ._predicates import evaluate

Shape: TypeAlias = tuple[int, int, int, int]

# The axes that the arrays of each leaf broadcast to, in the letters of _kernel.py.
_AXES = {
    "prefix": "b",
    "padding": "b",
    "documents": "b.",
    "ragged": "b.",
    "dense": "bh..",
    "select": "bh..",
    "predicate": "bh..",
    "sparse": ".",
}


@dataclass(frozen=True)
class Program:
    """As a Mask's. A predicate's array is its bits; a matrix's are rows, columns and values."""

    steps: str = ""
    numbers: tuple[int, ...] = ()
    axes: tuple[str, ...] = ()
    """For each array."""
    biases: tuple[int, ...] = ()
    """Which arrays are float masks that & joins to the whole."""


def steps_with_arrays(mask: Mask) -> Iterator[tuple[str, list[Any]]]:
    arrays = iter(mask._arrays)
    for step in mask._steps.split():
        yield step, [next(arrays) for _ in ARRAY_ARGUMENTS.get(step, ())]


def to_jax(mask: Mask, shape: Shape) -> Mask:
    """The same mask, in arrays that can't change, and with its predicates evaluated."""
    arrays = [_convert(step, x, shape) for step, own in steps_with_arrays(mask) for x in own]
    return Mask(mask._steps, mask._numbers, tuple(arrays))


def split(mask: Mask | None, shape: Shape) -> tuple[Program, tuple[Array | None, ...]]:
    if mask is None:
        return Program(), ()
    own_numbers = iter(mask._numbers)
    numbers: list[int] = []
    arrays: list[Any] = []
    axes: list[str] = []
    biases: list[list[int]] = []  # A stack, with an entry for each operand of the expression.
    for step, own in steps_with_arrays(to_jax(mask, shape)):
        if step in ("&", "|", "~"):
            joined = biases.pop() + ([] if step == "~" else biases.pop())
            biases.append(joined if step == "&" else [])
            continue
        is_bias = step == "dense" and jnp.issubdtype(own[0].dtype, jnp.floating)
        biases.append([len(arrays)] if is_bias else [])
        if step == "window":
            numbers += [next(own_numbers) for _ in range(3)]
        elif step == "predicate":
            own = [own[0].bits]
        elif step == "sparse":
            matrix_shape, coordinates, values = describe_sparse(own[0])
            numbers += matrix_shape
            own = [_as_array(descriptor[-1]) for descriptor in (*coordinates, values)]
        arrays += own
        axes += [_AXES[step] for _ in own]
    return Program(mask._steps, tuple(numbers), tuple(axes), tuple(biases[0])), tuple(arrays)


def _convert(step: str, array: Any, shape: Shape) -> Any:
    if step == "predicate":
        return evaluate(array, shape)
    if step != "sparse":
        return None if array is None else _as_array(array)
    if is_tensor(array) or array.ndim != 2:
        raise TypeError(
            f"mask is a sparse {type(array).__name__} of shape {tuple(array.shape)}; with JAX "
            "inputs, expected a SciPy matrix with two axes. For more, use select()."
        )
    return array.copy()


def _as_array(array: Any) -> Array:
    if isinstance(array, Array):
        return array
    array = np.asarray(array)
    refuse_wrapping(array)
    return jnp.array(array)  # A copy, since the call may run after the original has changed.
