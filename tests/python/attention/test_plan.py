"""A Plan gives its mask's results, owns its data and refuses other shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import assert_identical, make_call, normal, run
from mask_gallery import GALLERY, SHAPE

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("mask", GALLERY.values(), ids=GALLERY)
def test_a_plan_gives_the_bits_that_its_mask_does(mask):
    call = make_call((*SHAPE, 8), mask, dropout=0.2)
    assert_identical(run(replace(call, planned=True)), run(call))


@pytest.mark.parametrize(
    ("array", "build"),
    [
        pytest.param(normal(40, 40).numpy() > 0, mw.dense, id="bool"),
        pytest.param(normal(40, 40).numpy(), mw.dense, id="float"),
        pytest.param(normal(40, 40).numpy(), lambda x: mw.causal() | x, id="nested float"),
        pytest.param(np.arange(40) % 3, mw.documents, id="documents"),
        pytest.param(np.array([0, 9, 33]), mw.ragged, id="ragged"),
        pytest.param(np.array([9, 33]), mw.padding, id="padding"),
        pytest.param(np.array([9, 33]), mw.prefix, id="prefix"),
    ],
)
def test_a_plan_owns_its_data(array, build):
    x, array = normal(2, 2, 40, 8), array.copy()
    expected = mw.attention(x, x, x, build(array))
    plan = mw.plan(build(array), x, x)
    array[...] = 0
    assert torch.equal(mw.attention(x, x, x, plan), expected)


@pytest.mark.cpu
def test_a_plan_serves_other_dtypes_layouts_head_sizes_and_frameworks():
    mask = mw.documents([0] * 13 + [1] * 27) & mw.causal()
    plan = mw.plan(mask, normal(2, 4, 40, 8), normal(2, 4, 40, 8))
    q, k = normal(2, 40, 4, 5).double().numpy(), normal(2, 40, 2, 5).double().numpy()
    planned, direct = (mw.attention(q, k, k, given, layout="bshd") for given in (plan, mask))
    np.testing.assert_array_equal(planned, direct)


def test_a_bias_leaves_no_trace_in_a_plan():
    x = normal(1, 2, 40, 8)
    plan = mw.plan(mw.causal(), x, x)
    mw.attention(x, x, x, plan, bias=torch.tensor([0, -torch.inf] * 20))
    assert torch.equal(mw.attention(x, x, x, plan), mw.attention(x, x, x, mw.causal()))


@pytest.mark.parametrize(
    "shape", [(3, 2, 5, 7), (1, 2, 5, 7), (2, 4, 5, 7), (2, 2, 4, 7), (2, 2, 5, 8)]
)
def test_a_plan_refuses_another_shape(shape):
    planned, other = make_call((2, 2, 5, 7, 8)), make_call((*shape, 8))
    plan = mw.plan(mw.causal(), planned.q, planned.k)
    with pytest.raises(ValueError, match=rf"built for.*\(2, 2, 5, 7\).*{shape}"):
        mw.attention(other.q, other.k, other.v, plan)
    assert mw.attention(planned.q, planned.k, planned.v, plan).isfinite().all()


def test_a_plan_cannot_be_combined():
    x = normal(1, 1, 4, 8)
    with pytest.raises(TypeError, match="Plan"):
        mw.causal() & mw.plan(mw.prefix(2), x, x)
