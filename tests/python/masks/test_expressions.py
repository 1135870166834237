"""Expressions as values: their text, their pickles, their depth, and biases among them."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch

import maskwise as mw
from maskwise import _pickles
from maskwise._masks import alibi, arrays_of, map_arrays
from maskwise._masks.expression import write_flat
from processes import SETUP, run_script

X = np.random.default_rng(0).standard_normal((1, 2, 6, 4))
SLOPES = np.array([0.5, 0.125])
JOINED = ~(mw.window(1, None, "bottom_right") | mw.prefix(2)) | mw.ragged([0, 4, 6]) & mw.causal()


def test_the_text_shows_the_structure():
    assert repr(JOINED) == (
        "~(window(1, None, align='bottom_right') | prefix(...)) | (ragged(...) & causal())"
    )


def test_the_flat_code_is_that_of_the_release():
    steps, numbers, arrays = write_flat(JOINED)
    assert steps == "window prefix | ~ ragged window & |"
    assert numbers == (1, -1, 1, -1, 0, 0)
    assert [x if x is None else x.tolist() for x in arrays] == [2, [0, 4, 6], None, None, None]


def test_mapping_arrays_passes_over_those_left_out():
    moved = map_arrays(JOINED, torch.as_tensor)
    assert [type(x) for x in arrays_of(moved)] == [torch.Tensor] * 2 + [type(None)] * 3
    np.testing.assert_array_equal(moved.to_dense(6, 6), JOINED.to_dense(6, 6))


@pytest.mark.parametrize("value", [mw.causal(), JOINED, alibi(SLOPES)], ids=repr)
def test_a_pickle_names_one_function_of_ours_and_a_version(value):
    stored = pickle.dumps(value, protocol=2)
    names = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert {name for name in names if "maskwise" in name} == {"maskwise._pickles restore"}
    assert value.__reduce__()[1][0] == _pickles.VERSION
    for twin in (pickle.loads(stored), copy.deepcopy(value)):
        assert type(twin) is type(value)
        np.testing.assert_equal(write_flat(twin), write_flat(value))


@pytest.mark.parametrize(
    "state",
    [
        (_pickles.VERSION + 1, "Mask", "window", (0, 0, 0), ()),
        (_pickles.VERSION, "Unheard"),
        (_pickles.VERSION, "Mask", "unheard", (), ()),
    ],
)
def test_a_pickle_from_a_later_version_says_so(state):
    with pytest.raises(ValueError, match="later maskwise"):
        _pickles.restore(*state)


@pytest.mark.parametrize("mask", [None, mw.causal(), np.tri(6, dtype=bool)], ids=type)
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_bias_means_the_array_of_its_formula(mask, convert):
    x, distance = convert(X), abs(np.arange(6) - np.arange(6)[:, None])
    wanted = mw.attention(x, x, x, mask, bias=-SLOPES[:, None, None] * distance)
    np.testing.assert_allclose(mw.attention(x, x, x, mask, bias=alibi(SLOPES)), wanted, atol=1e-12)


def test_a_bias_is_no_mask():
    with pytest.raises(TypeError, match="mask is a Bias"):
        mw.causal() & alibi(SLOPES)
    with pytest.raises(TypeError, match="expected a Mask, not a Plan"):
        mw.attention(X, X, X, mw.plan(mw.causal(), X, X), bias=alibi(SLOPES))


def test_no_depth_makes_python_recurse():
    script = """
        import copy, pickle, threading

        def work():
            mask = mw.prefix(1)
            for index in range(2000):
                mask = ~(mask | mw.window(index % 3, 0))
            mask = copy.deepcopy(pickle.loads(pickle.dumps(mask)))
            print(repr(mask).count("~"))

        threading.stack_size(128 * 1024)
        threading.Thread(target=work).start()
    """
    assert run_script(SETUP, script) == "2000"
