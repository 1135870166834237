"""Runs a Call on JAX arrays. Importing this gives JAX four CPU devices, for tests of sharding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import maskwise as mw
from calls import _from_layout, _to_layout, threads, to_numpy
from oracle import Oracle

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # The tests mostly wait for LLVM.


def to_jax(x):
    return jnp.asarray(to_numpy(x)) if torch.is_tensor(x) else x


def to_torch(x):
    return torch.tensor(np.asarray(x).astype(np.float64))


def arrays(*shapes, dtype=jnp.float32):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.standard_normal(shape).astype(dtype)) for shape in shapes]


@partial(jax.jit, static_argnames=("rows", "options"))
def _both_passes(inputs, mask, upstream, rows, options):
    def forward(inputs):
        out, lse = mw.attention(**inputs, mask=mask, return_lse=True, **dict(options))
        lse = lse.reshape(rows)
        return (out, None if upstream[1] is None else lse), lse

    (out, _), backward, lse = jax.vjp(forward, inputs, has_aux=True)
    return out, lse, backward(upstream)[0]


def run_jax(call, mask=None):
    """Both passes under jit, with the mask as an argument. Gives tensors by the oracle's names."""
    inputs = {name: to_jax(x) for name, x in call.differentiable().items()}
    inputs |= {name: to_jax(_to_layout(getattr(call, name), call.layout)) for name in "qkv"}
    upstream = to_jax(_to_layout(call.out_gradient, call.layout)), to_jax(call.lse_gradient)
    if mask is None and call.mask is not None:
        mask = jax.tree.map(to_jax, call.mask.build())
    if call.planned:
        mask = mw.plan(mask, inputs["q"], inputs["k"], layout=call.layout)
    options = [(x, getattr(call, x)) for x in ("scale", "softcap", "dropout", "seed", "layout")]
    out, lse, gradients = _both_passes(inputs, mask, upstream, call.shape[:3], tuple(options))
    assert out.dtype == inputs["q"].dtype
    assert all(gradients[name].dtype == x.dtype for name, x in inputs.items())
    results = {"out": out, "lse": lse} | {"d" + name: x for name, x in gradients.items()}
    return {
        name: _from_layout(to_torch(x), call.layout)
        if name in ("out", "dq", "dk", "dv")
        else to_torch(x)
        for name, x in results.items()
    }


def check_jax(call, mask=None):
    results = run_jax(call, mask)
    with threads(1):
        Oracle(call).check(results)


def assert_close(got, wanted, tolerance=1e-5):
    """Compares two pytrees."""

    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(to_torch(a), to_torch(b), rtol=tolerance, atol=tolerance)

    jax.tree.map(compare, got, wanted)


def with_gradients(function):
    """Gives its result, and the gradient of a loss by each of its arguments of floats."""

    def run(*arguments):
        def loss(arguments):
            result = function(*arguments)
            return jnp.sin(jax.tree.leaves(result)[0].astype(jnp.float32)).sum(), result

        gradients, result = jax.grad(loss, has_aux=True, allow_int=True)(arguments)
        return result, [x for x in jax.tree.leaves(gradients) if x.dtype != jax.dtypes.float0]

    return run


def plain(q, k, v, visible=True, bias=0.0):
    """Unfused attention on [B, H, L, D], for masks that leave no row empty."""
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1]).item() + bias
    return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v


def causal_documents(ids):
    return jnp.tril(ids[..., None, :, None] == ids[..., None, None, :])
