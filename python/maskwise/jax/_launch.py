"""One call of an XLA handler, whose arrays have a letter for each axis.

``b`` is the batch, ``h`` the query heads, ``g`` the key heads, ``i`` the queries, ``j`` the keys,
and ``d`` and ``e`` the head sizes of k and v. ``r`` is a table's distances. Capitals are axes that
vmap added, which come first. A digit is a fixed size, so ``1`` broadcasts, and ``.`` is an axis
that no result has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .._base.options import Options


@dataclass(frozen=True)
class Launch:
    """bindings/xla.cpp gives the order of operands and results. None is one that is left out."""

    target: str
    operands: tuple[str | None, ...]
    results: tuple[tuple[str, np.dtype[Any]] | None, ...]
    steps: str
    numbers: tuple[int, ...]
    options: Options
    tf32: bool
    mapped: int = 0

    @property
    def operand_axes(self) -> list[str]:
        return [axes for axes in self.operands if axes is not None]

    @property
    def result_axes(self) -> list[str]:
        return [result[0] for result in self.results if result is not None]

    def sizes(self, operands: Sequence[Any]) -> dict[str, int]:
        sizes = {"1": 1, "2": 2}
        for axes, operand in zip(self.operand_axes, operands, strict=True):
            sizes.update(zip(axes, operand.shape, strict=True))
        return sizes

    def with_mapped_axis(self, is_mapped: Sequence[bool]) -> "Launch":
        letter, flags = chr(ord("A") + self.mapped), iter(is_mapped)
        operands = [
            None if axes is None else (letter if next(flags) else "1") + axes
            for axes in self.operands
        ]
        results = [result and (letter + result[0], result[1]) for result in self.results]
        return replace(
            self, operands=tuple(operands), results=tuple(results), mapped=self.mapped + 1
        )


def start(launch: Launch, *operands: Array) -> list[Array]:
    """Runs on whole arrays, or on one device's part of them."""
    sizes, like = launch.sizes(operands), jax.typeof(operands[0])
    manual: dict[str, Any] = {}
    if like.manual_axis_type.varying:  # Inside shard_map, results vary as the operands do.
        sharding = NamedSharding(like.sharding.mesh, PartitionSpec())
        manual = {"sharding": sharding, "manual_axis_type": like.manual_axis_type}
    results = [
        jax.ShapeDtypeStruct([sizes[letter] for letter in axes], dtype, **manual)
        for axes, dtype in filter(None, launch.results)
    ]
    layout, scale, softcap, dropout = launch.options
    call = jax.ffi.ffi_call(launch.target, results)
    return list(
        call(
            *operands,
            given=np.array([x is not None for x in launch.operands], np.uint8),
            wanted=np.array([x is not None for x in launch.results], np.uint8),
            mapped=np.int32(launch.mapped),
            steps=launch.steps,
            numbers=np.array(launch.numbers, np.int64),
            layout=np.int32(layout),
            scale=np.array([] if scale is None else [scale], np.float64),
            softcap=np.array([] if softcap is None else [softcap], np.float64),
            dropout=np.float64(dropout),
            tf32=launch.tf32,
        )
    )


def label(letters: str, shape: Sequence[int]) -> str:
    """Lines letters up with a shape from the right, as broadcasting does."""
    own = letters[len(letters) - len(shape) :]
    return "".join("1" if size == 1 else x for x, size in zip(own, shape, strict=True))
