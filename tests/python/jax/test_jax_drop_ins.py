"""The drop-ins give the results of jax.nn's and Flax's attention."""

import inspect
from functools import cache, partial
from unittest.mock import Mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import maskwise as mw
from jax_calls import arrays, assert_close, causal_documents, with_gradients
from maskwise import _core
from maskwise.jax import _nn, dot_product_attention, flax_attention

GENERATOR = np.random.default_rng(0)
HOLES = (GENERATOR.random((2, 1, 9, 13)) < 0.6) & (np.arange(9) != 4)[:, None]
QUERY_LENGTHS, KEY_LENGTHS = np.array([[9, 4], [0, 6]], np.int32)
CALLS = {
    "nothing": {},
    "causal": {"is_causal": True, "scale": 0.7},
    "window of one": {"local_window_size": (0, 0)},
    "symmetric window": {"local_window_size": 2},
    "causal window": {"local_window_size": (3, 2), "is_causal": True},
    "window behind the query": {"local_window_size": (4, -2)},
    "window ahead of the query": {"local_window_size": (-6, 8)},
    "key lengths": {"key_value_seq_lengths": KEY_LENGTHS},
    "lengths out of range": {"key_value_seq_lengths": np.array([20, -1], np.int32)},
    "query lengths": {"query_seq_lengths": QUERY_LENGTHS},
    "mask with an empty row": {"mask": HOLES},
    "mask of two axes": {"mask": HOLES[0, 0]},
    "everything": {
        "mask": HOLES,
        "is_causal": True,
        "local_window_size": 3,
        "query_seq_lengths": QUERY_LENGTHS,
        "key_value_seq_lengths": KEY_LENGTHS[::-1],
    },
}


