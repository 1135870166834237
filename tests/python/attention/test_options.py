"""Each option under each kind of mask, and the bias in each of its shapes."""

import itertools
import math

import pytest
import torch

import maskwise as mw
from calls import check, make_call, normal
from mask_gallery import GALLERY, SHAPE
from mask_specs import Causal, Padding

pytestmark = pytest.mark.usefixtures("isa")

OPTIONS = {
    "bias": {"bias": normal(*SHAPE[1:])},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": normal(2)},
    "dropout": {"dropout": 0.3, "seed": 11},
    "lse": {"lse_gradient": normal(*SHAPE[:3])},
}


@pytest.mark.parametrize("mask", GALLERY.values(), ids=GALLERY)
def test_every_option_under_every_mask(mask):
    together = {name: value for fields in OPTIONS.values() for name, value in fields.items()}
    for fields in (*OPTIONS.values(), together):
        check(make_call((*SHAPE, 8), mask, **fields))


@pytest.mark.parametrize("kind", ["negation", "both densities"])
@pytest.mark.parametrize("threads", [1, 5])
def test_every_shape_of_bias(kind, threads):
    for rank in range(5):
        for shape in itertools.product(*((1, size) for size in SHAPE[4 - rank :])):
            bias = normal(*shape)
            check(make_call((*SHAPE, 8), GALLERY[kind], key_heads=1, bias=bias, threads=threads))


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(("queries", "keys"), [(1, 6000), (20, 3000), (600, 600)])
def test_one_head_shared_among_threads(threads, queries, keys):
    """Few queries split the forward pass by keys; many give backward private sums."""
    call = make_call((1, 1, queries, keys, 32), Causal("bottom_right"), threads=threads)
    call.bias, call.sinks, call.dropout = normal(keys), normal(1), 0.2
    call.lse_gradient = normal(1, 1, queries)
    check(call)


def test_a_row_that_sees_nothing_ignores_its_sink():
    call = make_call(
        (2, 2, 5, 5, 8), Padding([0, 5]), sinks=normal(2), lse_gradient=normal(2, 2, 5)
    )
    assert (check(call)["lse"][0] == -math.inf).all()


@pytest.mark.parametrize("sink", [-math.inf, -200.0, 200.0])
def test_extreme_sinks(sink):
    check(make_call((1, 2, 20, 20, 8), Causal(), sinks=torch.tensor([sink, 0.0])))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    "fields",
    [
        {"softcap": 1e-30},
        {"softcap": 1e4},
        {"softcap": 1e30},
        {"scale": 1e-42},
        {"scale": 1e4},
        {"dropout": 1e-12},
        {"dropout": 1 - 1e-12},
    ],
    ids=str,
)
def test_extreme_numbers(queries, fields):
    check(make_call((1, 2, queries, 40, 8), Causal("bottom_right"), **fields))


def test_a_gradient_through_lse_alone():
    call = make_call((1, 2, 20, 30, 8), Causal(), lse_gradient=normal(1, 2, 20))
    call.out_gradient.zero_()
    q = call.q.clone().requires_grad_()
    mw.attention(q, call.k, call.v, mw.causal(), return_lse=True)[1].backward(call.lse_gradient)
    torch.testing.assert_close(q.grad, check(call)["dq"])
