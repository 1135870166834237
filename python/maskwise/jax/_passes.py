"""The two passes as functions that JAX can map, and differentiate once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from .._base.options import LAYOUTS, Options
from .._masks import Mask, arrays_of
from .._masks.expression import axes_of, split_biases, with_arrays, write_flat
from .._masks.mask import takes_table
from ._launch import Launch, label
from ._sharding import partitioned

_REFUSAL = (
    "mask holds a float array that needs a gradient where it can't get one, under {}. Join it to "
    "the whole mask by &, pass it as bias, or use jax.lax.stop_gradient."
)


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None
    sinks: Array | None
    seed: Array | None
    # What dropout knows each batch row and head by. Sharded with q, they tell a device its place.
    batch_ids: Array | None
    head_ids: Array | None
    mask: Mask | None


def _allows_tf32() -> bool:
    """Whether JAX's own float32 products may use it on a GPU, as they do by default."""
    coarse = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")
    return jax.default_matmul_precision.value in coarse


@dataclass(frozen=True)
class Call:
    """All that is static."""

    options: Options
    return_lse: bool
    tf32: bool = field(default_factory=_allows_tf32)

    def letters(self, heads: str, tokens: str, size: str) -> str:
        names = {"h": heads, "s": tokens, "t": tokens, "d": size, "b": "b"}
        return "".join(names[letter] for letter in LAYOUTS[self.options.layout])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(call: Call, operands: Operands) -> tuple[Array, Array | None]:
    """Returns the output, and the log-sum-exp as [B, H, Lq]."""
    out, lse, _ = _forward(call, operands)
    return out, lse


def _forward(call: Call, operands: Operands) -> list[Any]:
    sums = _sum_type(operands.q)
    results = [
        (call.letters("h", "i", "e"), operands.q.dtype),
        ("bhi", sums) if call.return_lse else None,
        ("bhi2", sums),
    ]
    return _run("maskwise_forward", call, operands, [], results)


def _backward(
    call: Call, operands: Operands, upstream: Sequence[Any], for_bias: bool, for_sinks: bool
) -> list[Any]:
    """`upstream` is the output, the statistics, and the gradients of the output and the lse."""
    q, bias = operands.q, operands.bias
    out = call.letters("h", "i", "e")
    results = [
        (call.letters("h", "i", "d"), q.dtype),
        (call.letters("g", "j", "d"), q.dtype),
        (call.letters("g", "j", "e"), q.dtype),
        (label(_bias_axes(operands), bias.shape), _sum_type(q))
        if for_bias and bias is not None
        else None,
        ("h", _sum_type(q)) if for_sinks else None,
    ]
    more = list(zip((out, "bhi2", out, "bhi"), upstream, strict=True))
    return _run("maskwise_backward", call, operands, more, results)


def _run(
    target: str, call: Call, operands: Operands, more: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    inputs = (call.letters(*axes) for axes in ("hid", "gjd", "gje"))
    mask = operands.mask
    steps, numbers, arrays = ("", (), ()) if mask is None else write_flat(mask)
    letters = (
        *inputs,
        _bias_axes(operands),
        "h",
        ".",
        "b",
        "h",
        *([] if mask is None else axes_of(mask)),
    )
    named = [*zip(letters, (*operands[:-1], *arrays), strict=True), *more]
    labels = tuple(None if x is None else label(axes, x.shape) for axes, x in named)
    known = {"2", *"".join(filter(None, labels))}
    labelled = tuple(
        result and ("".join(x if x in known else "1" for x in result[0]), result[1])
        for result in results
    )
    launch = Launch(target, labels, labelled, steps, numbers, call.options, call.tf32)
    found = iter(_once_differentiable(launch, *(x for _, x in named if x is not None)))
    return [result and next(found) for result in results]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _once_differentiable(launch: Launch, *operands: Array) -> list[Array]:
    return _mappable(launch, operands)


@_once_differentiable.defjvp
def _refuse_derivative(*_arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "maskwise's attention has first derivatives in reverse mode only: grad, vjp and jacrev. "
        "It has no jvp, hessian or gradient of a gradient."
    )


def _mappable(launch: Launch, operands: Sequence[Array]) -> list[Array]:
    """The handler loops over mapped axes, and reads an unmapped operand in place each time."""
    call = custom_vmap(lambda *arrays: partitioned(launch, arrays))

    @call.def_vmap
    def mapped(_size: int, is_mapped: Sequence[bool], *arrays: Array) -> Any:
        expanded = [x if flag else x[None] for x, flag in zip(arrays, is_mapped, strict=True)]
        results = _mappable(launch.with_mapped_axis(is_mapped), expanded)
        return results, [True] * len(results)

    return list(call(*operands))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Learned:
    bias: bool
    sinks: bool
    arrays: tuple[int, ...]
    """Places among the mask's arrays."""


def _attend_and_save(call: Call, primals: Any) -> tuple[tuple[Array, Array | None], Any]:
    def is_learned(primal: Any) -> bool:
        return primal is not None and primal.perturbed

    places: tuple[int, ...] = ()
    if primals.mask is not None:
        numbered = [i if is_learned(x) else None for i, x in enumerate(arrays_of(primals.mask))]
        mask = with_arrays(primals.mask, numbered)
        _, places = split_biases(mask, lambda place: place is not None, _REFUSAL)
    learned = _Learned(is_learned(primals.bias), is_learned(primals.sinks), places)
    operands = custom_vjp_primal_tree_values(primals)
    out, lse, statistics = _forward(call, operands)
    return (out, lse), (operands, learned, out, statistics)


def _gradients(call: Call, saved: Any, cotangents: Any) -> tuple[Any]:
    operands, learned, out, statistics = saved
    out_gradient, lse_gradient = (None if type(x) is SymbolicZero else x for x in cotangents)
    if out_gradient is None:
        out_gradient = jnp.zeros_like(out)
    upstream = (out, statistics, out_gradient, lse_gradient)
    gradients = _backward(call, operands, upstream, learned.bias, learned.sinks)

    # A float mask means what the bias does, so it gets its gradient by trading places with it.
    def by_trading(place: int) -> Array | None:
        arrays = list(arrays_of(operands.mask))
        stand_in = jnp.zeros_like(out, shape=()) if operands.bias is None else operands.bias
        array, arrays[place] = arrays[place], stand_in
        traded = operands._replace(bias=array, mask=with_arrays(operands.mask, arrays))
        return _fit(_backward(call, traded, upstream, True, False)[3], array)

    mask = None
    if learned.arrays:
        places = range(len(arrays_of(operands.mask)))
        found = [by_trading(place) if place in learned.arrays else None for place in places]
        mask = with_arrays(operands.mask, found)
    return (Operands._make([*map(_fit, gradients, operands), None, None, None, mask]),)


def _fit(gradient: Array | None, like: Any) -> Array | None:
    """Keys and values of batch size 1 serve every batch row, and get a gradient from each."""
    if gradient is None:
        return None
    if gradient.shape != like.shape:
        shared = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
        gradient = gradient.sum(shared, keepdims=True)
    gradient = gradient.astype(like.dtype)
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(gradient, sharding) if sharding.mesh.explicit_axes else gradient


def _bias_axes(operands: Operands) -> str:
    return "bhir" if takes_table(operands.mask) else "bhij"


def _sum_type(q: Array) -> np.dtype[Any]:
    return np.promote_types(q.dtype, np.float32)


attend.defvjp(_attend_and_save, _gradients, symbolic_zeros=True)
