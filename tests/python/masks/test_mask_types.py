"""Every combination of Transformer Engine's options, in JAX and PyTorch, against float64 math."""

import enum
import itertools
from dataclasses import replace

import numpy as np
import pytest

import maskwise as mw
from calls import make_call, run, threads
from jax_calls import run_jax
from mask_specs import Dense, Spec
from oracle import Oracle

NAMES = [
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
]
QUERIES, KEYS = 21, 26
# For queries and for keys: where slots begin and end, and their real tokens when they have gaps.
# One sequence has more keys than queries, one has fewer, and one has none.
SLOTS = ([0, 6, 17, 21], [0, 15, 23, 26])
LENGTHS = ([4, 10, 3], [12, 6, 0])


class Built(Spec):
    def __init__(self, mask):
        self.mask = mask

    def build(self):
        return self.mask


def sequences_for(layout, is_cross, has_gaps):
    """The mask, and for each batch row the tokens of each sequence: its queries and its keys."""
    sides = [0, int(is_cross)]
    slots = [SLOTS[side] for side in sides]
    lengths = [LENGTHS[side] if has_gaps else np.diff(SLOTS[side]) for side in sides]
    row = [
        [range(slots[side][n], slots[side][n] + lengths[side][n]) for side in (0, 1)]
        for n in range(3)
    ]
    if layout == "thd":
        gaps = {"lengths": lengths[0], "key_lengths": lengths[1]} if has_gaps else {}
        return mw.ragged(*slots, **gaps), [row]
    if not has_gaps:
        rows = [[(range(q), range(k))] for q, k in zip(*lengths, strict=True)]
        return mw.padding(lengths[1], lengths[0]), rows
    rows = [row, row[1:], row[:1]]
    ids = [np.full((3, side[-1]), -1) for side in slots]
    for batch, side in itertools.product(range(3), (0, 1)):
        for number, tokens in enumerate(rows[batch]):
            ids[side][batch, tokens[side]] = number
    return mw.documents(*ids), rows


def visible_pairs(name, rows, window_size, keys):
    visible = np.zeros((len(rows), 1, QUERIES, keys), bool)
    left, right = window_size or (keys, keys)
    for batch, row in enumerate(rows):
        for queries, own_keys in row:
            shift = len(own_keys) - len(queries) if "bottom_right" in name else 0
            for (i, query), (j, key) in itertools.product(enumerate(queries), enumerate(own_keys)):
                is_ahead = "causal" in name and j > i + shift
                visible[batch, 0, query, key] = -left <= j - i - shift <= right and not is_ahead
    return visible


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("has_gaps", [False, True], ids=["tight", "gaps"])
@pytest.mark.parametrize("is_cross", [False, True], ids=["self", "cross"])
@pytest.mark.parametrize("has_window", [False, True], ids=["all", "window"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("name", NAMES)
def test_the_whole_product(name, layout, has_window, is_cross, has_gaps, dropout):
    keys = KEYS if is_cross else QUERIES
    sequences, rows = sequences_for(layout, is_cross, has_gaps)
    if "padding" not in name and not has_gaps:
        sequences, rows = None, [[(range(QUERIES), range(keys))]] * len(rows)
    window_size = (2, 0 if "causal" in name else 1) if has_window else None
    mask = mw.from_mask_type(name, sequences, window_size)

    shape = (len(rows), 2, QUERIES, keys, 8)
    wanted = Dense(visible_pairs(name, rows, window_size, keys))
    call = make_call(shape, wanted, layout=layout, dropout=dropout, seed=11)
    with threads(1):
        oracle = Oracle(call)
        oracle.check(run(replace(call, mask=Built(mask), threads=1)))
        oracle.check(run_jax(call, mask))


def test_names_and_questions():
    assert [kind.name for kind in mw.MaskType] == [name.upper() for name in NAMES]
    answers = [
        (x.is_padding(), x.is_causal(), x.is_bottom_right()) for x in map(mw.MaskType, NAMES)
    ]
    assert answers == [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 1, 1), (1, 1, 1)]


def test_the_engines_other_spellings():
    theirs = enum.Enum("AttnMaskType", [name.upper() + "_MASK" for name in NAMES[1:]] + ["NO_MASK"])
    assert list(map(mw.MaskType, theirs)) == [mw.MaskType(name) for name in (*NAMES[1:], "no_mask")]
    for name in ("causal_padding", "PADDING_CAUSAL", "padding,causal"):
        assert mw.MaskType(name) is mw.MaskType.PADDING_CAUSAL
    assert mw.MaskType("bottom_right_causal") is mw.MaskType.CAUSAL_BOTTOM_RIGHT


@pytest.mark.parametrize(
    ("name", "window_size", "meaning"),
    [
        ("no_mask", (-1, -1), mw.window(None, None)),
        ("no_mask", (-1, 1), mw.window(None, 1)),
        ("no_mask", [1, -1], mw.window(1, None)),
        ("causal", (-1, -1), mw.causal()),
        ("causal_bottom_right", (1, -1), mw.window(1, 0, "bottom_right")),
    ],
)
def test_open_sides(name, window_size, meaning):
    got = mw.from_mask_type(name, window_size=window_size)
    np.testing.assert_array_equal(got.to_dense(4, 6), meaning.to_dense(4, 6))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (["arbitrary"], ValueError, "mask_type is 'arbitrary'; expected .* 'no_mask'"),
        ([None], ValueError, "mask_type is None"),
        (["padding_causal"], ValueError, "'padding_causal' needs sequences"),
        (["padding", [3, 4]], TypeError, "sequences is a list"),
        (["padding", mw.causal()], ValueError, r"sequences is causal\(\)"),
        (["causal", None, (4, 2)], ValueError, "contradicts the causal mask type"),
        (["no_mask", None, (-2, 0)], ValueError, "or -1 for no bound"),
        (["no_mask", None, 4], TypeError, r"expected \(left, right\)"),
        (["no_mask", None, (1.5, 0)], TypeError, r"window_size\[0\] is 1.5"),
    ],
)
def test_mistakes(arguments, kind, message):
    with pytest.raises(kind, match=message):
        mw.from_mask_type(*arguments)
