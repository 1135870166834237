"""Expanding a mask or a plan into a NumPy array of booleans."""

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import make_call
from mask_gallery import GALLERY, SHAPE
from mask_specs import evaluate


@pytest.mark.parametrize("spec", GALLERY.values(), ids=GALLERY)
def test_every_kind_of_mask(spec):
    call, expected = make_call((*SHAPE, 1)), evaluate(spec, SHAPE)[0]
    heads = 1 if (expected == expected[:, :1]).all() else SHAPE[1]
    for dense in spec.build().to_dense(70, 130), mw.plan(spec.build(), call.q, call.k).to_dense():
        assert (type(dense), dense.dtype, dense.shape[1:]) == (np.ndarray, bool, (heads, 70, 130))
        np.testing.assert_array_equal(np.broadcast_to(dense, SHAPE), expected)


@pytest.mark.parametrize(
    ("leading", "build"),
    [
        ((1, 1), lambda: mw.causal() | mw.prefix(2)),
        ((1, 1), lambda: mw.ragged([0, 2, 4])),
        ((1, 1), lambda: mw.documents([0, 0, 1, 1], [0] * 6)),
        ((3, 1), lambda: mw.documents([0, 0, 1, 1], np.eye(3, 6, dtype=int))),
        ((3, 1), lambda: mw.padding([1, 2, 3])),
        ((3, 1), lambda: mw.prefix(torch.tensor([1, 2, 3]))),
        ((1, 1), lambda: mw.dense([True, False] * 3)),
        ((1, 2), lambda: mw.dense(np.eye(2, 6, dtype=bool)[:, None])),
        ((3, 2), lambda: ~mw.padding([1, 2, 3]) | np.eye(2, 6, dtype=bool)[:, None]),
        ((1, 2), lambda: mw.select(np.arange(8).reshape(2, 4, 1) % 6)),
        ((3, 1), lambda: mw.select(np.arange(3).reshape(3, 1, 1, 1))),
        ((3, 2), lambda: mw.dense((torch.arange(144).reshape(3, 2, 4, 6) % 7).to_sparse())),
        ((1, 1), lambda: mw.predicate(lambda b, h, i, j: i < j)),
        ((3, 1), lambda: mw.predicate(lambda b, h, i, j: b < j) & mw.padding([6, 6, 6])),
    ],
)
def test_only_the_axes_that_vary_have_a_size(leading, build):
    call, shape = make_call((3, 2, 4, 6, 1)), (*leading, 4, 6)
    assert build().to_dense(4, 6).shape == shape
    assert build().to_dense(4, 6, batch=3, heads=2).shape == shape
    assert mw.plan(build(), call.q, call.k).to_dense().shape == shape


def test_a_predicate_takes_its_batch_size_and_heads_from_keywords():
    dense = mw.predicate(lambda b, h, i, j: j == b + 2 * h).to_dense(1, 6, batch=2, heads=3)
    assert dense.argmax(-1)[..., 0].tolist() == [[0, 2, 4], [1, 3, 5]]


def test_a_predicate_written_for_pytorch():
    ids = torch.tensor([[0, 0, 1]])
    mask = mw.predicate(lambda b, h, i, j: (ids[b][i] == ids[b][j]) & (i - j).ge(0))
    assert mask.to_dense(3, 3, batch=1).tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]


def test_a_float_array_that_requires_a_gradient():
    array = torch.tensor([0.5, -torch.inf], requires_grad=True)
    assert mw.dense(array).to_dense(1, 2).tolist() == [[[[True, False]]]]


def test_the_plan_of_no_mask_shows_everything():
    call = make_call((3, 2, 4, 6, 1))
    assert mw.plan(None, call.q, call.k).to_dense().tolist() == [[[[True] * 6] * 4]]


def test_the_array_is_the_callers_own():
    call = make_call((1, 1, 4, 4, 1))
    plan = mw.plan(mw.causal(), call.q, call.k)
    plan.to_dense()[...] = False
    assert plan.to_dense().sum() == 10


@pytest.mark.parametrize("lengths", [(0, 3), (3, 0), (np.int32(2), torch.tensor(3))])
def test_unusual_lengths(lengths):
    assert mw.causal().to_dense(*lengths).shape == (1, 1, *lengths)


@pytest.mark.parametrize(
    ("message", "expand"),
    [
        ("-1", lambda: mw.causal().to_dense(-1, 4)),
        ("key_length is 2.5", lambda: mw.causal().to_dense(4, 2.5)),
        ("batch=", lambda: mw.predicate(lambda b, h, i, j: j < b).to_dense(4, 4)),
        ("heads=", lambda: mw.predicate(lambda b, h, i, j: j < h).to_dense(4, 4)),
        ("-2", lambda: mw.causal().to_dense(4, 4, heads=-2)),
        (r"shape \(3, 3\)", lambda: mw.dense(np.eye(3)).to_dense(4, 4)),
        (r"shape \(2,\)", lambda: mw.padding([1, 2]).to_dense(4, 4, batch=3)),
        ("shape", lambda: (mw.padding([1, 2]) & mw.prefix([1, 2, 3])).to_dense(4, 4)),
    ],
)
def test_sizes_that_do_not_fit(message, expand):
    with pytest.raises((TypeError, ValueError), match=message):
        expand()
