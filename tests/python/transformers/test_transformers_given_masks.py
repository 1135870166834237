"""A Mask or a Plan as a model's attention_mask means what its array of four axes would."""

import copy

import pytest
import torch
import transformers

import maskwise as mw
from maskwise.transformers import _layer_mask, fuse
from model_checks import assert_close, outputs_and_gradients
from tiny_models import enabled_twin, random_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps its own attention")

IDS = random_tokens(2, 8)
TREE = mw.tree([[-1, 0, 1, 1, 0, 3, -1, 6], [-1, 0, 0, 0, 2, 2, 5, 1]])


def as_floats(mask):
    return torch.where(torch.from_numpy(mask.to_dense(8, 8)), 0, -1e9).expand(2, 1, 8, 8)


def planned(mask):
    return mw.plan(mask, *torch.empty(2, 2, 4, 8, 1))


@pytest.mark.parametrize("form", [lambda mask: mask, planned], ids=["Mask", "Plan"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "gemma3", "bert", "xglm"])
def test_it_is_the_whole_truth(model_type, form):
    eager = tiny_model(model_type)
    positions = torch.from_numpy(TREE.to_dense(8, 8)[:, 0].sum(-1) - 1)
    inputs = {"input_ids": IDS, "position_ids": positions}
    found = outputs_and_gradients(enabled_twin(eager), inputs | {"attention_mask": form(TREE)})
    wanted = outputs_and_gradients(eager, inputs | {"attention_mask": as_floats(TREE)})
    for mine, theirs in zip(found, wanted, strict=True):
        assert_close(mine, theirs)


def test_no_array_is_made_in_eager_or_compiled_calls(monkeypatch):
    monkeypatch.delattr(_layer_mask.LayerMask, "as_tensor")
    eager = tiny_model("llama")
    ours, wanted = enabled_twin(eager), eager(IDS, as_floats(TREE)).logits
    for model in (ours, torch.compile(ours, backend="eager", fullgraph=True)):
        assert_close(model(IDS, TREE).logits, wanted)


@torch.no_grad()
def test_a_draft_tree_is_checked_after_a_cached_prompt():
    eager, prompt, draft = tiny_model("llama"), IDS[:1], IDS[1:, :4]
    ours, positions = enabled_twin(eager), 8 + torch.tensor([[0, 1, 1, 2]])
    found = ours(draft, mw.tree([-1, 0, 0, 2]), positions, past_key_values=ours(prompt)[1]).logits
    for path in ([0, 1], [0, 2, 3]):
        assert_close(found[:, path], eager(torch.cat([prompt, draft[:, path]], 1)).logits[:, 8:])


def test_a_float_array_in_it_gets_its_gradient():
    eager, bias = tiny_model("llama"), torch.randn(8, 8, requires_grad=True)
    losses = [
        model(IDS, mask, labels=IDS).loss
        for model, mask in ((enabled_twin(eager), TREE & bias), (eager, as_floats(TREE) + bias))
    ]
    assert_close(*(torch.autograd.grad(loss, bias)[0] for loss in losses))


@pytest.mark.parametrize("form", [lambda mask: mask, planned], ids=["Mask", "Plan"])
@torch.no_grad()
def test_a_fused_encoder_takes_it_unless_it_holds_floats(form):
    eager, mask = tiny_model("bert"), mw.window(2, 1)
    fused = fuse(copy.deepcopy(eager))
    assert_close(fused(IDS, form(mask)).logits, eager(IDS, as_floats(mask)).logits)
    with pytest.raises(ValueError, match="holds floats"):
        fused(IDS, form(mask & torch.randn(8, 8)))


@pytest.mark.parametrize(
    ("model_type", "more", "reason"),
    [
        ("lfm2", {}, "mixes tokens outside attention"),
        ("t5", {"decoder_input_ids": IDS}, "cross-attention"),
        ("deberta", {}, "makes its masks itself"),
        ("llama", {"seq_idx": IDS}, "also given seq_idx"),
    ],
)
def test_where_it_would_not_be_the_whole_truth_it_is_refused(model_type, more, reason):
    with pytest.raises(ValueError, match=f"a Mask or a Plan.*{reason}"):
        enabled_twin(tiny_model(model_type))(input_ids=IDS, attention_mask=TREE, **more)


def test_a_plan_for_another_shape_a_static_cache_and_a_model_that_was_switched_back():
    ours = enabled_twin(tiny_model("llama"))
    with pytest.raises(ValueError, match="need a plan for"):
        ours(IDS[:, :5], planned(TREE))
    with pytest.raises(ValueError, match="static cache"):
        ours(IDS, TREE, past_key_values=transformers.StaticCache(ours.config, 20))
    ours.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="its attention is 'sdpa'"):
        ours(IDS, TREE)
