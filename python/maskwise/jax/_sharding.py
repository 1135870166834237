"""Splits a call over devices by batch, heads and mapped axes, so that nothing is gathered."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from ._launch import Launch, start

Split: TypeAlias = dict[str, tuple[str, ...]]
"""The mesh axes that each factor is split over."""


def partitioned(launch: Launch, operands: Sequence[Array]) -> list[Array]:
    """Splits the call itself where the operands' types tell how, and otherwise has XLA ask.

    That needs a callback, which the persistent cache and jax.export can't store.
    """
    types = [jax.typeof(x) for x in operands]
    mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)
    # Inside shard_map, JAX can't tell a partitioner about the mesh axes that are left.
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    call: Callable[..., list[Array]] = partial(start if is_manual else _by_compiler, launch)
    if mesh is None:
        return call(*operands)
    _, on_one_device, results, wanted = _partition(launch, mesh, types, None)
    if mesh.explicit_axes == mesh.axis_names:
        specs = [x.spec for x in results]
        call = jax.shard_map(on_one_device, mesh=mesh, out_specs=specs, check_vma=False)
        operands = jax.sharding.reshard(tuple(operands), wanted)
    else:
        call = jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=results)
    return list(call(*operands))


def _factor(letter: str) -> str | None:
    """Key heads are split along with the query heads that they serve."""
    return "h" if letter == "g" else letter if letter in "bh" or letter.isupper() else None


def _choose_split(launch: Launch, mesh: Any, operands: Sequence[Any]) -> Split:
    """Follows the first operand that is split along each factor, as far as that divides it."""
    sizes = launch.sizes(operands)
    sizes["h"] = sizes.get("g", sizes.get("h", 1))
    split: Split = {}
    for axes, operand in zip(launch.operand_axes, operands, strict=True):
        for factor, entry in zip(map(_factor, axes), operand.sharding.spec, strict=False):
            if factor is None or entry is None or split.get(factor):
                continue
            split[factor] = ()
            for name in (entry,) if isinstance(entry, str) else entry:
                parts = math.prod(mesh.shape[x] for x in (*split[factor], name))
                if sizes[factor] % parts == 0 and all(name not in x for x in split.values()):
                    split[factor] += (name,)
    return split


def _shardings(mesh: Any, split: Split, arrays: Sequence[str]) -> list[NamedSharding]:
    return [
        NamedSharding(mesh, PartitionSpec(*(split.get(_factor(x) or "") or None for x in axes)))
        for axes in arrays
    ]


def _partition(launch: Launch, mesh: Any, operands: Sequence[Any], _results: Any) -> Any:
    split = _choose_split(launch, mesh, operands)

    def on_one_device(*parts: Array) -> list[Array]:
        results = start(launch, *parts)
        # The gradient of an input that devices share, such as a broadcast bias, is their sum.
        for index, axes in enumerate(launch.result_axes):
            shared = [x for f, names in split.items() if f not in map(_factor, axes) for x in names]
            if shared:
                results[index] = jax.lax.psum(results[index], tuple(shared))
        return results

    results, wanted = (
        _shardings(mesh, split, x) for x in (launch.result_axes, launch.operand_axes)
    )
    return mesh, on_one_device, results, tuple(wanted)


def _rule(launch: Launch, *_mesh_and_types: Any) -> str:
    """In einsum's notation. An axis that can't be split has a name that no other has."""

    def side(arrays: Sequence[str], prefix: str) -> str:
        return ", ".join(
            " ".join(_factor(x) or f"{prefix}{index}_{axis}" for axis, x in enumerate(axes))
            for index, axes in enumerate(arrays)
        )

    return f"{side(launch.operand_axes, 'in')} -> {side(launch.result_axes, 'out')}"


_by_compiler: Any = custom_partitioning(start, static_argnums=(0,))
_by_compiler.def_partition(_partition, sharding_rule=_rule)
