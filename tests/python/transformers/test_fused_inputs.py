"""The masks, packings, shapes, dtypes and activations that a fused model meets."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from effort import examples
from encoder_models import (
    MASK,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    library_calls,
    pair,
    text,
)
from maskwise.transformers import enable, fuse

pytestmark = pytest.mark.cpu

LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(params=["inference", "with gradients"])
def route(request):
    """Runs a test through the C++ stack, and through the packed layers."""
    with torch.set_grad_enabled(request.param != "inference"):
        yield


@examples(40)
@given(data=st.data())
@torch.no_grad()
def test_any_size_and_padding(isa, data):
    heads, head_size = data.draw(st.integers(1, 4)), data.draw(st.sampled_from([1, 6, 13, 32]))
    eager = eager_model(
        data.draw(st.sampled_from(["bert", "mpnet"])),
        hidden_size=heads * max(head_size, 3),
        num_attention_heads=heads,
        intermediate_size=data.draw(st.sampled_from([1, 7, 50, 1100])),
    )
    fused = fuse(copy.deepcopy(eager))
    shape = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 60))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    inputs = text(torch.rand(shape) < data.draw(st.sampled_from([0.0, 0.3, 0.9, 1.0])))
    with library_calls(1):
        got = fused(**inputs).last_hidden_state
    real = inputs["attention_mask"]
    assert_close(got[real].double(), eager.double()(**inputs).last_hidden_state[real], 1e-4)
    assert not got[~real].any()


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "roformer"])
@pytest.mark.parametrize("empty_rows", [[1], [0, 1, 2, 3]])
def test_rows_of_nothing_but_padding(route, model_type, empty_rows):
    eager, fused = pair(model_type)
    mask = MASK.clone()
    mask[empty_rows] = 0
    assert not assert_same_states(fused, eager, text(mask))[empty_rows].any()


@pytest.mark.parametrize(
    "mask",
    [None, MASK.bool(), MASK.float(), MASK.to(torch.int8), MASK.T.contiguous().T, MASK[:1]],
    ids=["none", "bool", "float", "int8", "transposed", "one row"],
)
def test_spellings_of_padding(route, mask):
    eager, fused = pair("bert")
    real = (torch.ones_like(MASK) if mask is None else mask).bool().expand_as(MASK)
    got = fused(text()["input_ids"], mask).last_hidden_state
    assert_close(got[real], eager(text()["input_ids"], real).last_hidden_state[real])


def test_padding_that_holds_nan(route):
    eager, fused = pair("bert")
    real = MASK.bool()
    clean = torch.randn(*MASK.shape, 32)
    dirty = torch.where(real[..., None], clean, torch.nan)
    got = fused(inputs_embeds=dirty, attention_mask=MASK).last_hidden_state
    assert_close(got[real], eager(inputs_embeds=clean, attention_mask=MASK)[0][real])


def _pair_masks():
    torch.manual_seed(5)
    shown = (torch.rand(4, 1, 12, 12) < 0.4) | torch.eye(12, dtype=torch.bool)
    return {
        "bool": shown,
        "float": torch.where(shown, 0, LOWEST),
        "padding": MASK.bool()[:, None, None].repeat(1, 1, 12, 1),
        "bias": torch.randn(4, 4, 12, 12).masked_fill(~shown, -torch.inf),
        "bias of keys": torch.randn(4, 1, 1, 12),
        "shared": shown[:1],
    }


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
@pytest.mark.parametrize("name", _pair_masks())
def test_masks_over_pairs(route, model_type, name):
    eager, fused = pair(model_type)
    mask, ids = _pair_masks()[name], text()["input_ids"]
    # Eager attention would add a bool mask as 0 and 1.
    wanted = eager(ids, mask if mask.is_floating_point() else torch.where(mask, 0, LOWEST))[0]
    real = MASK.bool() if name == "padding" else ...
    assert_close(fused(ids, mask)[0][real], wanted[real])


def test_a_learned_mask_gets_its_gradient():
    gradients = []
    for model in pair("bert"):
        bias = torch.zeros(4, 1, 12, 12, requires_grad=True)
        model.requires_grad_(False)(text()["input_ids"], bias)[0][..., 0].sum().backward()
        gradients.append(bias.grad)
    assert_close(*gradients)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "mpnet"])
@pytest.mark.parametrize("stated_by", ["positions", "offsets", "offsets beside padding"])
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.filterwarnings("ignore:maskwise")
def test_packed_documents_are_kept_apart(route, model_type, stated_by, is_hooked):
    eager, fused = pair(model_type)
    if is_hooked:
        linears = [x for x in fused.modules() if isinstance(x, torch.nn.Linear)]
        linears[0].register_forward_hook(lambda *_: None)
    ids = text()["input_ids"][:2]
    lengths = [5, 7, 2, 1, 9]
    first = 2 if model_type == "mpnet" else 0
    positions = torch.cat([torch.arange(n) for n in lengths]).view(2, 12) + first
    options = {"position_ids": positions}
    if stated_by != "positions":
        options["cu_seq_lens_q"] = torch.tensor([0, *lengths]).cumsum(0)
    if stated_by == "offsets beside padding":
        options["attention_mask"] = (torch.arange(24) < 20).view(2, 12)
        lengths[-1] -= 4
    documents = ids.flatten()[: sum(lengths)].split(lengths)
    wanted = torch.cat([eager(document[None])[0][0] for document in documents])
    assert_close(fused(ids, **options)[0].flatten(0, 1)[: sum(lengths)], wanted)


def test_positions_beside_a_padding_mask_mean_what_they_do_without_fusing(route):
    eager, fused = pair("bert")
    inputs = {**text(torch.ones(2, 12)), "position_ids": torch.arange(6).repeat(2, 2)}
    together = assert_same_states(fused, eager, inputs)
    apart = assert_same_states(enable(fused), enable(eager), inputs)
    assert_close(fused.forward(**inputs)[0], apart)  # As PEFT calls it, past all hooks.
    assert not torch.allclose(together, apart, atol=1e-2)


def test_a_mask_of_the_wrong_size_is_named(route):
    with pytest.raises(ValueError, match=r"4 rows of 11 tokens, but the input has 4 of 12"):
        pair("bert")[1](text()["input_ids"], MASK[:, :11])


@torch.no_grad()
@pytest.mark.parametrize(
    "name",
    [
        *("gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"),
        *("quick_gelu", "relu", "silu", "swish"),
    ],
)
def test_each_activation_is_the_exact_one(isa, name):
    """The two GELUs differ by up to 5e-4."""
    eager, fused = pair("bert", hidden_act=name)
    for model in (eager, fused):
        model.encoder.layer[0].intermediate.dense.weight.mul_(6)
    with library_calls(1):
        got = fused(**text()).last_hidden_state
    wanted = eager.double()(**text()).last_hidden_state
    assert_close(got[MASK.bool()].double(), wanted[MASK.bool()], 5e-6)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats_are_at_least_as_accurate_as_eager(isa, dtype):
    eager, fused = (model.to(dtype) for model in pair("bert"))
    with library_calls(1):
        got = fused(**text()).last_hidden_state
    assert got.dtype is dtype
    plain = eager(**text()).last_hidden_state
    exact = eager.double()(**text()).last_hidden_state
    assert (got - exact)[MASK.bool()].norm() <= (plain - exact)[MASK.bool()].norm()


@torch.no_grad()
def test_float64_runs_packed():
    eager, fused = (model.double() for model in pair("bert"))
    with library_calls(0):
        states = assert_same_states(fused, eager, tolerance=1e-12)
    assert not states[~MASK.bool()].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_dropout(reentrant):
    rates = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}
    plain = pair("bert", **rates)[1].train()
    recomputing = copy.deepcopy(plain)
    recomputing.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(recomputing, plain, text(), MASK.bool())
    assert _saved_elements(recomputing) < _saved_elements(plain) / 3


def _saved_elements(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        model(**text())
    return sum(sizes)


def test_training_saves_nothing_for_padding():
    fused = pair("bert")[1].train()
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda x: x):
        fused(**text(torch.eye(4, 50)))
    assert sum(shape.numel() == 4 * 50 * 32 for shape in shapes) <= 2  # The embeddings' and last.


def test_autocast(route):
    eager, fused = pair("bert")
    exact = eager(**text())[0][MASK.bool()]
    with torch.autocast("cpu", torch.bfloat16), library_calls(0):
        got, plain = (model(**text())[0][MASK.bool()] for model in (fused, eager))
    assert got.dtype is plain.dtype
    assert 1e-4 < (got - exact).norm() < 2 * (plain - exact).norm()
    if got.requires_grad:
        got[:, 0].sum().backward()
        assert fused.encoder.layer[0].attention.self.query.weight.grad.abs().sum() > 0


@torch.no_grad()
def test_monte_carlo_dropout():
    fused = pair("bert", attention_probs_dropout_prob=0.5)[1]
    assert torch.equal(fused(**text())[0], fused(**text())[0])
    fused.encoder.layer[1].attention.self.dropout.train()
    assert not torch.equal(fused(**text())[0], fused(**text())[0])
