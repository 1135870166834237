"""A model that shares prefixes gives what its rows would, from fewer tokens."""

import copy
import pickle
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import maskwise as mw
from effort import examples
from maskwise.transformers import _attention, share_prefixes, token_counts
from model_checks import assert_close, generated_logits, gradients, shared_inputs
from tiny_models import enabled_twin, random_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("error:.*can't share prefixes", "ignore::FutureWarning")

IDS = random_tokens(1, 12).repeat(2, 1)
SQUARE = torch.full((2, 1, 12, 12), -1e9).triu(1)


def sharing_twin(model):
    return share_prefixes(copy.deepcopy(model))


def batch(**more):
    """With positions that let rows with different padding share."""
    inputs = shared_inputs()
    mask = inputs["attention_mask"]
    return {**inputs, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), **more}, mask.bool()


def labels_for(inputs):
    real = inputs["attention_mask"].bool()
    return inputs["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)


def assert_same_training(ours, theirs, inputs, real, tolerance=1e-4):
    results = []
    for model in (ours, theirs):
        output = model(**inputs)
        logits = output.logits[real] if output.logits.ndim == 3 else output.logits
        results.append((output.loss, logits, gradients(model, output.loss + logits / 100)))
    for mine, wanted in zip(*results, strict=True):
        assert_close(mine, wanted, tolerance)


@pytest.fixture(scope="module")
def twins():
    models = [tiny_model(name) for name in ("gpt2", "mistral", "opt")]
    return [(sharing_twin(model), model) for model in models]


@st.composite
def rows(draw):
    """Few kinds of token, so that rows often begin alike; any may be all padding."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count, length = draw(st.integers(1, 6)), draw(st.integers(2, 14))
    ids, mask = rng.integers(4, 7, (count, length)), np.zeros((count, length), int)
    texts = [rng.integers(4, 7, length)]
    pads_left, has_holes = draw(st.booleans()), draw(st.booleans())
    for row in range(count):
        texts.append(
            np.where(np.arange(length) < rng.integers(length + 1), rng.choice(texts), ids[row])
        )
        start = rng.integers(length // 2) if pads_left else 0
        size = rng.integers(length - start + 1)
        ids[row, start : start + size], mask[row, start : start + size] = texts[-1][:size], 1
    mask[rng.random(mask.shape) < 0.1 * has_holes] = 0
    mask[0, -2:] = 1
    return torch.tensor(ids), torch.tensor(mask)


@examples(60)
@given(rows(), st.integers(0, 2), st.booleans(), st.booleans())
def test_any_rows_equal_eager(twins, drawn, which, has_positions, use_cache):
    (ids, mask), (ours, eager) = drawn, twins[which]
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": use_cache}
    if has_positions:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    inputs["labels"] = labels_for(inputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*left padding puts")
        assert_same_training(ours, eager, inputs, mask.bool())


def test_exactly_the_distinct_tokens_reach_the_layers_and_the_head():
    ours, (inputs, real) = sharing_twin(tiny_model("llama")), batch()
    real[3, 13:15] = True
    inputs["attention_mask"], inputs["position_ids"] = real, (real.cumsum(1) - 1).clamp(min=0)
    texts = [row[kept].tolist() for row, kept in zip(inputs["input_ids"], real, strict=True)]
    distinct = len({tuple(text[: end + 1]) for text in texts for end in range(len(text))})
    shapes = []
    for module in (ours.model.layers[1].mlp, ours.lm_head):
        module.register_forward_hook(lambda module, args, output: shapes.append(args[0].shape[:2]))
    ours(**inputs)
    assert shapes == [(1, distinct), (1, distinct + 1)]  # The head has one more, for padding.
    assert token_counts(ours) == (real.numel(), distinct)
    assert token_counts(ours).saved == real.numel() - distinct


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mixtral", "gpt_oss"])
def test_states_and_the_routers_loss(model_type):
    eager = tiny_model(model_type)
    ours, (inputs, real) = sharing_twin(eager), batch(output_hidden_states=True)
    inputs["labels"] = labels_for(inputs)
    if hasattr(eager.config, "output_router_logits"):
        inputs["output_router_logits"] = True
    found, wanted = ours(**inputs), eager(**inputs)
    assert found.keys() == wanted.keys()
    for mine, theirs in zip(found.hidden_states, wanted.hidden_states, strict=True):
        assert_close(mine[real], theirs[real])
    if "aux_loss" in wanted:
        assert_close(found.aux_loss, wanted.aux_loss)
        assert_close(
            found.router_logits[1][real.flatten()], wanted.router_logits[1][real.flatten()]
        )
    assert_same_training(ours, eager, inputs, real)
    assert token_counts(ours).saved > 0


@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_padding_that_the_loss_reads_is_computed(model_type):
    model = tiny_model(model_type)
    ours, (inputs, real) = sharing_twin(model), batch()
    for labels in (inputs["input_ids"], inputs["input_ids"].masked_fill(~real, -100)):
        assert_same_training(ours, enabled_twin(model), {**inputs, "labels": labels}, real)


@pytest.mark.parametrize("padding", [1, 2])
def test_a_classifier_reads_its_token_even_in_padding(padding):
    model = tiny_model("llama", transformers.LlamaForSequenceClassification, pad_token_id=padding)
    ours, (inputs, real) = sharing_twin(model), batch(labels=torch.arange(8) % 2)
    assert_same_training(ours, model, inputs, real)
    assert token_counts(ours).saved > 0


def test_the_losss_options_and_errors():
    eager = tiny_model("llama")
    ours, (inputs, real) = sharing_twin(eager), batch()
    inputs["labels"] = labels = labels_for(inputs)
    shifted = labels.roll(-1, 1).masked_fill(torch.arange(24) > 20, -100)
    for more in ({"num_items_in_batch": torch.tensor(7)}, {"shift_labels": shifted}):
        assert_same_training(ours, eager, inputs | more, real)
    for label in (-3, 64):
        with pytest.raises(IndexError, match=str(label)):
            ours(**inputs | {"labels": labels.masked_fill(labels > 9, label)})


def test_logits_that_the_model_changes_in_place_reach_the_loss():
    models = [sharing_twin(eager := tiny_model("llama")), eager]
    for model in models:
        model(IDS, labels=IDS)
        loss = model.loss_function
        model.loss_function = lambda logits, loss=loss, **more: loss(logits.mul_(3), **more)
    inputs, real = batch()
    assert_same_training(*models, inputs | {"labels": labels_for(inputs)}, real)


@pytest.mark.parametrize(
    "kept", [1, 5, 24, torch.tensor([9, 3]), torch.arange(24).flip(0)], ids=str
)
def test_logits_to_keep(kept):
    eager, (inputs, real) = tiny_model("llama"), batch(logits_to_keep=kept)
    real = real[:, -kept:] if isinstance(kept, int) else real[:, kept]
    with torch.inference_mode():
        assert_close(sharing_twin(eager)(**inputs).logits[real], eager(**inputs).logits[real])


def test_arguments_as_people_bring_them():
    eager, (inputs, real) = tiny_model("gpt2"), batch()
    ours, types = sharing_twin(eager), (torch.arange(8)[:, None] * torch.arange(24) > 8).long()
    ids, positions = inputs["input_ids"], inputs["position_ids"]
    wanted = eager(ids, None, real, types, positions).logits[real]
    strided = ids.int().T.contiguous().T
    for mask in (real, real.float(), real.to(torch.uint8)):
        found = ours(strided, None, mask, types, positions.int(), return_dict=False)
        assert_close(found[0][real], wanted)
    assert token_counts(ours).saved > 0
    same = ids[:1].expand(3, -1)
    assert_close(share_prefixes(ours)(same).logits, eager(same.contiguous()).logits)
    assert token_counts(ours) == (72, 24)
    nothing = ours(ids, attention_mask=torch.zeros_like(ids)).logits
    assert nothing.shape == (8, 24, 64)
    assert nothing.isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant):
    config = peft.LoraConfig(
        target_modules=["q_proj", "up_proj", "lm_head"], init_lora_weights=False
    )
    eager = peft.get_peft_model(tiny_model("mistral"), config).train()
    ours, (inputs, real) = sharing_twin(eager), batch()
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(ours, eager, inputs | {"labels": labels_for(inputs)}, real)
    assert token_counts(ours).saved > 0


def test_autocast():
    eager, (inputs, real) = tiny_model("llama"), batch()
    with torch.autocast("cpu", torch.bfloat16):
        inputs["labels"] = labels_for(inputs)
        assert_same_training(sharing_twin(eager), eager, inputs, real, tolerance=5e-2)


def test_a_device_without_our_kernels_gets_the_tree_as_an_array(monkeypatch):
    monkeypatch.setattr(_attention, "reason_to_leave", lambda *args, **kwargs: "no kernels")
    eager, (inputs, real) = tiny_model("mistral"), batch()
    ours = sharing_twin(eager)
    assert_same_training(ours, eager, inputs | {"labels": labels_for(inputs)}, real)
    assert token_counts(ours).saved > 0


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 8},
        {"do_sample": True, "num_return_sequences": 8, "cache_implementation": "static"},
        {"num_beams": 8},
    ],
    ids=str,
)
def test_generate_reads_each_prompt_once(options):
    eager = tiny_model("gemma2")
    ours, results = sharing_twin(eager), []
    mask = (torch.arange(14) >= torch.tensor([[0], [4]])).long()
    for model in (ours, eager):
        torch.manual_seed(0)
        steps = {"max_new_tokens": 4, "min_new_tokens": 4}
        results.append(
            model.generate(random_tokens(2, 14), attention_mask=mask, **steps, **options)
        )
    assert torch.equal(*results)
    assert token_counts(ours).computed == 14 + 10 + 16 * 3


@torch.no_grad()
def test_layers_that_reuse_the_keys_of_earlier_ones():
    kinds = ["sliding_attention", "full_attention"] * 2
    eager = tiny_model(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds
    )
    ours, prompts = sharing_twin(eager), {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    assert_close(generated_logits(ours, **prompts), generated_logits(eager, **prompts))
    assert token_counts(ours).saved == 12


def test_the_calls_own_cache_goes_on_in_every_row():
    eager, (inputs, real) = tiny_model("gemma2"), batch()
    mask = torch.nn.functional.pad(real, (0, 1), value=True)
    step = {"input_ids": random_tokens(8, 1), "position_ids": real.sum(1, keepdim=True)}
    ours, theirs = (
        model(**step, attention_mask=mask, past_key_values=model(**inputs)[1]).logits
        for model in (sharing_twin(eager), eager)
    )
    assert_close(ours, theirs)


def test_rotary_models_share_across_left_padding_unless_a_cache_keeps_the_positions():
    eager, text = tiny_model("llama"), random_tokens(1, 20)
    ids, real = torch.cat([text, text.roll(3)]), torch.arange(20) >= torch.tensor([[0], [3]])
    ours, wanted = sharing_twin(eager), eager(ids, real).logits[real]
    assert_close(ours(ids, real, use_cache=False).logits[real], wanted)
    assert token_counts(ours).computed == 20
    with pytest.warns(UserWarning, match="left padding.*use_cache=False"):
        assert_close(ours(ids, real).logits[real], wanted)


def test_a_rotation_that_is_chosen_by_the_padded_length():
    rotation = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    eager = tiny_model("llama", rope_parameters=rotation, max_position_embeddings=8)
    ours, ids = sharing_twin(eager), random_tokens(1, 30).expand(2, -1)
    real = torch.arange(30) < torch.tensor([[12], [9]])
    assert_close(ours(ids, real).logits[real], eager(ids, real).logits[real])
    assert token_counts(ours).computed == 13


@pytest.mark.parametrize(
    ("model_type", "config", "inputs", "reason"),
    [
        (
            "llama",
            {},
            {"input_ids": None, "inputs_embeds": torch.randn(2, 12, 32)},
            "inputs_embeds",
        ),
        ("llama", {}, {"attention_mask": SQUARE}, "attention_mask is not one number"),
        ("llama", {}, {"position_ids": torch.arange(12)[None] % 6}, "rows are packed"),
        ("llama", {}, {"position_ids": torch.arange(12)[None] * 2}, "position_ids jump"),
        ("llama", {}, {"position_ids": torch.arange(12)[None] + 0.5}, "not one integer"),
        ("llama", {}, {"is_causal": False}, "not plainly causal"),
        ("lfm2", {}, {}, "mixes tokens outside attention"),
        ("falcon", {"alibi": True}, {}, "where a token lies"),
        ("bert", {}, {}, "marked as causal"),
        ("bloom", {}, {}, "its own attention"),
    ],
)
def test_what_cannot_be_shared_runs_unshared_with_one_notice(model_type, config, inputs, reason):
    eager, inputs = (
        tiny_model(model_type, **config),
        {"input_ids": IDS, "use_cache": False} | inputs,
    )
    ours = sharing_twin(eager)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(ours(**inputs).logits, eager(**inputs).logits)
    (notice,) = [str(x.message) for x in notices if "can't share prefixes" in str(x.message)]
    assert reason in notice
    assert token_counts(ours) == (48, 48)


def test_a_layer_that_computes_with_its_mask_leaves_the_cache_to_the_unshared_run():
    eager = tiny_model("llama")
    ours, cache = sharing_twin(eager), transformers.DynamicCache()
    name = "attention_mask"
    ours.model.layers[1].register_forward_pre_hook(
        lambda layer, args, kwargs: (args, kwargs | {name: kwargs[name] + 0}),
        with_kwargs=True,
    )
    with pytest.warns(UserWarning, match="computes with its mask"):
        assert_close(ours(IDS, past_key_values=cache).logits, eager(IDS).logits)
    assert_close(cache.layers[0].keys, eager(IDS)[1].layers[0].keys)


def test_adapters_that_are_chosen_by_row():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    eager = peft.get_peft_model(tiny_model("llama"), config).eval()
    inputs = {"input_ids": IDS, "adapter_names": ["default", "__base__"]}
    with pytest.warns(UserWarning, match="adapters are chosen for each row"):
        assert_close(sharing_twin(eager)(**inputs).logits, eager(**inputs).logits)


def test_a_cache_that_holds_tokens_and_a_compiled_call_run_unshared():
    eager = tiny_model("llama")
    ours, wanted = sharing_twin(eager), eager(IDS).logits
    with pytest.warns(UserWarning, match="already holds tokens"):
        found = ours(IDS[:, 5:], past_key_values=ours(IDS[:, :5])[1]).logits
    assert_close(found, wanted[:, 5:])
    with pytest.warns(UserWarning, match="being compiled"):
        found = torch.compile(ours, backend="eager", fullgraph=True)(IDS).logits
    assert_close(found, wanted)


def test_a_mask_of_the_callers_own_is_not_shared():
    eager = tiny_model("llama")
    with pytest.warns(UserWarning, match="attention_mask is not one number"):
        assert_close(sharing_twin(eager)(IDS, mw.causal()).logits, eager(IDS).logits)


def test_dropout_draws_once_for_a_shared_token():
    ours = sharing_twin(tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)).train()
    first, second = ours(IDS).logits, ours(IDS).logits
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first, second)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_shares_with_its_own_weights_until_it_is_told_not_to(duplicate):
    eager = tiny_model("llama")
    original = sharing_twin(eager)
    twin, inputs = duplicate(original), {"input_ids": IDS, "labels": IDS}
    original.model.norm.weight.data.zero_()
    assert_close(twin(**inputs).loss, eager(**inputs).loss)
    assert (token_counts(twin), token_counts(original)) == ((24, 12), (0, 0))
    assert twin.state_dict().keys() == eager.state_dict().keys()

    twin = duplicate(share_prefixes(twin, enabled=False))
    assert_close(generated_logits(twin), generated_logits(eager))
    assert token_counts(twin) == (0, 0)
    assert twin.loss_function is eager.loss_function


def test_what_is_no_causal_model():
    with pytest.raises(TypeError, match="share_prefixes: model is a Linear"):
        share_prefixes(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="enabled is 'no'"):
        share_prefixes(tiny_model("llama"), "no")
    with pytest.warns(UserWarning, match="holds no causal model"):
        share_prefixes(tiny_model("t5"))
