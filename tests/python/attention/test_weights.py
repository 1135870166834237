"""attention_weights gives the weights that attention uses, for every kind of array."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

import maskwise as mw
from calls import _arguments, make_call, normal, to_numpy
from effort import examples
from gpus import moved
from mask_gallery import GALLERY, SHAPE
from mask_specs import Causal, evaluate
from smooth_math import assert_near, pairs_of, plain_weights, small_calls, with_formula


def weights_of(call, inputs):
    arguments = _arguments(call, inputs)
    del arguments["v"], arguments["return_lse"]
    return mw.attention_weights(**arguments)


def check(call, convert):
    inputs = {name: convert(x) for name, x in call.differentiable().items()}
    found = weights_of(call, inputs)
    assert (type(found), found.dtype) == (type(inputs["q"]), inputs["q"].dtype)
    found = found if torch.is_tensor(found) else torch.tensor(np.asarray(found, np.float64))
    doubles = {name: x.double() for name, x in call.differentiable().items() if name != "v"}
    wanted = plain_weights(call, pairs_of(call), **doubles)[0]
    assert_near({"weights": found}, {"weights": wanted}, call.dtype)
    assert not found.cpu()[wanted == 0].any()


@pytest.mark.usefixtures("isa")
@examples(25)
@given(small_calls())
def test_tensors(call):
    check(call, moved)


@examples(40)
@given(small_calls())
def test_numpy_arrays(call):
    check(call, to_numpy)


@pytest.mark.parametrize("convert", [to_numpy, moved])
def test_a_table_over_more_keys_than_a_value_has_features(convert):
    call = make_call((1, 1, 2, 4100, 3), Causal("bottom_right"), dropout=0.5, seed=1)
    check(with_formula(call, "table", "bottom_right"), convert)


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_jax_arrays(layout):
    jax = pytest.importorskip("jax")
    options = {"bias": normal(7), "sinks": normal(4), "softcap": 2.0, "dropout": 0.3, "seed": 5}
    call = make_call((1, 4, 6, 7, 3), Causal(), key_heads=2, layout=layout, **options)
    for each in (call, with_formula(call, "table" if layout == "thd" else "slopes", "top_left")):
        check(each, lambda x: jax.numpy.asarray(x.numpy()))
    q = jax.numpy.asarray(call.q.numpy())
    jitted = jax.jit(lambda n: mw.attention_weights(q, q, mw.padding(n)))(np.array([4]))
    np.testing.assert_allclose(
        jitted, mw.attention_weights(call.q, call.q, mw.padding([4])), atol=1e-6
    )
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.grad(lambda q: mw.attention_weights(q, q)[0, 0, 0, 0])(q)


@pytest.mark.parametrize("name", ["sparse bool", "predicate", "bias with holes"])
def test_nan_where_nothing_is_seen_reaches_no_weight(name):
    call = make_call((*SHAPE, 3), GALLERY[name])
    visible = torch.tensor(evaluate(call.mask, call.shape)[0])
    q = call.q.masked_fill(~visible.any(3)[..., None], math.nan)
    spoiled = replace(call, q=q, k=call.k.masked_fill(~visible.any(2)[..., None], math.nan))
    assert_close(*(weights_of(x, x.differentiable()) for x in (spoiled, call)))


def test_they_draw_the_pairs_that_attention_would_drop():
    q, k, v = (normal(2, 2, 9, 4, seed=seed) for seed in range(3))
    torch.manual_seed(0)
    weights = mw.attention_weights(q, k, dropout=0.5)
    torch.manual_seed(0)
    assert_close(weights @ v, mw.attention(q, k, v, dropout=0.5))


def test_those_of_tensors_are_differentiable():
    shapes = [(1, 2, 3, 2), (1, 1, 4, 2), (3, 4), (2, 1, 4), (2,)]
    leaves = [normal(*x, dtype=torch.float64, seed=len(x)).requires_grad_() for x in shapes]

    def weights(q, k, mask, bias, sinks):
        options = {"bias": bias, "sinks": sinks, "softcap": 2.0, "dropout": 0.2, "seed": 3}
        return mw.attention_weights(q, k, mw.window(1, 1) & mask, **options)

    assert torch.autograd.gradcheck(weights, leaves, check_forward_ad=True)


def test_in_inference_mode_and_compiled():
    q = normal(2, 2, 9, 4)
    wanted = mw.attention_weights(q, q, mw.causal())
    with torch.inference_mode():
        assert_close(mw.attention_weights(q, q, mw.causal()), wanted)
    compiled = torch.compile(mw.attention_weights, backend="aot_eager", fullgraph=True)
    assert_close(compiled(q, q, mw.causal()), wanted)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.ones((1, 2, 5, 3), np.float32)}, r"\bk\b.*head size|head size.*\bk\b"),
        ({"q": np.ones((5, 4), np.float32)}, r"q has shape \(5, 4\)"),
        ({"bias": np.ones((3, 5), np.float32)}, r"bias has shape \(3, 5\)"),
        ({"bias": np.ones((5, 5), bool)}, "bias has dtype"),
        ({"mask": np.ones((3, 5), bool)}, r"mask has shape \(3, 5\)"),
    ],
)
def test_a_bad_argument_is_named(convert, change, message):
    arguments = dict.fromkeys("qk", np.ones((1, 2, 5, 4), np.float32)) | change
    with pytest.raises(ValueError, match=message):
        mw.attention_weights(**{name: convert(x) for name, x in arguments.items()})
