"""The mask hook shows the pairs that Transformers' own mask functions do."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as hf

import maskwise.transformers  # noqa: F401
from effort import examples

make_mask = AttentionMaskInterface()["maskwise"]
attend = AttentionInterface()["maskwise"]

pytestmark = pytest.mark.filterwarnings("ignore:maskwise can.t read")

BATCH = 2


def table(draw, values, length):
    rows = st.lists(st.lists(values, min_size=length, max_size=length), min_size=2, max_size=2)
    return torch.tensor(draw(rows))


@st.composite
def requests(draw):
    """Put together as Transformers does it, for every kind of cache."""
    queries, size = draw(st.integers(1, 9)), draw(st.integers(1, 5))
    is_packed = draw(st.booleans())
    cached = 0 if is_packed else draw(st.integers(0, 6))
    dropped = draw(st.integers(0, cached))
    unfilled = 0 if is_packed else draw(st.sampled_from([0, 0, 3]))
    seen = cached + queries
    padding = None if is_packed or draw(st.booleans()) else table(draw, st.booleans(), seen)
    left = torch.zeros(BATCH, dtype=int) if padding is None else (padding.cumsum(1) == 0).sum(1)
    function = draw(
        st.sampled_from(
            [
                hf.causal_mask_function,
                hf.bidirectional_mask_function,
                hf.sliding_window_causal_mask_function(size),
                hf.sliding_window_bidirectional_mask_function(size),
                hf.chunked_causal_mask_function(size, left),
            ]
        )
    )
    marks = table(draw, st.booleans(), seen + unfilled)
    for join in draw(st.lists(st.sampled_from([hf.and_masks, hf.or_masks]), max_size=2)):
        function = join(function, lambda b, h, i, j: marks[b, j] & (i % 3 != h))
    if is_packed:
        ids = table(draw, st.booleans(), queries).cumsum(1)
        ids -= ids[:, :1].clone()
        positions = (ids[:, :, None] == ids[:, None]).tril(-1).sum(2)
        function = hf.remap_positions_for_packed_sequence(function, positions)
    if draw(st.booleans()):
        blocks = torch.nn.functional.pad(table(draw, st.integers(-1, 1), seen), (0, 3), value=-1)
        function = hf.or_masks(function, hf.blockwise_overlay(blocks))
    if is_packed:
        function = hf.and_masks(function, hf.packed_sequence_mask_function(ids))
    return {
        "batch_size": BATCH,
        "q_length": queries,
        "kv_length": seen + unfilled - dropped,
        "q_offset": torch.tensor(cached) if unfilled else cached,
        "kv_offset": dropped,
        "mask_function": function,
        "attention_mask": padding,
    }


@examples(500)
@given(requests())
def test_every_composition_shows_the_same_pairs(request):
    expected = hf.sdpa_mask(**request, allow_is_causal_skip=False)
    mask = make_mask(**request)
    if isinstance(request["q_offset"], torch.Tensor):
        request["q_offset"] += 5  # As a static cache does, before any layer attends.
    batch, _, queries, keys = mask.shape
    # With equal scores and the identity as values, the output is the pattern itself.
    values = torch.eye(keys).expand(batch, 2, keys, keys)
    q, k = torch.zeros(batch, 2, queries, 1), torch.zeros(batch, 2, keys, 1)
    out, _ = attend(torch.nn.Identity(), q, k, values, mask)
    assert torch.equal(out.transpose(1, 2) > 0, expected.expand(-1, 2, -1, -1))
    assert torch.equal(
        mask.as_tensor(), hf.eager_mask(**request | {"q_offset": mask.request.query_offset})
    )


@pytest.mark.parametrize(
    "function",
    [
        hf.sliding_window_causal_mask_function(4),
        hf.sliding_window_bidirectional_mask_function(4),
        hf.chunked_causal_mask_function(4, torch.zeros(1, dtype=int)),
        hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(torch.zeros(1, 8, dtype=int))),
        hf.or_masks(
            hf.sliding_window_causal_mask_function(4),
            hf.blockwise_overlay(torch.zeros(1, 8, dtype=int)),
        ),
    ],
)
def test_known_functions_become_structure(function):
    mask = make_mask(batch_size=1, q_length=8, kv_length=8, mask_function=function)
    assert "predicate" not in repr(mask.structure)


def test_a_model_can_compute_with_its_mask():
    request = {"batch_size": 1, "q_length": 3, "kv_length": 3}
    mask, array = make_mask(**request), hf.eager_mask(**request)
    assert mask.to("cpu", non_blocking=True) is mask
    for use in (
        lambda x: torch.ones(3) + x,
        lambda x: 1.0 - x * 0.5,
        lambda x: x[:, 0, 1:].double(),
        lambda x: torch.cat([x, x], dim=1),
        lambda x: x == 0,
        lambda x: x.to(torch.float64),
    ):
        assert torch.equal(use(mask), use(array))


@pytest.mark.parametrize(
    ("queries", "options", "seen"),
    [
        (2, {}, [1, 2]),
        (1, {}, [4]),
        (2, {"is_causal": False}, [4, 4]),
        (3, {"cu_seq_lens_q": [0, 1, 3], "cu_seq_lens_k": [0, 2, 4]}, [2, 1, 2]),
        (2, {"is_causal": False, "indices": torch.tensor([[[0, 3, -1], [2, 2, 4]]])}, [2, 1]),
    ],
)
def test_arguments_make_the_mask_when_there_is_none(queries, options, seen):
    layer = torch.nn.Identity()
    layer.is_causal = True
    q, k, v = torch.zeros(1, 1, queries, 1), torch.zeros(1, 1, 4, 1), torch.eye(4)[None, None]
    out, _ = attend(layer, q, k, v, None, **options)
    assert (out > 0).sum(-1).flatten().tolist() == seen


def test_a_function_that_we_cannot_read_is_evaluated_with_a_warning():
    disguised = functools.wraps(hf.causal_mask_function)(lambda b, h, i, j: j >= i)
    with pytest.warns(UserWarning, match="can't read"):
        mask = make_mask(batch_size=1, q_length=3, kv_length=3, mask_function=disguised)
    assert mask.structure.to_dense(3, 3)[0, 0].sum(1).tolist() == [3, 2, 1]


@examples(100)
@given(requests(), st.integers(0, 10))
def test_the_last_queries_of_a_mask_need_no_array(request, count):
    mask = make_mask(**request)
    tail, keys = mask[:, :, -count:, :], request["kv_length"]
    assert mask.tensor is None
    q, k = torch.zeros(BATCH, 1, tail.shape[2], 1), torch.zeros(BATCH, 1, keys, 1)
    out, _ = attend(torch.nn.Identity(), q, k, torch.eye(keys).expand(BATCH, 1, -1, -1), tail)
    expected = hf.sdpa_mask(**request, allow_is_causal_skip=False)[:, :, -count:]
    assert torch.equal(out.transpose(1, 2) > 0, expected)
    assert torch.equal(tail.as_tensor() == 0, expected)
