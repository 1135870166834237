"""attention under jit, vmap, scan and checkpoint, against unfused attention."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import maskwise as mw
from jax_calls import arrays, assert_close, causal_documents, plain, with_gradients


def packed(q, k, v, ids, bias=None):
    return mw.attention(q, k, v, mw.documents(ids) & mw.causal(), bias=bias)


def unfused(q, k, v, ids, bias=0.0):
    return plain(q, k, v, causal_documents(ids), bias)


def document_ids(*shape):
    return jnp.asarray(np.sort(np.random.default_rng(0).integers(0, 4, shape)))


def assert_as_unfused(transform, *arguments):
    got, wanted = (jax.jit(with_gradients(transform(f)))(*arguments) for f in (packed, unfused))
    assert_close(got, wanted)


def test_a_new_packing_is_not_traced_again():
    (x,) = arrays((12, 2, 4))
    traces = []

    @jax.jit
    def attend(x, mask):
        traces.append(mask)
        return mw.attention(x, x, x, mask, layout="thd")

    for offsets in ([0, 5, 12], [0, 9, 11], [0, 0, 12]):
        mask = mw.ragged(offsets) & mw.window(3, 0)
        assert_close(attend(x, mask), mw.attention(*[np.asarray(x)] * 3, mask, layout="thd"))
    assert len(traces) == 1


def test_the_compiled_program_calls_only_our_handlers():
    (x,) = arrays((1, 2, 16, 4))
    text = jax.jit(with_gradients(packed)).lower(x, x, x, document_ids(16)).as_text()
    assert text.count("custom_call") == 2
    assert "@maskwise_forward" in text
    assert "@maskwise_backward" in text


def test_it_lowers_for_cuda():
    (x,) = arrays((1, 2, 16, 4))
    traced = jax.jit(with_gradients(packed)).trace(x, x, x, document_ids(16))
    assert "@maskwise_backward" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "in_axes",
    [
        (0, 0, 0, 0, 0),
        (2, None, None, None, None),
        (None, 1, 4, None, None),
        (None, None, None, 1, None),
        (None, None, None, None, 0),
    ],
)
def test_vmap(in_axes):
    shapes = [(2, 4, 11, 8), (2, 2, 11, 8), (2, 2, 11, 8), (2, 11), (4, 1, 11)]
    shapes = [s if a is None else (*s[:a], 3, *s[a:]) for s, a in zip(shapes, in_axes, strict=True)]
    q, k, v, _, bias = arrays(*shapes)
    assert_as_unfused(partial(jax.vmap, in_axes=in_axes), q, k, v, document_ids(*shapes[3]), bias)


def test_nested_vmap():
    def transform(function):
        return jax.vmap(jax.vmap(function, (0, None, None, 0)), (None, 0, 0, None))

    q, k, v = arrays((3, 1, 2, 9, 4), (2, 1, 2, 9, 4), (2, 1, 2, 9, 4))
    assert_as_unfused(transform, q, k, v, document_ids(3, 9))


def test_vmap_over_nothing():
    (x,) = arrays((0, 1, 2, 9, 4))
    assert_as_unfused(jax.vmap, x, x, x, document_ids(0, 9))


def test_gradients_for_each_sample_and_jacobians():
    q, k = arrays((3, 1, 1, 5, 2), (1, 1, 5, 2))
    ids = document_ids(5)

    def derivatives(attend):
        by_sample = jax.vmap(jax.grad(lambda k, q: attend(q, k, k, ids).sum()), (None, 0))(k, q)
        return by_sample, jax.jacrev(attend, (0, 1))(q[0], k, k, ids)

    assert_close(*(jax.jit(derivatives, static_argnums=0)(f) for f in (packed, unfused)))


def test_vmap_over_masks_plans_and_keys():
    (x,) = arrays((1, 2, 9, 4))
    masks = [mw.padding([n]) & mw.causal() for n in (9, 4, 1)]
    keys = jax.random.split(jax.random.key(0), 3)

    def attend(mask, key):
        return mw.attention(x, x, x, mw.plan(mask, x, x), dropout=0.3, seed=key)

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *masks)
    assert_close(jax.vmap(attend)(stacked, keys), jnp.stack(list(map(attend, masks, keys))), 0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["saved", "checkpoint"])
def test_scan(wrap):
    def transform(attend):
        def layers(x, keys, ids):
            step = wrap(lambda x, layer: (x + attend(x, layer[0], x, layer[1]), None))
            return jax.lax.scan(step, x, (keys, ids))[0]

        return layers

    assert_as_unfused(transform, *arrays((2, 2, 9, 4), (3, 2, 2, 9, 4)), document_ids(3, 2, 9))


def test_checkpoint_drops_the_same_pairs_again():
    (x,) = arrays((1, 2, 129, 8))

    def attend(x):
        return mw.attention(x, x, x, mw.causal(), dropout=0.5, seed=jax.random.key(3))

    assert_close(*(jax.jit(with_gradients(f))(x) for f in (jax.checkpoint(attend), attend)), 0)


def test_a_gradient_through_lse_alone():
    q, k = arrays((1, 2, 7, 4), (1, 2, 9, 4))
    got = with_gradients(lambda q, k: mw.attention(q, k, k, return_lse=True)[1])(q, k)
    assert_close(got, with_gradients(lambda q, k: jax.nn.logsumexp(q @ k.mT / 2, -1))(q, k))


def test_other_derivatives_are_refused():
    (x,) = arrays((1, 1, 3, 2))

    def loss(x):
        return mw.attention(x, x, x).sum()

    with pytest.raises(NotImplementedError, match="first derivatives in reverse mode only"):
        jax.grad(lambda x: jax.grad(loss)(x).sum())(x)
    with pytest.raises((TypeError, NotImplementedError), match=r"forward-mode|reverse mode only"):
        jax.jvp(loss, (x,), (x,))


def test_more_calls_at_once_than_xla_has_threads():
    xs = arrays(*[(1, 4, 200, 16)] * 8)
    ids = document_ids(200)
    attend = jax.jit(with_gradients(lambda xs: sum(packed(x, x, x, ids) for x in xs)))
    wanted = attend(xs)
    with ThreadPoolExecutor(6) as pool:
        for got in pool.map(lambda _: jax.block_until_ready(attend(xs)), range(12)):
            assert_close(got, wanted, 0)
