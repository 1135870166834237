"""However a mask is written down, it shows the same pairs for the same work."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskwise as mw
from call_strategies import calls, shapes
from calls import explain, make_call, run, run_numpy
from effort import examples
from mask_specs import Causal, Dense, Documents, Padding, Prefix, Ragged, Window, evaluate
from mask_spellings import ARRAYS, SPELLINGS
from mask_strategies import masks, structures
from oracle import Oracle

pytestmark = pytest.mark.usefixtures("isa")

SHAPE = (2, 2, 300, 300)
_left_padded = np.where(np.arange(300) < [[0], [170]], -1, 0)
STRUCTURES = {
    "causal": Causal(),
    "right padding": Padding([300, 41]),
    "padded queries": Padding([200, 41], [200, 41]),
    "left padding": Documents([0] * 300, _left_padded),
    "causal left padding": Documents(_left_padded) & Causal(),
    "documents": Ragged([0, 130, 137, 290]),
    "causal documents": Ragged([0, 130, 137, 290]) & Causal(),
    "band": Window(20, 7),
    "prefix LM": Causal() | Prefix([50, 3]),
    "sink tokens": Window(40, 0) | (Prefix(4) & Causal()),
    "global tokens": Window(16, 16) | Prefix(2) | Padding([300, 300], [2, 2]),
}
each_structure = pytest.mark.parametrize("structure", STRUCTURES.values(), ids=STRUCTURES)


def assert_equal_masks(dense, expected):
    assert type(dense) is np.ndarray
    assert (dense.dtype, dense.ndim) == (bool, 4)
    np.testing.assert_array_equal(np.broadcast_to(dense, expected.shape), expected)


def compact(shown):
    """Drops the batch and head axes' repeats."""
    for axis in (0, 1):
        if (shown == shown.take([0], axis)).all():
            shown = shown.take([0], axis)
    return shown


@examples(15)
@given(calls(shapes(most_pairs=40_000), structures))
def test_every_spelling_gives_the_same_results_and_gradients(call):
    shown, oracle = compact(evaluate(call.mask, call.shape)[0]), Oracle(call)
    oracle.check(run(call))
    for spell in SPELLINGS.values():
        oracle.check(run(replace(call, mask=spell(shown))))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_drops_the_same_pairs_on_numpy_inputs(spelling):
    call = make_call((*SHAPE, 4), STRUCTURES["causal left padding"], dropout=0.5, seed=5)
    spelled = SPELLINGS[spelling](compact(evaluate(call.mask, SHAPE)[0]))
    Oracle(call).check(run_numpy(replace(call, mask=spelled)))


@each_structure
def test_an_array_costs_what_its_structure_does(structure):
    call, shown = make_call((*SHAPE, 64), structure), evaluate(structure, SHAPE)[0]
    expected = explain(call)
    for name, spell in ARRAYS.items():
        for array in (shown, compact(shown)):
            found = explain(replace(call, mask=spell(array)))
            assert found.kernel == expected.kernel, name
            assert found.visible == pytest.approx(shown.mean()), name
            assert found.computed == pytest.approx(expected.computed), name


@examples(60)
@given(st.data())
def test_an_expression_and_its_plan_expand_to_its_pairs(data):
    shape = data.draw(shapes(most_pairs=30_000))
    spec, call = data.draw(masks(shape)), make_call((*shape, 1))
    expected, mask = evaluate(spec, shape)[0], spec.build()
    assert_equal_masks(mask.to_dense(*shape[2:], batch=shape[0], heads=shape[1]), expected)
    assert_equal_masks(mw.plan(mask, call.q, call.k).to_dense(), expected)


@examples(15)
@given(st.data())
def test_the_plan_of_every_spelling_expands_to_the_mask_it_came_from(data):
    shape = data.draw(shapes(most_pairs=30_000))
    shown, call = evaluate(data.draw(masks(shape)), shape)[0], make_call((*shape, 1))
    for spell in SPELLINGS.values():
        assert_equal_masks(mw.plan(spell(compact(shown)).build(), call.q, call.k).to_dense(), shown)


@pytest.mark.parametrize("hidden", [False, -np.inf], ids=["bool", "float"])
@pytest.mark.parametrize("odd_row", [None, (0, 0, 0), (0, 1, 7), (1, 0, 20), (1, 2, 39)])
def test_an_array_that_repeats_itself_but_for_one_entry(hidden, odd_row):
    array = torch.full((2, 3, 40, 50), True if hidden is False else 0.5)
    array[..., 30:] = hidden
    if odd_row is not None:
        array[(*odd_row, 3)] = hidden
    call = make_call((2, 3, 40, 50, 8), Dense(array))
    assert round(explain(call).visible * array.numel()) == 2 * 3 * 40 * 30 - (odd_row is not None)
    Oracle(call).check(run(call))