def assert_as_jax(*arguments, tolerance=1e-5, **options):
    got, wanted = (
        jax.jit(with_gradients(partial(attend, **options)))(*arguments)
        for attend in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(got, wanted, tolerance)


def test_the_signature_extends_that_of_jax():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[:-2] == theirs


@pytest.mark.parametrize("name", CALLS)
def test_as_jax(name):
    inputs = arrays((2, 9, 4, 8), (2, 13, 2, 8), (2, 13, 2, 8), (4, 9, 13))
    assert_as_jax(*inputs, return_residual=True, **CALLS[name])


def test_three_axes_and_bfloat16():
    inputs = arrays((9, 4, 8), (13, 1, 8), (13, 1, 8), dtype=jnp.bfloat16)
    assert_as_jax(*inputs, tolerance=0.06, mask=HOLES[0], return_residual=True)


def test_a_traced_scale_and_an_integer_bias():
    (x,) = arrays((1, 5, 2, 4))
    bias = np.arange(25).reshape(5, 5) % 3
    got, wanted = (
        jax.jit(with_gradients(lambda scale, f=f: f(x, x, x, bias, scale=scale)))(0.3)
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(got, wanted)


def test_a_mask_or_a_plan_means_its_array():
    (x,) = arrays((2, 6, 2, 4))
    mask = mw.documents([[0, 0, 1, 1, 1, -1], [0] * 6])
    wanted = jax.nn.dot_product_attention(x, x, x, mask=mask.to_dense(6, 6), is_causal=True)
    assert_close(dot_product_attention(x, x, x, mask=mask, is_causal=True), wanted)
    plan = mw.plan(mask & mw.causal(), x, x, layout="bshd")
    assert_close(dot_product_attention(x, x, x, mask=plan), wanted)
    with pytest.raises(ValueError, match="mask is a Plan"):
        dot_product_attention(x, x, x, mask=plan, is_causal=True)


def test_dropout_is_that_of_attention():
    (x,), key = arrays((2, 6, 2, 4)), jax.random.key(1)
    got = dot_product_attention(x, x, x, dropout_rate=0.4, dropout_rng=key)
    assert_close(got, mw.attention(x, x, x, dropout=0.4, seed=key, layout="bshd"), 0)


@pytest.mark.parametrize(
    ("attend", "options", "message"),
    [
        (dot_product_attention, {"implementation": "cudnn"}, "implementation is 'cudnn'"),
        (dot_product_attention, {"dropout_rate": 0.1}, "dropout_rng is None"),
        (dot_product_attention, {"mask": np.ones((6, 6), np.float32)}, "expected bool"),
        (dot_product_attention, {"query_seq_lengths": [1, 2, 3]}, "query_seq_lengths has"),
        (dot_product_attention, {"local_window_size": (1, 2, 3)}, "local_window_size is"),
        (flax_attention, {"module": object()}, "sow_weights"),
        (flax_attention, {"qk_attn_weights_einsum": jnp.einsum}, "qk_attn_weights_einsum"),
        (flax_attention, {"dropout_rate": 0.1}, "Pass a key"),
    ],
)
def test_refusals(attend, options, message):
    (x,) = arrays((2, 6, 2, 4))
    with pytest.raises(ValueError, match=message):
        attend(x, x, x, **options)


def linen_results(attention_fn, x, mask, **options):
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=attention_fn, **options)
    weights = layer.init(jax.random.key(0), x)
    return jax.jit(with_gradients(lambda weights: layer.apply(weights, x, mask=mask)))(weights)


@pytest.mark.parametrize("attend", [dot_product_attention, flax_attention])
def test_linen_with_a_mask_object(attend):
    (x,) = arrays((2, 7, 8))
    ids = np.array([[0, 0, 0, 1, 1, 2, 2], [0] * 7])
    wanted = linen_results(nn.dot_product_attention, x, causal_documents(ids))
    assert_close(linen_results(attend, x, mw.documents(ids) & mw.causal()), wanted)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_linen_with_its_own_float_masks_and_dropout_off(batch):
    (x,) = arrays((*batch, 7, 8))
    is_real = GENERATOR.random((*batch, 7)) < 0.7
    mask = nn.combine_masks(nn.make_attention_mask(is_real, is_real), nn.make_causal_mask(is_real))
    got, wanted = (
        linen_results(attend, x, mask, dropout_rate=0.5, deterministic=True)
        for attend in (flax_attention, nn.dot_product_attention)
    )
    assert_close(got, wanted)


def test_nnx():
    (x,) = arrays((2, 7, 8))
    got, wanted = (
        nnx.MultiHeadAttention(4, 8, decode=False, attention_fn=attend, rngs=nnx.Rngs(0))(
            x, mask=HOLES[:, :, :7, :7], is_causal=True
        )
        for attend in (flax_attention, nnx.dot_product_attention)
    )
    assert_close(got, wanted)


@pytest.mark.parametrize("broadcast", [True, False])
def test_flax_broadcasts_dropout_when_asked(broadcast):
    zeros = jnp.zeros((2, 32, 3, 32))
    one_hot = zeros + jnp.eye(32)[:, None]  # The output is then the matrix of weights.
    weights = flax_attention(zeros, zeros, one_hot, None, None, broadcast, jax.random.key(0), 0.25)
    kept = np.asarray(weights > 0).swapaxes(1, 2).reshape(6, -1)
    assert len(np.unique(kept, axis=0)) == (1 if broadcast else 6)
    assert kept.mean() == pytest.approx(0.75, abs=0.05)
    assert weights.max() == pytest.approx(1 / 32 / 0.75)


def test_an_unusable_gpu_goes_back_to_jax_nn_with_one_warning(monkeypatch):
    def lowered(platform, mask):
        traced = jax.jit(lambda x: dot_product_attention(x, x, x, mask=mask, dropout_rate=0.0))
        return traced.trace(x).lower(lowering_platforms=(platform,)).as_text()

    x, mask = jnp.arange(96.0).reshape(1, 6, 2, 8) / 96, jnp.arange(6)[None] < 4
    wanted = dot_product_attention(x, x, x, mask=mask)
    monkeypatch.setattr(_nn, "_has_unusable_gpu", cache(_nn._has_unusable_gpu.__wrapped__))
    monkeypatch.setattr(_core, "gpu_obstacle", lambda index: "its driver is too old.")
    monkeypatch.setattr(jax, "local_devices", lambda: [Mock(platform="gpu", local_hardware_id=0)])
    with pytest.warns(UserWarning, match="too old") as caught:
        results = [dot_product_attention(x, x, x, mask=mask) for _ in range(2)]
    assert len(caught) == 1
    np.testing.assert_array_equal(results, [wanted] * 2)
    assert "maskwise_forward" not in lowered("cuda", mask)
    assert "maskwise_forward" in lowered("cpu", mask)
    assert "maskwise_forward" in lowered("cuda", mw.causal())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["jax.nn", "residual", "flax", "maskwise"])
def test_rows_that_see_nothing_pass_the_debugging_checks(name, wrap):
    lengths = {"query_seq_lengths": QUERY_LENGTHS, "key_value_seq_lengths": KEY_LENGTHS}
    attend = {
        "jax.nn": partial(dot_product_attention, **lengths),
        "residual": partial(dot_product_attention, mask=HOLES, return_residual=True),
        "flax": partial(flax_attention, mask=HOLES),
        "maskwise": partial(mw.attention, mask=HOLES, layout="bshd"),
    }[name]
    inputs = arrays((2, 9, 2, 4), (2, 13, 2, 4), (2, 13, 2, 4))
    with jax.debug_infs(True), jax.debug_nans(True):
        got = wrap(attend)(*inputs), wrap(with_gradients(attend))(*inputs)
    assert_close(got, (attend(*inputs), with_gradients(attend)(*inputs)))
