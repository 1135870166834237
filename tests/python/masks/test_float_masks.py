"""Which entries of a float mask or bias hide their pair, and what the others add."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from calls import DTYPES, check, explain, make_call, normal, run
from mask_specs import Causal, Dense, Padding, Window

pytestmark = pytest.mark.usefixtures("isa")
CPU = pytest.mark.cpu


def visible_keys(call):
    return round(explain(call).visible * call.shape[3])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("hidden", [-math.inf, -1e4, -1e9, "finfo.min"])
@pytest.mark.parametrize("argument", ["mask", "bias"])
def test_the_usual_hiding_values_save_work(dtype, hidden, argument):
    array = torch.zeros(400, dtype=torch.float64)
    array[100:] = torch.finfo(dtype).min if hidden == "finfo.min" else hidden
    array = array.to(dtype)
    call = make_call((1, 2, 32, 400, 8), dtype=dtype)
    setattr(call, argument, Dense(array) if argument == "mask" else array)
    check(call)
    assert visible_keys(call) == 100
    assert explain(call).computed < 0.5


@pytest.mark.parametrize("top", [0, 5000, -20000])
@pytest.mark.parametrize(("depth", "keys"), [(8191.5, 3), (8192, 2)])
def test_hiding_starts_8192_below_the_top(top, depth, keys):
    call = make_call((1, 1, 1, 3, 8), Dense(torch.tensor([top, top - 1.0, top - depth])))
    call.v[:, :, 2] = math.nan
    assert visible_keys(call) == keys
    assert run(call)["out"].isnan().any() == (keys == 3)


def test_a_score_can_make_up_for_an_entry_that_is_not_hidden():
    q, k = torch.ones(1, 1, 1, 1), torch.tensor([0.0, 8000.0]).reshape(1, 1, 2, 1)
    call = make_call((1, 1, 1, 2, 1), Dense(torch.tensor([0.0, -8000.0])), q=q, k=k)
    assert_close(run(call)["out"], call.v.mean(2, keepdim=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_the_top_is_that_of_the_otherwise_visible_keys(dtype, value):
    """Left padding under a causal mask: the first rows see only padding, and so all of it."""
    array = torch.zeros(150)
    array[:110] = value
    call = make_call((1, 2, 150, 150, 8), Causal() & Dense(array), dtype=dtype)
    assert check(call)["out"].any(-1).all()


def test_a_row_of_float64s_too_low_for_float32_gives_the_mean():
    array = torch.zeros(6, 40, dtype=torch.float64)
    array[2] = torch.finfo(torch.float64).min
    call = make_call((1, 2, 6, 40, 8), Dense(array))
    results = run(call)
    assert_close(results["out"][:, :, 2], call.v.mean(2))
    assert all(x.isfinite().all() for x in results.values())


def call_with_bias(mask, bias, planned):
    mask, bias = (torch.tensor(x, dtype=torch.float64) for x in (mask, bias))
    return make_call((1, 1, 2, 3, 8), Dense(mask), dtype=torch.float64, bias=bias, planned=planned)


@pytest.mark.parametrize(
    ("mask", "bias", "planned", "keys"),
    [
        pytest.param([0, -5000, 0], [0, -5000, 0], False, 2, id="together they hide"),
        pytest.param([0, -5000, 0], [0, -5000, 0], True, 3, id="a plan is judged alone"),
        pytest.param([0, -1e4, 0], [0, 1e4, 0], False, 3, id="they cancel", marks=CPU),
        pytest.param([0, -1e4, -1e4], [-math.inf, 0, 0], False, 2, id="the bias hides the top"),
    ],
)
def test_the_rule_applies_to_the_sum_of_mask_and_bias(mask, bias, planned, keys):
    call = call_with_bias(mask, bias, planned)
    assert visible_keys(call) == keys
    check(call)


@pytest.mark.usefixtures("cuda")
def test_a_gpu_judges_the_sum_too():
    assert visible_keys(call_with_bias([0, -5000, 0], [0, -5000, 0], planned=False)) == 2
    cancelling = call_with_bias([0, -1e4, 0], [0, 1e4, 0], planned=False)
    assert visible_keys(cancelling) == 3
    # It adds one array after the other, so the score is rounded beside 1e4.
    wanted = check(replace(cancelling, mask=None, bias=None))["out"]
    assert_close(run(cancelling)["out"], wanted, rtol=0, atol=1e4 * 2**-50)


@pytest.mark.parametrize(
    ("mask", "bias", "keys"),
    [([0, -1e4, 0], [0, 1e4, 0], 2), ([0, -1e4, -1e4], [-math.inf, 0, 0], 0)],
)
def test_what_a_plan_hides_stays_hidden_under_any_bias(mask, bias, keys):
    call = call_with_bias(mask, bias, planned=True)
    assert visible_keys(call) == keys
    assert_close(run(call), check(replace(call, mask=Dense(call.mask.array == 0))))


def test_the_rule_applies_to_the_sum_of_masks():
    first = Dense(torch.tensor([0, -5000, -1e4, 0], dtype=torch.float64))
    second = Dense(torch.tensor([0, -5000, 1e4, 1], dtype=torch.float64))
    call = make_call((1, 1, 2, 4, 8), first & second, dtype=torch.float64)
    assert visible_keys(call) == 3
    # Adding -1e4 and then 1e4 to a score rounds it at that size.
    summed = check(replace(call, mask=Dense(first.array + second.array)))
    assert_close(run(call), summed, rtol=0, atol=8 * 1e4 * 2**-52)


@pytest.mark.parametrize("hidden", [-math.inf, -1e9])
def test_float_arrays_under_or_and_not(hidden):
    array = Dense(normal(30, 30).masked_fill(normal(30, 30, seed=5) > 0, hidden))
    for mask in (array | Window(2, 2), ~array, ~(~array | Causal()), Padding([9]) | array):
        check(make_call((1, 2, 30, 30, 8), mask))
