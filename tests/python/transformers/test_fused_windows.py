"""The families with rotation, windows or causality: their masks, packings, heads and caches."""

import copy

import peft
import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from encoder_models import (
    MASK,
    WINDOWED,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    library_calls,
    pair,
    text,
)
from maskwise.transformers import enable, fuse, is_fused, last_route
from model_checks import gradients
from tiny_models import random_tokens

CASES = [
    *[(model_type, {}) for model_type in WINDOWED],
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("qwen3", {"is_causal": False}),
]
OTHERS = [(x, {}) for x in ("eurobert", "gte", "jina_embeddings_v3", "nomic_bert")]
OTHERS += [("t5", {"head": "T5EncoderModel"})]
HEADS = [
    *[
        ("modernbert", f"ModernBertFor{x}")
        for x in ("MaskedLM", "SequenceClassification", "QuestionAnswering")
    ],
    *[
        ("qwen3", f"Qwen3For{x}")
        for x in ("CausalLM", "SequenceClassification", "TokenClassification")
    ],
    *[("gemma3_text", x) for x in ("Gemma3ForCausalLM", "Gemma3TextForSequenceClassification")],
]
PADDINGS = {"right": MASK[:2], "left": MASK[1:3], "holes": MASK}


def _name(case):
    return "-".join([case[0], *case[1]])


@pytest.mark.parametrize("case", CASES, ids=_name)
@pytest.mark.parametrize("attention", ["eager", "sdpa", "maskwise"])
def test_every_kind_of_mask(case, attention):
    eager, fused = pair(case[0], **case[1])
    enable(fused) if attention == "maskwise" else fused.set_attn_implementation(attention)
    ids = text()["input_ids"]
    with torch.no_grad():
        with library_calls(1):
            assert_same_states(fused, eager, {"input_ids": ids}, ...)
        with library_calls(1):
            positions = 3 * torch.arange(12).expand(4, -1) + torch.arange(4)[:, None]
            assert_same_states(
                fused, eager, {**text(MASK[[0, 1, 1, 0]]), "position_ids": positions}
            )
        with library_calls(2):  # The window counts holes.
            assert_same_states(fused, eager)
        with library_calls(2):  # A 4-D mask is all that the layers heed.
            scores = torch.randn(4, 1, 12, 12)
            assert_same_states(fused, eager, {"input_ids": ids, "attention_mask": scores}, ...)
    assert_same_gradients(fused, eager, text(), MASK.bool())


@pytest.mark.parametrize("case", CASES + OTHERS, ids=_name)
@pytest.mark.parametrize("is_learning", [False, True])
def test_packed_documents_come_out_as_they_do_alone(case, is_learning):
    eager, fused = pair(case[0], **case[1])
    tokens, lengths = random_tokens(1, 20), [7, 1, 12]
    with torch.set_grad_enabled(is_learning), library_calls(int(not is_learning)):
        got = fused(input_ids=tokens, cu_seq_lens_q=torch.tensor([0, 7, 8, 20]))[0]
        wanted = torch.cat([eager(input_ids=x)[0] for x in tokens.split(lengths, 1)], 1)
    assert_close(got, wanted)
    if is_learning:
        assert_close(gradients(fused, got), gradients(eager, wanted), 1e-3)


@torch.no_grad()
@pytest.mark.parametrize(("model_type", "head"), HEADS)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("has_padding_ids", [False, True])
def test_heads(model_type, head, padding, has_padding_ids):
    eager, fused = pair(model_type, head)
    inputs, real = text(PADDINGS[padding]), PADDINGS[padding].bool()
    if has_padding_ids:
        inputs["input_ids"][~real] = eager.config.pad_token_id
    got, wanted = (model(**inputs)[0] for model in (fused, eager))
    assert last_route(fused) == ("library", None)
    kept = real if wanted.ndim == 3 else ...
    assert_close(got[kept], wanted[kept], 1e-4)
    if head.endswith("CausalLM"):
        labels = inputs["input_ids"].masked_fill(~real, -100)
        assert_close(fused(**inputs, labels=labels).loss, eager(**inputs, labels=labels).loss)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:maskwise")
