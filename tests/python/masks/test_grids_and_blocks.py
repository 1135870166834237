"""`neighborhood`, and `dense` and `select` in blocks: known rows, costs, and bad arguments."""

import numpy as np
import pytest
import scipy.sparse
import torch

import maskwise as mw
from calls import check, make_call
from mask_specs import Dense, Neighborhood, Prefix


def _seen(mask, length, query):
    return np.flatnonzero(mask.to_dense(length, length)[0, 0, query]).tolist()


def test_known_rows():
    assert _seen(mw.neighborhood(10, 4), 10, 5) == [3, 4, 5, 6]
    assert _seen(mw.neighborhood([10], 3), 10, 0) == [0, 1, 2]
    assert _seen(mw.neighborhood((10,), 3, edges="clip"), 10, 0) == [0, 1]
    assert _seen(mw.neighborhood((11,), 3, 3), 11, 10) == [4, 7, 10]
    assert _seen(mw.neighborhood(torch.Size((3, 4)), np.array([2, 3])), 12, 11) == [
        5,
        6,
        7,
        9,
        10,
        11,
    ]
    assert _seen(mw.select([[1], [2], [0]], block_size=4), 10, 5) == [8, 9]
    assert _seen(mw.dense([[1, 0], [0, 1]], (6, 7)), 10, 6) == [7, 8, 9]


@pytest.mark.parametrize(
    "grid",
    [
        Neighborhood((12, 20), (5, 7), (1, 1)),
        Neighborhood((4, 6, 10), (3, 6, 10), (1, 1, 1)),
        Neighborhood((4, 6, 10), (3, 1, 4), (2, 1, 2), "clip"),
        Neighborhood((240, 1), (9, 1), (5, 1)),
    ],
    ids=str,
)
def test_a_whole_grid(isa, grid):
    check(make_call((1, 2, 240, 240, 16), grid, key_heads=1, dropout=0.1))


@pytest.mark.parametrize("start", [0, 20])
def test_a_video_beside_text_that_sees_everything(isa, start):
    is_text = np.roll(np.arange(140) >= 120, start)
    text = Dense(is_text[:, None]) | (Prefix(start) if start else Dense(is_text))
    check(
        make_call(
            (1, 1, 140, 140, 16), Neighborhood((4, 5, 6), (3,) * 3, (1,) * 3, start=start) | text
        )
    )


def test_long_calls_are_never_expanded():
    x = np.broadcast_to(np.float32(1), (1, 1, 2**18, 1))
    picks = np.random.default_rng(0).integers(0, 2**12, (2**18, 1)) // 8 * 8 + np.arange(0, 8, 2)
    for mask, keys in (
        (mw.neighborhood((512, 512), 7), 49),
        (mw.select(picks, (1, 64)), 256),
        (mw.dense(np.eye(2**11, dtype=bool), 128), 128),
    ):
        assert mw.explain(x, x, x, mask).visible == pytest.approx(keys / 2**18)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mw.neighborhood((2, 2, 2, 2), 1), "shape is .* one to three axes"),
        (lambda: mw.neighborhood((4, 0), 1), "shape is 0"),
        (lambda: mw.neighborhood((4, 4), 2.5), "size is 2.5"),
        (lambda: mw.neighborhood((4, 4), (1, 1, 1)), r"size is \(1, 1, 1\)"),
        (lambda: mw.neighborhood((4, 4), 3, 2), r"size \(3, 3\) with dilation"),
        (lambda: mw.neighborhood((4, 4), 3, 0), "dilation is 0"),
        (lambda: mw.neighborhood((4, 4), 3, edges="wrap"), "edges is 'wrap'"),
        (lambda: mw.neighborhood((3, 4), 3), "shape has 12 tokens .* other tokens"),
        (lambda: mw.neighborhood((4, 4), 3, start=1) | mw.prefix(1), "16 tokens from 1 on"),
        (lambda: mw.neighborhood((2**20, 2**20), 3), "shape has more than"),
        (lambda: mw.dense(np.ones((4, 4), bool), 0), "block_size is 0"),
        (lambda: mw.dense(np.ones((4, 4)), 4), "float64; with a block_size"),
        (lambda: mw.dense(scipy.sparse.eye(4), 4), "sparse; with a block_size"),
        (lambda: mw.dense(np.ones((4, 4), bool), 8), r"(?s)shape \(4, 4\).*block_size \(8, 8\)"),
        (lambda: mw.select([[0], [2]], 8), r"(?s)indices\[1, 0\] is 2.*block_size"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().to_dense(16, 16)
