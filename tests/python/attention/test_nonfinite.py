"""NaN and Inf reach the rows that see them, and nothing else."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from call_strategies import calls, shapes
from calls import check, make_call, normal, path, run
from effort import examples
from mask_gallery import GALLERY, PATHS, SHAPE, mask_for_path
from mask_specs import Causal, Dense, evaluate
from oracle import Oracle

pytestmark = pytest.mark.usefixtures("isa")
every_mask = pytest.mark.parametrize("mask", GALLERY.values(), ids=GALLERY)


def poison_what_is_hidden(call, poison):
    visible = torch.tensor(evaluate(call.mask, call.shape, call.bias)[0])
    empty = ~visible.any(-1)
    seen = visible.any(2).unflatten(1, (-1, call.group)).any(2)[..., None]
    changes = dict.fromkeys(("q", "out_gradient"), empty[..., None])
    changes |= {name: seen.sum_to_size(*getattr(call, name).shape[:3], 1) == 0 for name in "kv"}
    if call.bias is not None:
        changes["bias"] = visible.sum_to_size(call.bias.shape) == 0
        # Float masks are summed with the bias before they hide anything.
        changes["bias"] &= not any_floats(call.mask)
    if call.lse_gradient is not None:
        changes["lse_gradient"] = empty
    return replace(
        call, **{name: getattr(call, name).masked_fill(at, poison) for name, at in changes.items()}
    )


def any_floats(mask):
    operands = getattr(mask, "operands", [mask])
    return any(isinstance(operand, Dense) and operand.is_float() for operand in operands)


@pytest.mark.parametrize("wanted", PATHS)
def test_every_kernel_keeps_nan_to_the_pairs_that_see_it(wanted):
    shape = (1, 1, 128, 600)
    shown = mask_for_path(wanted, shape).array & (np.arange(600) % 300 != 7)
    call = make_call((*shape, 4), Dense(shown), bias=normal(128, 600), dropout=0.2)
    assert path(call) == wanted
    Oracle(call).check(run(poison_what_is_hidden(call, math.nan)))
    call.k[:, :, shown[0, 0, -1].argmax()] = call.v[:, :, shown[0, 0, 0].argmax()] = math.nan
    check(replace(call, dropout=0.0))


@every_mask
@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
def test_what_nothing_sees_reaches_nothing(mask, options):
    call = make_call((*SHAPE, 8), mask)
    if options:
        call = make_call((*SHAPE, 9), mask, dtype=torch.bfloat16, key_heads=1, dropout=0.3)
        call.bias, call.sinks, call.softcap = normal(*SHAPE), normal(2), 5.0
        call.lse_gradient = normal(*SHAPE[:3])
    oracle = Oracle(call)
    for poison in (math.nan, math.inf, -math.inf):
        oracle.check(run(poison_what_is_hidden(call, poison)))


@examples(25)
@given(calls(shapes(most_pairs=100_000)), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_what_nothing_sees_reaches_nothing_in_drawn_calls(call, poison):
    Oracle(call).check(run(poison_what_is_hidden(call, poison)))


@every_mask
@pytest.mark.parametrize("name", ["q", "k", "v", "out_gradient"])
def test_nan_reaches_only_the_pairs_that_see_it(mask, name):
    call = make_call((*SHAPE, 4), mask)
    getattr(call, name)[0, 0, 2] = getattr(call, name)[:, 1, 66] = math.nan
    check(call)


@every_mask
@pytest.mark.parametrize("name", ["k", "v"])
def test_inf_stays_out_of_the_rows_that_do_not_see_it(mask, name):
    call = make_call((*SHAPE, 4), mask)
    oracle = Oracle(call)
    getattr(call, name)[:, :, 66] = math.inf
    results, spared = run(call), ~oracle.visible[..., 66]
    for result in ("out", "lse", "dq"):
        torch.testing.assert_close(results[result][spared], oracle.exact[result][spared].float())


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("argument", ["bias", "mask"])
def test_nan_in_a_visible_bias_reaches_its_row(queries, argument):
    call = make_call((1, 1, queries, 40, 8))
    bias = torch.zeros(queries, 40)
    bias[-1, 3] = math.nan
    if argument == "bias":
        call = replace(call, mask=Causal("bottom_right"), bias=bias)
    else:
        call.mask = Causal("bottom_right") & Dense(bias)
    assert check(call)["out"][0, 0, -1].isnan().all()
