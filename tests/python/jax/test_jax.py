"""attention on JAX arrays gives the oracle's results, and plain errors."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given

import maskwise as mw
from call_strategies import LENGTHS, calls, shapes
from calls import make_call, normal
from effort import examples
from jax_calls import arrays, assert_close, check_jax, run_jax, to_jax, with_gradients
from mask_gallery import GALLERY, SHAPE
from mask_specs import Causal, Dense, Padding, Predicate, Ragged, Window
from mask_strategies import STRUCTURES, masks
from mask_strategies import arrays as mask_arrays
from oracle import Oracle
from processes import run_script


@examples(25)
@given(
    calls(
        shapes(LENGTHS, LENGTHS, most_pairs=60_000),
        lambda shape: masks(shape, leaves=(*STRUCTURES, mask_arrays)),
    )
)
def test_drawn_calls(call):
    with jax.enable_x64():
        check_jax(call)


@pytest.mark.parametrize("name", [name for name in GALLERY if name != "sparse tensor"])
def test_every_kind_of_mask_as_an_argument_of_jit(name):
    check_jax(make_call((*SHAPE, 8), GALLERY[name]))


def test_scipy_matrix():
    shown = GALLERY["sparse bool"].array
    q, k, v = arrays((2, 2, 70, 8), (2, 2, 130, 8), (2, 2, 130, 8))
    sparse, dense = (
        jax.jit(with_gradients(lambda *x, m=mask: mw.attention(*x, m & mw.causal())))(q, k, v)
        for mask in (mw.dense(scipy.sparse.csr_array(shown)), mw.dense(shown))
    )
    assert_close(sparse, dense)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: (i + 2 * h + 3 * b + j) % 5 < 2,
        lambda b, h, i, j: j % 3 != b,
        lambda b, h, i, j: i % 3 != h,
        lambda b, h, i, j: True,
    ],
    ids=["all indices", "batch and key", "head and query", "none"],
)
def test_predicates_in_several_strips(function, monkeypatch):
    monkeypatch.setattr("maskwise.jax._predicates.STRIP_PAIRS", 2000)
    check_jax(make_call((2, 3, 37, 75, 8), Predicate(function) & Window(30, 50)))


def test_a_predicate_may_read_traced_tables():
    q, k, v = arrays(*[(2, 2, 40, 8)] * 3)
    ids = jnp.asarray(np.random.default_rng(0).integers(0, 3, (2, 40)))

    def same(ids):
        return mw.predicate(lambda b, h, i, j: ids[b, i] == ids[b, j])

    got = jax.jit(lambda ids: mw.attention(q, k, v, same(ids)))(ids)
    assert_close(got, mw.attention(q, k, v, mw.documents(ids)))
    wanted = mw.documents(ids).to_dense(40, 40)
    np.testing.assert_array_equal(same(ids).to_dense(40, 40, batch=2), wanted)
    np.testing.assert_array_equal(mw.plan(same(ids), q, k).to_dense(), wanted)


def test_the_plan_of_a_predicate_is_an_argument_of_jit():
    x = arrays((2, 2, 12, 8))[0]
    plan = mw.plan(mw.predicate(lambda b, h, i, j: j <= i), x, x)
    assert_close(jax.jit(mw.attention)(x, x, x, plan), mw.attention(x, x, x, mw.causal()))


def test_a_long_narrow_window_holds_no_square():
    x = jax.ShapeDtypeStruct((93_600, 1, 4), jnp.float32)
    mask = mw.ragged([0, 50_000, 93_600]) & mw.window(8, 0)
    both = jax.jit(with_gradients(lambda x: mw.attention(x, x, x, mask, layout="thd")))
    assert both.lower(x).compile().memory_analysis().temp_size_in_bytes < 20 * 4 * x.size


@pytest.mark.parametrize("axis", [0, 2, 3, 4])
def test_empty_axes(axis):
    shape = [0 if index == axis else size for index, size in enumerate((2, 2, 5, 6, 8))]
    check_jax(make_call(shape, Causal(), dropout=0.5, bias=normal(*shape[2:4])))


def test_nan_in_gaps_reaches_nothing():
    call = make_call((1, 2, 18, 18, 8), Ragged([0, 8, 16], None, [5, 8]) & Causal(), layout="thd")
    for x in (call.q, call.k, call.v):
        x[:, :, [5, 6, 7, 16, 17]] = math.nan
    results = run_jax(call)
    assert all(results[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))
    Oracle(call).check(results)


def test_a_row_of_finfo_min():
    array = np.zeros((6, 10), np.float32)
    array[2] = np.finfo(np.float32).min
    check_jax(make_call((1, 2, 6, 10, 8), Dense(array)))


@pytest.mark.parametrize("with_bias", [False, True])
def test_float_masks_get_gradients(with_bias):
    q, k, v, first, second, bias = arrays(*[(2, 3, 9, 4)] * 3, (3, 9, 9), (2, 1, 1, 9), (9, 9))
    bias = bias if with_bias else None

    def as_masks(first, second, bias):
        return mw.attention(q, k, v, mw.dense(first) & mw.causal() & second, bias=bias)

    def as_one_bias(first, second, bias):
        return mw.attention(q, k, v, mw.causal(), bias=first + second + (bias if with_bias else 0))

    assert_close(*(with_gradients(f)(first, second, bias) for f in (as_masks, as_one_bias)))


def test_a_float_mask_under_or_is_refused_only_a_gradient():
    q, array = arrays((1, 1, 4, 8), (4, 4))

    def loss(q, array):
        return mw.attention(q, q, q, mw.causal() | array).sum()

    assert jnp.isfinite(jax.grad(jax.jit(loss))(q, array)).all()
    with pytest.raises(ValueError, match="needs a gradient where it can't get one"):
        jax.grad(loss, 1)(q, array)


def test_traced_indices_are_clamped():
    x = arrays((2, 1, 10, 4))[0]
    attend = jax.jit(with_gradients(lambda x, mask: mw.attention(x, x, x, mask)))
    assert_close(attend(x, mw.padding([99, -3])), attend(x, mw.padding([10, 0])), 0)
    assert_close(attend(x, mw.ragged([-5, 4, 2**31 - 1])), attend(x, mw.ragged([0, 4, 10])), 0)
    for mask in (mw.ragged([0, 9, 2], lengths=[50, -1]), mw.select(np.full((10, 2), 77))):
        assert all(jnp.isfinite(result).all() for result in jax.tree.leaves(attend(x, mask)))


def test_seeds():
    x = arrays((2, 2, 20, 8))[0]

    def attend(seed):
        return mw.attention(x, x, x, dropout=0.5, seed=seed)

    for number in (5, -7):
        wanted = mw.attention(*[np.asarray(x)] * 3, dropout=0.5, seed=number)
        for got in (attend(number), attend(jnp.int32(number)), jax.jit(attend)(number)):
            assert_close(got, wanted)
    assert_close(jax.jit(attend)(jax.random.key(1)), attend(jax.random.PRNGKey(1)), 0)
    results = [attend(key) for key in (*jax.random.split(jax.random.key(1)), jax.random.key(2))]
    assert not any(np.allclose(a, b) for a, b in itertools.combinations(results, 2))


def test_numpy_operands_join_jax_ones():
    q, k, v = arrays(*[(1, 2, 6, 4)] * 3)
    host_q, host_v = np.asarray(q), np.asarray(v)
    got = with_gradients(lambda k: mw.attention(host_q, k, host_v))(k)
    assert_close(got, with_gradients(lambda k: mw.attention(q, k, v))(k), 0)
    by_length = jax.jit(lambda n: mw.attention(host_q, host_q, host_v, mw.prefix(n)))
    assert_close(by_length(3), mw.attention(q, q, v, mw.padding([3])), 0)


def test_a_plan_owns_its_data():
    call = make_call((2, 2, 8, 8, 4), Padding(np.array([8, 3])))
    q = to_jax(call.q)
    plan = mw.plan(call.mask.build(), q, q)
    oracle = Oracle(call)
    call.mask.key_lengths[:] = 1
    oracle.check(run_jax(call, plan))
    assert mw.explain(q, q, q, plan, dropout=0.1, seed=jax.random.key(0)).visible == 11 / 16


X = np.ones((2, 4, 6, 8), np.float32)
TABLE = np.ones((6, 6), bool)
MISTAKES = {
    "head size": ({"k": X[..., :3]}, ValueError, "k has head size 3 but q has 8"),
    "dtype": ({"v": X.astype(np.float16)}, ValueError, "expected one dtype"),
    "rank": ({"k": X[0]}, ValueError, "k has shape"),
    "tensor": ({"k": torch.ones(X.shape)}, TypeError, "k is a PyTorch tensor"),
    "none": ({"v": None}, TypeError, "v has dtype object"),
    "bias": ({"bias": X}, ValueError, r"bias has shape \(2, 4, 6, 8\)"),
    "sinks": ({"sinks": X[0, 0, 0]}, ValueError, "sinks has shape"),
    "dropout": ({"dropout": 2.0}, ValueError, "dropout is 2"),
    "no key": ({"dropout": 0.1}, ValueError, "Pass a key"),
    "seed": ({"dropout": 0.1, "seed": X}, TypeError, "expected one key"),
    "mask shape": ({"mask": X > 0}, ValueError, r"mask has shape \(2, 4, 6, 8\)"),
    "offsets": ({"mask": mw.ragged([0, 4, 2])}, ValueError, r"offsets\[2\]"),
    "wide ids": ({"mask": mw.documents([2**40] * 6)}, ValueError, "doesn't fit JAX's int32"),
    "sparse": ({"mask": torch.eye(6).to_sparse()}, TypeError, "expected a SciPy matrix"),
    "plan": ({"mask": mw.plan(None, X, X)}, TypeError, "Plan for NumPy or PyTorch"),
    "branch": ({"mask": mw.predicate(lambda b, h, i, j: i and j)}, TypeError, "branches"),
    "table": ({"mask": mw.predicate(lambda b, h, i, j: TABLE[i, j])}, TypeError, "jnp.asarray"),
    "numbers": ({"mask": mw.predicate(lambda b, h, i, j: i - j)}, TypeError, "expected booleans"),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_mistakes_raise_at_the_call(name, wrap):
    changes, kind, message = MISTAKES[name]
    with pytest.raises(kind, match=message):
        wrap(lambda q: mw.attention(q, **({"k": X, "v": X} | changes)))(jnp.asarray(X))


def test_mistakes_in_masks_of_jax_arrays():
    x = jnp.asarray(X)
    attend = jax.jit(mw.attention)
    with pytest.raises(ValueError, match=r"key_lengths\[1\]"):
        mw.attention(x, x, x, mw.padding(jnp.array([6, 7])))
    with pytest.raises(ValueError, match="but there are 6 queries"):
        attend(x, x, x, mw.documents(jnp.zeros(5, int)))
    with pytest.raises(ValueError, match="doesn't fit JAX's int32"):
        attend(x, x, x, mw.documents([2**40] * 6))
    with pytest.raises(TypeError, match="expected integers"):
        jax.jit(lambda x: mw.padding(x))(x)
    with pytest.raises(ValueError, match="need a plan for"):
        attend(x, x, x, mw.plan(mw.causal(), x[:1], x[:1]))


def test_masks_are_pytrees_when_jax_is_imported_last():
    printed = run_script("""
        import maskwise as mw
        import jax

        print(len(jax.tree.leaves(mw.ragged([0, 2], [0, 3]) & mw.causal())))
    """)
    assert printed == "2"


def test_missing_jax_is_named():
    printed = run_script("""
        import sys

        sys.modules["jax"] = None
        import maskwise as mw

        mw.padding([1]) & mw.causal()
        try:
            import maskwise.jax
        except ImportError as error:
            print(error)
    """)
    assert "pip install --upgrade 'maskwise[jax]'" in printed
