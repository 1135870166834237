"""Attention on JAX arrays: checks the call, and turns all that may vary into operands."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.arrays import Inputs, is_tensor, is_tracer, to_numpy
from .._base.options import LAYOUTS, Options, as_rows, read_seed, scores_shape
from .._calls.checks import check_inputs
from .._calls.plan import Plan
from .._masks import Mask
from . import _passes
from ._masks import as_operand
from ._passes import Call, Operands


def attend(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: Any, return_lse: bool
) -> Any:
    return run(Call(options, return_lse), gather(inputs, mask, options, seed))


def weights(inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: Any) -> Any:
    return _weights(Call(options, True), gather(inputs, mask, options, seed))


@partial(jax.jit, static_argnums=0)
def _weights(call: Call, operands: Operands) -> Array:
    q, k, _, bias, _ = operands[:5]
    check_inputs(operands[:5], call.options, operands.mask)
    operands = operands._replace(v=jnp.ones_like(k, shape=(*k.shape[:-1], 1)))
    shape = scores_shape(q.shape, k.shape, call.options.layout)
    zeros = jnp.zeros(shape, jnp.promote_types(q.dtype, jnp.float32))
    (out, lse), backward = jax.vjp(
        lambda x: run(call, operands._replace(bias=x)), zeros if bias is None else zeros + bias
    )
    upstream = jnp.ones_like(out), as_rows(out, call.options.layout).astype(lse.dtype)
    found: Array = backward(upstream)[0]
    return found.astype(q.dtype)


def gather(
    inputs: Inputs, mask: Mask | Plan | None, options: Options, seed: Any, shared: bool = False
) -> Operands:
    """With `shared`, all batch rows and heads drop the same pairs."""
    q, k, v, bias, sinks = inputs
    q, k, v = as_array(q, "q"), as_array(k, "k"), as_array(v, "v")
    bias = None if bias is None else as_array(bias, "bias")
    sinks = None if sinks is None else as_array(sinks, "sinks")
    shape = scores_shape(q.shape, k.shape, options.layout)
    mask = None if mask is None else as_operand(mask, shape)

    words = None if seed is None else _seed_words(seed)
    dropping: tuple[Any, Any, Any] = None, None, None
    if 0 < options.dropout <= 1:
        if words is None:
            raise ValueError(
                f"dropout is {options.dropout} and seed is None, but JAX has no generator to draw "
                "from. Pass a key, such as jax.random.key(0)."
            )
        ids = np.zeros if shared else np.arange
        dropping = words, ids(shape[0], dtype=np.int32), ids(shape[1], dtype=np.int32)
    return Operands(q, k, v, bias, sinks, *dropping, mask)


def as_array(value: Any, argument: str) -> Array:
    if isinstance(value, Array):
        return value
    if is_tensor(value):
        raise TypeError(f"{argument} is a PyTorch tensor among JAX arrays; expected one kind.")
    if not hasattr(value, "__jax_array__"):
        value = to_numpy(value, argument)
        if value.dtype.kind in "OUS":
            raise TypeError(f"{argument} has dtype {value.dtype}; expected an array of numbers.")
    return jnp.array(value)


@partial(jax.jit, static_argnums=0)
def run(call: Call, operands: Operands) -> Any:
    check_inputs(operands[:5], call.options, operands.mask)
    out, lse = _passes.attend(call, _varying_alike(operands))
    if lse is None:
        return out
    return out, lse[0] if LAYOUTS[call.options.layout] == "thd" else lse


def _varying_alike(operands: Operands) -> Any:
    """Inside shard_map, marks each operand as differing between devices wherever another does.

    The gradient of one that the devices share is then summed over them.
    """

    def varying(array: Array) -> frozenset[str]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    names = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(names - varying(x))), to="varying"), operands
    )


def _seed_words(seed: Any) -> Any:
    """The seed's low and high halves. An integer drops the pairs that it does in PyTorch."""
    if not isinstance(seed, Array | np.ndarray):
        return np.array(divmod(read_seed(seed), 2**32)[::-1], np.uint32)
    is_raw_key = seed.dtype == np.uint32 and seed.shape in ((2,), (4,))
    if is_raw_key or (seed.shape == () and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)):
        return jax.random.bits(seed, (2,), jnp.uint32)
    if seed.shape != () or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise TypeError(
            f"seed has dtype {seed.dtype} and shape {seed.shape}; expected one key or one integer."
        )
    if not is_tracer(seed):
        return _seed_words(int(seed))
    return jnp.stack([seed, seed >> 16 >> 16]).astype(jnp.uint32)
