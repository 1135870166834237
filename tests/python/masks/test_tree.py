"""Masks in which a token sees its ancestors, as shared prompts and draft trees need."""

import pickle

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import check, make_call, normal
from mask_specs import Causal, Dense, Documents, Prefix, Tree, Window

PARENTS = [-1, 0, 1, 1, 0, 3, -1, 6]
SHAPE = (2, 2, 90, 90, 8)


def bushes(*shape, seed=0):
    rng = np.random.default_rng(seed)
    jumps = rng.integers(0, 12, shape) * (rng.random(shape) < 0.3)
    return np.maximum(np.arange(shape[-1]) - 1 - jumps, -1)


def seen(mask, queries, keys):
    return [np.flatnonzero(row).tolist() for row in mask.to_dense(queries, keys)[0, 0]]


def test_a_token_sees_itself_and_its_ancestors():
    lines = [[0], [0, 1], [0, 1, 2], [0, 1, 3], [0, 4], [0, 1, 3, 5], [6], [6, 7]]
    assert seen(mw.tree(PARENTS), 8, 8) == lines
    assert seen(mw.tree(PARENTS) & mw.causal(), 8, 8) == lines
    assert seen(mw.window(1, 0) & mw.tree(PARENTS), 8, 8) == [line[-2:] for line in lines]
    assert seen(mw.tree(PARENTS) & mw.prefix(2), 8, 8) == [line[:2] for line in lines]


def test_a_draft_follows_a_cached_prefix_whether_or_not_the_parents_cover_that():
    lines = [[0, 1, 2], [0, 1, 2, 3], [0, 1, 4]]
    for mask in (mw.tree([-1, 0, -1]), mw.tree([-1, 0, 1, 2, 1])):
        assert seen(mask, 3, 5) == lines
        assert seen(mask & mw.window(1, 0), 3, 5) == [line[-2:] for line in lines]


@pytest.mark.usefixtures("isa")
def test_attention_under_trees_and_what_joins_them():
    tree = Tree(torch.tensor(bushes(2, 90)))
    for mask in (
        tree,
        tree & (Window(3, 0) | Prefix([2, 0])),
        tree & ~Window(2, 0) & Dense(normal(2, 1, 1, 90) > -1),
        (tree & Window(5, 0)) | (Documents(np.arange(90) // 9) & Causal()),
        Tree(bushes(90, seed=1)) & tree & Window(7, 0),
    ):
        check(make_call(SHAPE, mask, key_heads=1))
    check(make_call((2, 2, 9, 90, 8), Tree(bushes(9)), dropout=0.2))


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda x: np.array(x, np.int8),
        lambda x: np.array(x, ">i4"),
        lambda x: np.array(x[::-1])[::-1],
        lambda x: torch.tensor(x, dtype=torch.int16).expand(3, 8),
    ],
)
def test_any_width_and_strides(form):
    mask = pickle.loads(pickle.dumps(mw.tree(form(PARENTS))))
    assert seen(mask, 8, 8)[5] == [0, 1, 3, 5]


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("value", [17, 18, 2**40, -2])
def test_a_parent_that_is_not_earlier_is_named(value):
    parents = bushes(2, 90)
    parents[1, 17] = value
    with pytest.raises(ValueError, match=rf"parents\[1, 17\] is {value}; expected an index below"):
        check(make_call(SHAPE, Tree(torch.tensor(parents))))


@pytest.mark.parametrize("shape", [(), (3,), (7,), (3, 5), (1, 1, 5)])
def test_a_shape_that_does_not_fit(shape):
    with pytest.raises(ValueError, match="parents has shape"):
        mw.plan(mw.tree(np.full(shape, -1)), normal(2, 1, 4, 8), normal(2, 1, 6, 8))


def test_a_compiled_call_reads_new_parents():
    x = normal(1, 2, 90, 8)

    def attend(parents):
        return mw.attention(x, x, x, mw.tree(parents) & mw.window(4, 0))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for seed in range(2):
        parents = torch.tensor(bushes(90, seed=seed))
        assert torch.equal(compiled(parents), attend(parents))
