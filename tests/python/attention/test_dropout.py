"""The kept pairs depend on seed, batch, head, query and key alone, and look random."""

import math

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import DTYPES, LAYOUTS, make_call, path, run, run_forward
from dropout_pattern import kept_pairs
from mask_gallery import GALLERY, PATHS, SHAPE, mask_for_path
from mask_specs import evaluate

pytestmark = pytest.mark.usefixtures("isa")

SIGMAS = 5


def revealing_call(shape, mask=None, *, dtype=torch.float32, key_heads=None, **fields):
    """With equal scores and one-hot values, the output is the matrix of weights."""
    batch, heads, _, keys = shape
    one_hot = torch.eye(keys, dtype=dtype).expand(batch, key_heads or heads, keys, keys)
    sizes = {"dtype": dtype, "key_heads": key_heads, "value_size": keys}
    return make_call((*shape, 8), mask, v=one_hot, scale=0.0, **sizes, **fields)


def kept_by(call):
    return (run_forward(call)["out"] != 0).numpy()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dtype_and_layout_keeps_the_same_pairs(dtype, layout):
    shape = (1 if layout == "thd" else 2, 4, 37, 110)
    call = revealing_call(shape, dtype=dtype, key_heads=2, layout=layout, dropout=0.4, seed=3)
    np.testing.assert_array_equal(kept_by(call), kept_pairs(3, 0.4, shape))


@pytest.mark.parametrize("threads", range(1, 6))
@pytest.mark.parametrize("shape", [(1, 1, 1, 900), (1, 2, 300, 300)])
def test_every_thread_count_keeps_the_same_pairs(threads, shape):
    call = revealing_call(shape, threads=threads, dropout=0.4, seed=3)
    np.testing.assert_array_equal(kept_by(call), kept_pairs(3, 0.4, shape))


@pytest.mark.parametrize("wanted", PATHS)
def test_every_kernel_keeps_the_same_pairs(wanted):
    shape = (2, 2, 128, 600)
    call = revealing_call(shape, mask_for_path(wanted, shape), dropout=0.4, seed=3)
    assert path(call) == wanted
    np.testing.assert_array_equal(kept_by(call), kept_pairs(3, 0.4, shape) & call.mask.array)


def test_every_mask_keeps_the_same_pairs():
    for mask in GALLERY.values():
        call = revealing_call(SHAPE, mask, dropout=0.4, seed=3)
        expected = kept_pairs(3, 0.4, SHAPE) & evaluate(mask, SHAPE)[0]
        np.testing.assert_array_equal(kept_by(call), expected)


@pytest.mark.parametrize("seed", [0, 2**32, 2**63, 2**64 - 1, -1, np.int32(5)])
def test_all_64_bits_of_the_seed_count(seed):
    call = revealing_call((1, 1, 20, 20), dropout=0.5, seed=seed)
    np.testing.assert_array_equal(kept_by(call), kept_pairs(int(seed), 0.5, call.shape))


@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.5, 0.9])
def test_the_pattern_looks_random(dropout):
    shape = (3, 4, 128, 128)
    kept = np.stack([kept_by(revealing_call(shape, dropout=dropout, seed=s)) for s in range(3)])
    standard = (kept - (1 - dropout)) / math.sqrt(dropout * (1 - dropout))

    def assert_centred(samples, what):
        assert abs(samples.mean()) < SIGMAS / math.sqrt(samples.size), what

    assert_centred(standard, "rate")
    for axis, name in enumerate(["seeds", "batch rows", "heads", "queries", "keys"]):
        along = np.moveaxis(standard, axis, 0)
        for index, part in enumerate(along):
            assert_centred(part, f"the rate at index {index} of the {name}")
        for lag in (1, 2, 16):
            if lag < len(along):
                assert_centred(along[lag:] * along[:-lag], f"{name} {lag} apart")
    assert_centred(standard[..., 1:, 1:] * standard[..., :-1, :-1], "diagonal neighbours")
    assert_centred(np.triu(standard * standard.swapaxes(-1, -2), 1), "transposed pairs")


def test_kept_weights_are_scaled_up():
    out = run(revealing_call((1, 1, 16, 16), dropout=0.75))["out"]
    assert out.unique().tolist() == pytest.approx([0, 4 / 16])


def test_without_a_seed_tensors_follow_pytorchs_generator():
    call = make_call((1, 2, 20, 20, 8))

    def two_calls():
        torch.manual_seed(1)
        return [mw.attention(call.q, call.k, call.v, dropout=0.5) for _ in range(2)]

    first, again = two_calls(), two_calls()
    assert not torch.equal(*first)
    assert all(map(torch.equal, first, again))


@pytest.mark.parametrize("options", [{}, {"dropout": 0.5, "seed": 1}])
def test_the_generator_is_left_alone_when_it_is_not_needed(options):
    call, before = make_call((1, 2, 20, 20, 8)), torch.get_rng_state()
    mw.attention(call.q, call.k, call.v, **options)
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_seed_numpy_calls_differ():
    x = make_call((1, 2, 20, 20, 8)).q.numpy()
    assert not np.array_equal(*(mw.attention(x, x, x, dropout=0.5) for _ in range(2)))
