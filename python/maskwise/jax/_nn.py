"""jax.nn.dot_product_attention, with its conventions, on our kernels."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .. import _core
from .._base.arrays import is_tracer
from .._base.options import Options, read_integer, read_options
from .._calls.plan import Plan
from .._masks import Mask, causal, dense, padding, window
from ._attend import as_array, gather, run
from ._passes import Call, Operands

_Arguments = ParamSpec("_Arguments")


@functools.cache
def _has_unusable_gpu() -> bool:
    gpus = [x.local_hardware_id for x in jax.local_devices() if x.platform == "gpu"]
    if obstacle := next(filter(None, map(_core.gpu_obstacle, gpus)), None):
        warnings.warn(f"maskwise: jax.nn runs the calls on a GPU: {obstacle}", stacklevel=3)
    return bool(obstacle)


def _or_original(ours: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """A traced call doesn't know its device yet, so both ways are traced."""

    @functools.wraps(ours)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Any:
        is_ours_alone = options.get("dropout_rate") or any(
            isinstance(x, Mask | Plan) for x in (*arguments, *options.values())
        )
        if is_ours_alone or not _has_unusable_gpu():
            return ours(*arguments, **options)
        shared = {name: x for name, x in options.items() if not name.startswith("dropout")}
        return jax.lax.platform_dependent(
            cpu=functools.partial(ours, *arguments, **options),
            default=functools.partial(jax.nn.dot_product_attention, *arguments, **shared),
        )

    return call


@_or_original
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | Plan | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
) -> Any:
    """``jax.nn.dot_product_attention``, with dropout, and a `Mask` or `Plan` as ``mask``.

    As there, inputs are ``[B, L, H, D]`` or ``[L, H, D]``, masks are top-left, a query that sees
    no key gives the mean of all values, and one past ``query_seq_lengths`` gives 0.
    """
    if implementation is not None:
        raise ValueError(
            f"implementation is {implementation!r}, but maskwise runs its own kernels; expected "
            "None."
        )
    if dropout_rate and dropout_rng is None:
        raise ValueError(
            f"dropout_rate is {dropout_rate} but dropout_rng is None; expected a key. In a Flax "
            "module, use maskwise.jax.flax_attention, which knows when it is deterministic."
        )
    query = as_array(query, "query")
    q, k, v = _batched(query, "query"), _batched(key, "key"), _batched(value, "value")
    if is_tracer(scale):  # Under jit, even 1 / jnp.sqrt(size) is.
        q, scale = (q * jnp.asarray(scale, jnp.result_type(q, "float32"))).astype(q.dtype), 1.0
    if bias is not None:
        bias = as_array(bias, "bias")
        bias = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(jnp.float32)

    query_lengths = _lengths(query_seq_lengths, q, "query_seq_lengths")
    key_lengths = _lengths(key_value_seq_lengths, k, "key_value_seq_lengths")
    parts = _window(local_window_size) + [causal()] * bool(is_causal)
    if query_lengths is not None or key_lengths is not None:
        parts.append(padding([k.shape[1]] if key_lengths is None else key_lengths, query_lengths))
    options = read_options("bshd", scale, None, dropout_rate)
    operands = gather((q, k, v, bias, None), join_masks(mask, parts), options, dropout_rng)
    out, residual = attend_as_jax(options, return_residual, operands, query_lengths)
    out = out.reshape(*query.shape[:-1], v.shape[-1])
    return (out, residual.reshape(query.shape[:-1])) if return_residual else out


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend_as_jax(
    options: Options, with_residual: bool, operands: Operands, query_lengths: Array | None
) -> tuple[Array, Array | None]:
    """JAX and Flax hide a pair by a finite score, so a row with no other weighs all keys alike.

    The -inf that marks such a row stays inside this one program, or jax.debug_infs would raise.
    """
    q, v = operands.q, operands.v
    out, lse = run(Call(options, True), operands)
    lse = jax.lax.stop_gradient(lse).swapaxes(1, 2)
    is_empty = lse == -jnp.inf
    if query_lengths is not None:
        is_empty &= (jnp.arange(q.shape[1])[None] < query_lengths[:, None])[:, :, None]
    if v.size > 0:
        mean = v.mean(1, keepdims=True)[:, :, :, None]
        grouped = out.reshape(*out.shape[:2], v.shape[2], out.shape[2] // v.shape[2], out.shape[3])
        out = jnp.where(is_empty.reshape(*grouped.shape[:-1], 1), mean, grouped).reshape(out.shape)
    hidden_score = -0.7 * float(jnp.finfo(jnp.float32).max)  # What jax.nn gives a hidden pair.
    return out, jnp.maximum(lse, hidden_score).astype(q.dtype) if with_residual else None


def _batched(value: ArrayLike, argument: str) -> Array:
    array = as_array(value, argument)
    if array.ndim > 4:
        raise ValueError(
            f"{argument} has shape {array.shape}; expected [B, L, H, D] or [L, H, D]. Use jax.vmap "
            "for more axes."
        )
    return jax.lax.expand_dims(array, range(4 - array.ndim))


def _lengths(value: ArrayLike | None, tokens: Array, argument: str) -> Array | None:
    if value is None:
        return None
    lengths = as_array(value, argument)
    if lengths.shape != tokens.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{argument} has dtype {lengths.dtype} and shape {lengths.shape}; expected "
            f"{tokens.shape[0]} integers, one for each batch row."
        )
    return jnp.clip(lengths.astype(int), 0, tokens.shape[1])


def _window(size: Any) -> list[Mask]:
    """A negative reach is no open side here: it moves that edge past the query."""
    if size is None:
        return []
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is {size}; expected an integer or (left, right).")
    left, right = (read_integer(side, "local_window_size") for side in sides)
    parts = [window(left if left >= 0 else None, right if right >= 0 else None)]
    if left < 0:
        parts.append(~window(None, -left - 1))
    if right < 0:
        parts.append(~window(-right - 1, None))
    return parts


def join_masks(mask: Any, parts: list[Mask]) -> Mask | Plan | None:
    if isinstance(mask, Plan):
        if parts:
            raise ValueError(
                "mask is a Plan, which is finished, so is_causal, local_window_size and the "
                "lengths can't join it. Include them in the mask that is planned."
            )
        return mask
    if mask is not None and not isinstance(mask, Mask):
        mask = as_array(mask, "mask")
        if mask.dtype != jnp.bool_:
            raise ValueError(
                f"mask has dtype {mask.dtype}; expected bool. Numbers to add go in bias. For "
                "Flax's masks of ones and zeros, use maskwise.jax.flax_attention."
            )
        mask = dense(mask)
    masks = parts if mask is None else [mask, *parts]
    return functools.reduce(operator.and_, masks) if masks else None
