"""Drawn calls give the oracle's outputs and gradients."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from call_strategies import LONG, SHORT, calls, shapes
from calls import assert_identical, check, explain, make_call, run, run_forward, run_numpy
from effort import examples
from mask_specs import evaluate
from mask_strategies import masks
from oracle import Oracle

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.bfloat16
@examples(40)
@given(calls(shapes(st.integers(32, 200), st.integers(32, 300)), dtype=torch.bfloat16))
def test_bfloat16_calls(call):
    check(call)


@examples(120)
@given(calls(shapes(SHORT, SHORT)))
def test_short_calls(call):
    check(call)


@examples(40)
@given(calls(shapes(LONG, LONG)))
def test_long_calls(call):
    check(call)


@examples(30)
@given(calls(shapes(SHORT, LONG) | shapes(LONG, SHORT)))
def test_lopsided_calls(call):
    check(call)


@examples(30)
@given(calls(shapes(st.integers(1, 5), st.integers(300, 2000), most_pairs=20_000)))
def test_decoding(call):
    check(call)


@examples(15)
@given(calls(shapes(SHORT, SHORT), head_sizes=st.sampled_from([128, 129, 256, 513, 1024, 4096])))
def test_wide_heads(call):
    check(call)


@examples(30)
@given(calls(shapes(most_pairs=100_000)), st.sets(st.integers(0, 3)))
def test_numpy_with_negative_strides(call, reversed_axes):
    def reverse_in_memory(array):
        axes = [axis for axis in reversed_axes if axis < array.ndim]
        return np.flip(np.flip(array, axes).copy(), axes) if axes else array

    Oracle(call).check(run_numpy(call, reverse_in_memory))


@examples(100)
@given(st.data())
def test_an_expression_shows_exactly_its_pairs(data):
    shape = data.draw(shapes(most_pairs=30_000))
    mask = data.draw(masks(shape, depth=4))
    visible, _ = evaluate(mask, shape)
    # With equal scores and one-hot values, the output is the matrix of weights.
    one_hot = torch.eye(shape[3]).expand(1, shape[1], -1, -1)
    call = make_call((*shape, 1), mask, v=one_hot, scale=0.0, return_lse=False)
    np.testing.assert_array_equal(run_forward(call)["out"].numpy() > 0, visible)
    assert explain(call).visible == pytest.approx(visible.sum() / max(visible.size, 1))


@pytest.mark.usefixtures("deterministic")
@examples(15)
@given(calls(shapes(LONG, LONG)))
def test_results_are_bit_identical_from_run_to_run(call):
    first = run(call)
    for _ in range(2):
        assert_identical(run(call), first)