def test_a_cache_is_filled_if_it_is_asked_for_and_is_never_silently_empty():
    eager, fused = pair("qwen3", "Qwen3ForCausalLM")
    ids = random_tokens(2, 9)
    assert torch.equal(*(model.generate(ids, max_new_tokens=4) for model in (fused, eager)))
    cache = fused(ids[:, :8], use_cache=True).past_key_values
    assert "use_cache" in last_route(fused).reason
    assert_close(fused(ids[:, 8:], past_key_values=cache).logits, eager(ids).logits[:, 8:])
    for model in (fused, eager):
        with pytest.raises(ValueError, match="use_cache=True"):
            model(ids[:, 8:], past_key_values=fused(ids[:, :8]).past_key_values)


def test_a_decoder_beside_an_encoder_is_left_to_generate():
    both = fuse(torch.nn.ModuleList([eager_model("vit"), eager_model("qwen3")]))
    assert list(map(is_fused, both)) == [True, False]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:maskwise")
def test_changes_to_the_new_parts_are_seen(monkeypatch):
    eager, fused = pair("qwen3")
    inputs = {"input_ids": text()["input_ids"]}
    for change, route in (
        (lambda x: setattr(x.config, "sliding_window", 2), "library"),
        (lambda x: x.config.layer_types.reverse(), "library"),
        (lambda x: setattr(x.layers[0].self_attn.k_norm, "variance_epsilon", 1.0), "library"),
        (lambda x: x.rotary_emb.inv_freq.mul_(2), "library"),
        (lambda _: monkeypatch.setattr(modeling_qwen3, "rotate_half", lambda x: x), "unfused"),
    ):
        before = fused(**inputs)[0]
        change(eager), change(fused)
        assert not torch.allclose(assert_same_states(fused, eager, inputs, ...), before, atol=1e-3)
        assert last_route(fused).name == route


@pytest.mark.filterwarnings("ignore:maskwise")
@pytest.mark.parametrize("model_type", ["modernbert", "gemma3_text"])
def test_lora_and_checkpointing(model_type):
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    eager = peft.get_peft_model(eager_model(model_type), settings).train()
    fused = fuse(copy.deepcopy(eager))
    fused.activation_checkpointing_enable({"use_reentrant": False})
    for mask in PADDINGS.values():
        assert_same_gradients(fused, eager, text(mask), mask.bool())
        assert last_route(fused).name == "packed"


def test_dinov2_drops_paths_in_its_own_layers():
    eager, fused = pair("dinov2", drop_path_rate=0.5)
    inputs = {"pixel_values": torch.randn(4, 3, 16, 16)}
    with torch.no_grad(), library_calls(1):
        assert_same_states(fused, eager, inputs, ...)
    with pytest.warns(UserWarning, match="drops the layers"):
        assert_same_states(fused.train(), eager.train(), inputs, ...)


def test_deberta_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="two more products"):
        fuse(eager_model("deberta-v2"))


@torch.no_grad()
def test_siglip_has_both_towers_fused():
    eager, fused = pair("siglip")
    inputs = {**text(), "pixel_values": torch.randn(2, 3, 16, 16)}
    with library_calls(2):
        assert_close(fused(**inputs).logits_per_image, eager(**inputs).logits_per_image)


@pytest.mark.parametrize(("model_type", "head"), [("mpnet", None), ("t5", "T5EncoderModel")])
def test_a_relative_bias_is_a_table_that_reaches_past_its_last_bucket(model_type, head):
    eager, fused = pair(model_type, head, max_position_embeddings=310)
    mask = torch.arange(300) < torch.tensor([[300], [140]])
    inputs = {"input_ids": random_tokens(2, 300), "attention_mask": mask}
    with torch.no_grad(), library_calls(1):
        assert_same_states(fused, eager, inputs, tolerance=1e-4)
    assert_same_gradients(fused, eager, inputs, mask)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        fused(**inputs)
    assert max(sizes) < 300 * 300
