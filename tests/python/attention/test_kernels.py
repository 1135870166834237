"""The tile kernel, the row kernel and their mix each serve every dtype, size and option."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from call_strategies import calls, shapes
from calls import DTYPES, assert_identical, check, make_call, normal, path, run
from effort import examples
from mask_gallery import PATHS, mask_for_path
from mask_specs import Dense, Window

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.cpu]
each_path = pytest.mark.parametrize("wanted", PATHS)


def call_on(wanted, shape, *, options=True, **fields):
    call = make_call(shape, mask_for_path(wanted, shape[:4]), **fields)
    if options:
        call.bias, call.sinks = normal(*shape[1:4]), normal(shape[1], dtype=call.dtype)
        call.dropout, call.softcap, call.lse_gradient = 0.3, 4.0, normal(*shape[:3])
    assert path(call) == wanted
    return call


@each_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
def test_every_dtype_and_thread_count(wanted, dtype, threads, options):
    shape = (2, 2, 32, 600, 24)
    check(call_on(wanted, shape, options=options, dtype=dtype, key_heads=1, threads=threads))


@each_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (15, 65), (127, 128), (1024, 1024), (1025, 3), (5, 2049)]
)
def test_every_head_size(wanted, dtype, size, value_size):
    check(call_on(wanted, (1, 1, 32, 600, size), dtype=dtype, value_size=value_size))


@each_path
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_single_long_head(wanted, threads):
    call = call_on(wanted, (1, 1, 288, 600, 32), threads=threads)
    assert_identical(run(call), check(call))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(("wanted", "heads"), [("tiled", 16), ("sparse", 16), ("sparse", 2)])
def test_decoding(wanted, heads, threads, dtype):
    """The heads of a group share their keys, and so can fill a tile."""
    call = call_on(wanted, (1, heads, 1, 3000, 32), dtype=dtype, key_heads=1, threads=threads)
    assert_identical(run(call), check(call))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_window_and_a_few_random_keys_share_each_row(dtype):
    random_keys = mask_for_path("sparse", (1, 1, 64, 3000))
    call = make_call((1, 1, 64, 3000, 64), Window(0, 300) | random_keys, dtype=dtype, dropout=0.2)
    assert path(call) == "tiled+sparse"
    check(call)


@each_path
@pytest.mark.parametrize("step", [-10, 10])
def test_scores_that_climb_or_fall_along_the_keys(wanted, step):
    """Every new tile or key rescales what came before it, or vanishes beside it."""
    call = call_on(wanted, (1, 1, 32, 600, 8), options=False, dtype=torch.float64)
    call.bias = torch.arange(600, dtype=torch.float64) * step
    check(call)


@pytest.mark.parametrize("density", np.geomspace(0.001, 1, 10), ids="{:.3f}".format)
def test_every_density_on_whichever_kernel(density):
    shown = np.random.default_rng(0).random((2, 100, 700)) < density
    check(make_call((1, 2, 100, 700, 32), Dense(shown), dropout=0.1, threads=3))


@each_path
@examples(12)
@given(data=st.data())
def test_drawn_calls(wanted, data):
    sizes = shapes(st.sampled_from([32, 64, 96]), st.sampled_from([600, 770]), 100_000)
    call = data.draw(calls(sizes, lambda shape: st.just(mask_for_path(wanted, shape))))
    assert path(call) == wanted
    check(call)
