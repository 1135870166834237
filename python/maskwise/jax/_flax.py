"""The attention_fn of Flax's linen and nnx modules. It imports nothing of Flax."""

import math
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.options import read_options
from .._calls.plan import Plan
from .._masks import Mask, causal, dense
from ._attend import as_array, gather
from ._nn import attend_as_jax, join_masks


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | Mask | Plan | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
) -> Array:
    """Flax's ``dot_product_attention``, whose ``mask`` may also be a `Mask` or a `Plan`.

    Inputs are ``[batch..., L, H, D]``, and a `Mask` counts all the batch axes as one. The softmax
    is in float32 or wider, which meets ``force_fp32_for_softmax``. A ``precision`` rules TF32 out.
    """
    for argument, given in (
        ("module (sow_weights)", module),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if given is not None:
            raise ValueError(f"{argument} is given, but maskwise never stores attention weights.")
    inputs = as_array(query, "query"), as_array(key, "key"), as_array(value, "value")
    batch = inputs[0].shape[:-3]
    if any(x.ndim < 3 or x.shape[:-3] != batch for x in inputs):
        raise ValueError(
            f"query, key and value have shapes {', '.join(str(x.shape) for x in inputs)}; expected "
            "[batch..., L, H, D] with the same batch axes."
        )
    dtype = jnp.result_type(*inputs) if dtype is None else dtype
    q, k, v = (_one_batch_axis(x.astype(dtype), batch) for x in inputs)
    if bias is not None:
        bias = _one_batch_axis(as_array(bias, "bias"), batch)
    if mask is not None and not isinstance(mask, Mask | Plan):
        mask = dense(_one_batch_axis(as_array(mask, "mask").astype(bool), batch))
    mask = join_masks(mask, [causal()] * bool(is_causal))

    options = read_options("bshd", None, None, 0.0 if deterministic else dropout_rate)
    operands = gather((q, k, v, bias, None), mask, options, dropout_rng, broadcast_dropout)
    with nullcontext() if precision is None else jax.default_matmul_precision("highest"):
        out: Array = attend_as_jax(options, False, operands, None)[0]
    return out.reshape(*batch, *out.shape[1:])


def _one_batch_axis(array: Array, batch: tuple[int, ...]) -> Array:
    own, rest = array.shape[:-3], array.shape[-3:]
    if math.prod(own) == 1:
        return array.reshape(1, *rest)
    return jnp.broadcast_to(array, (*batch, *rest)).reshape(math.prod(batch), *rest)
