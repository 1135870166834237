"""Arrays and predicates beside a mask that shows few of their pairs, and chains of many masks."""

import functools
import math
import operator
import sys

import numpy as np
import pytest
import torch

import maskwise as mw
from calls import check, make_call, normal
from mask_specs import Causal, Dense, Documents, Padding, Predicate, Prefix, Select, Window
from processes import SETUP, run_script

QUERIES, KEYS = 50, 700
SHAPE = (2, 2, QUERIES, KEYS, 4)
RANDOM = np.random.default_rng(0)
NARROW = {
    "window": Window(8, 8, "bottom_right"),
    "select": Select(RANDOM.integers(-1, KEYS, (QUERIES, 6))),
    "select by head": Select(RANDOM.integers(-1, KEYS, (2, QUERIES, 1))),
    "sinks": Padding([KEYS, 600]) & (Window(3, 0, "bottom_right") | Prefix(2)),
    "documents": Documents(np.arange(QUERIES) // 9 - 1, np.arange(KEYS) // 40),
    "half": Prefix(KEYS // 2),
}
each_narrow = pytest.mark.parametrize("narrow", NARROW.values(), ids=NARROW)


def float_arrays():
    """Whole or over one line, with entries that hide nothing, by themselves or by their row."""
    for entries in (2 * QUERIES * KEYS, 2 * (QUERIES + KEYS)):
        gentle = normal(entries, dtype=torch.float64)
        holes = normal(entries, seed=1) > 0
        step = KEYS if entries > QUERIES * KEYS else 1
        for line in (
            gentle,
            gentle.masked_fill(holes, -math.inf),
            gentle.masked_fill(holes, -1e9),
            gentle * 3000,
        ):
            yield line.as_strided((2, QUERIES, KEYS), (entries // 2, step, 1))


@pytest.mark.cpu
@each_narrow
@pytest.mark.parametrize("planned", [False, True])
def test_float_arrays_beside_a_narrow_mask(narrow, planned):
    for array in float_arrays():
        for mask, bias in (
            (narrow, array),
            (Dense(array) & narrow, None),
            ((Window(1, 1) | Dense(array)) & narrow, None),
            (narrow & ((Dense(array) & Prefix(300)) | Window(2, 0, "bottom_right")), None),
            (~Dense(array) & narrow, None),
        ):
            check(make_call(SHAPE, mask, dtype=torch.float64, bias=bias, planned=planned))


@pytest.mark.cpu
@pytest.mark.parametrize("hidden", [-math.inf, -1e4])
def test_a_bias_beside_a_narrow_float_mask(hidden):
    band = torch.full((QUERIES, KEYS), hidden, dtype=torch.float64).triu(9)
    bias = normal(2, QUERIES, KEYS, dtype=torch.float64)
    bias[:, :, 400] = 1e4  # Which brings a finite entry back.
    call = make_call(SHAPE, Dense(band), dtype=torch.float64, bias=bias)
    visible = mw.explain(call.q, call.k, call.v, band, bias=bias).visible
    pairs = (band == 0).sum().item() + (QUERIES if hidden == -1e4 else 0)
    assert visible == pytest.approx(pairs / (QUERIES * KEYS))


def test_a_view_that_runs_backwards():
    line = normal(QUERIES + KEYS - 1).numpy()
    line[::7] = -math.inf
    x, keys = (normal(1, 1, tokens, 4).numpy() for tokens in (QUERIES, KEYS))
    windows = np.lib.stride_tricks.sliding_window_view(line, KEYS)
    for view in (windows[::-1], windows[:, ::-1], windows[::-1, ::-1]):
        for make in (lambda b: (mw.window(1, 1) | b) & mw.window(8, 8), lambda b: mw.causal() | b):
            wanted = mw.attention(x, keys, keys, make(view.copy()))
            for mask in (make(view), mw.plan(make(view), x, keys)):
                np.testing.assert_allclose(mw.attention(x, keys, keys, mask), wanted, atol=1e-6)


@each_narrow
def test_predicates_and_bool_arrays_beside_a_narrow_mask(narrow):
    by_head = Predicate(lambda b, h, i, j: (h + i + 3 * j) % 5 > 1)
    by_key = Predicate(lambda b, h, i, j: j % 3 > 0)
    for part in (by_head, by_key, Dense(normal(2, 1, QUERIES, KEYS) > 0)):
        for mask in (part & narrow, narrow & ~part, narrow & (Causal() | (part & by_head))):
            check(make_call(SHAPE, mask))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["np", "torch"])
def test_a_predicate_is_asked_about_a_selection_in_a_few_calls(convert):
    tokens = 40_000
    indices = np.random.default_rng(0).integers(0, tokens, (tokens, 4))
    x = convert(np.ones((1, 1, tokens, 1), np.float32))
    calls = []

    def function(b, h, i, j):
        calls.append(None)
        return (i + j) % 2 == 0

    found = mw.explain(x, x, x, mw.predicate(function) & mw.select(indices))
    pairs = {(i, j) for i, row in enumerate(indices.tolist()) for j in row if (i + j) % 2 == 0}
    assert round(found.visible * tokens**2) == len(pairs)
    assert len(calls) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_the_hidden_pages_of_an_array_are_not_touched():
    """Shared memory gets a page for each that is read. The array has 512 MiB, and 1,024 rows."""
    script = """
        import mmap

        x = np.ones((1, 1, 2**17, 4), np.float32)
        q = x[:, :, :1024]
        b = np.frombuffer(mmap.mmap(-1, 2**29), np.float32).reshape(1024, -1)
        window = mw.window(8, 8)
        before = mebibytes("VmRSS")
        mw.attention(q, x, x, window, bias=b)
        mw.explain(q, x, x, mw.plan(window, q, x), bias=b)
        mw.attention(q, x, x, mw.plan(b & window, q, x))
        mw.attention(q, x, x, (mw.window(1, 1) | b.view(np.int32)) & window)
        print(mebibytes("VmHWM") - before)
    """
    assert float(run_script(SETUP, script)) < 40


def test_long_chains_of_selections_and_diagonals():
    random = np.random.default_rng(0)
    parts = [Select(random.integers(-1, KEYS, (QUERIES, width))) for width in [1, 1, 7, 90] * 3]
    parts += [Window(None, 2 * step + 1) & ~Window(None, 2 * step) for step in range(12)]
    parts += [Window(0, 40, "bottom_right"), Dense(normal(KEYS) > 1)]
    check(make_call(SHAPE, functools.reduce(operator.or_, parts)))
    check(make_call(SHAPE, functools.reduce(operator.and_, [~part for part in parts])))


def test_the_deepest_and_longest_expressions_on_a_small_stack():
    script = """
        import pickle, threading
        import torch

        def run():
            x = torch.ones(1, 1, 9, 4, requires_grad=True)
            deep, wanted = mw.predicate(lambda b, h, i, j: i < j), ~np.tri(9, dtype=bool)
            for level in range(99):
                part = mw.window(level % 3, 0)
                deep, wanted = ~(deep | part), ~(wanted | part.to_dense(9, 9)[0, 0])
            long = mw.window(0, 0)
            for _ in range(3000):
                long = long | mw.window(1, 0)
            for mask, pairs in ((deep, wanted), (long, mw.window(1, 0).to_dense(9, 9))):
                mw.attention(x, x, x, mask).sum().backward()
                assert round(81 * mw.explain(x, x, x, mask).visible) == pairs.sum()
                assert (mw.plan(mask, x, x).to_dense() == pairs).all()
                assert (mask.to_dense(9, 9) == pairs).all() and repr(mask)
            pickle.loads(pickle.dumps(long))
            print("done")

        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    """
    assert run_script(SETUP, script) == "done"
