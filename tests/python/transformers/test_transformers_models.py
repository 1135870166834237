"""Models on maskwise give eager attention's outputs and gradients, and our kernel computes them."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers

import maskwise.transformers
from maskwise.transformers import _layer_mask, enable
from model_checks import (
    LENGTH,
    assert_close,
    generated_logits,
    outputs_and_gradients,
    padded_inputs,
    padding_mask,
)
from processes import run_script
from tiny_models import enabled_twin, kernel_calls, loaded_twin, random_tokens, tiny_model

DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "gpt2"]
# Chunks, top-k keys, a sink for each query, and a mask that the model computes with.
RARER_DECODERS = ["llama4_text", "deepseek_v32", "inkling2_text", "doge"]
ENCODERS = ["bert", "roberta", "modernbert"]
OWN_ATTENTION = ["mpnet", "bloom", "longformer", "roformer", "rembert", "xglm", "gpt_neo", "git"]


def assert_equals_eager(eager, ours, inputs, real=slice(None), calls=2):
    with kernel_calls() as kernel:
        found = outputs_and_gradients(ours, inputs, real)
    assert kernel.call_count == calls
    for mine, theirs in zip(found, outputs_and_gradients(eager, inputs, real), strict=True):
        assert_close(mine, theirs)


@pytest.mark.parametrize("twin", [loaded_twin, enabled_twin])
@pytest.mark.parametrize("model_type", [*DECODERS, *RARER_DECODERS, *ENCODERS, "t5", "bart"])
def test_text_models_equal_eager(model_type, twin):
    eager = tiny_model(model_type)
    ours = twin(eager)
    inputs, real = padded_inputs(eager)
    calls = 6 if model_type in ("t5", "bart", "inkling2_text") else 2
    assert_equals_eager(eager, ours, inputs, real, calls)
    del inputs["attention_mask"]
    assert_equals_eager(eager, ours, inputs, calls=calls)


@pytest.mark.parametrize("twin", [loaded_twin, enabled_twin])
def test_whisper_and_vit_equal_eager(twin):
    whisper = tiny_model("whisper", transformers.WhisperForConditionalGeneration)
    speech = {"input_features": torch.randn(2, 8, 32), "decoder_input_ids": random_tokens(2, 6)}
    assert_equals_eager(whisper, twin(whisper), speech, calls=6)
    vit = tiny_model("vit")
    assert_equals_eager(vit, twin(vit), {"pixel_values": torch.randn(2, 3, 16, 16)})


def test_image_tokens_see_each_other_in_gemma_3():
    eager = tiny_model("gemma3", mm_tokens_per_image=4, image_token_index=3)
    inputs, real = padded_inputs(eager)
    inputs["input_ids"][:, 5:9] = 3
    inputs["token_type_ids"] = (inputs["input_ids"] == 3).long()
    inputs["pixel_values"] = torch.randn(3, 3, 16, 16)
    assert_equals_eager(eager, enabled_twin(eager), inputs, real, calls=4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"num_beams": 3},
        {"num_beams": 2, "cache_implementation": "static"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "gpt2", "t5", "bart"]
)
def test_generate_equals_eager(model_type, options):
    eager = tiny_model(model_type)
    with kernel_calls() as kernel:
        found = generated_logits(enabled_twin(eager), **options)
    assert kernel.call_count >= 10
    assert_close(found, generated_logits(eager, **options))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "llama4_text"])
@torch.no_grad()
def test_later_chunks_see_the_cache(model_type, is_static):
    eager = tiny_model(model_type)
    ours = enabled_twin(eager)
    tokens, mask = random_tokens(3, LENGTH), padding_mask()
    if is_static:
        cache = transformers.StaticCache(ours.config, max_cache_len=LENGTH + 3)
    else:
        cache = transformers.DynamicCache(config=ours.config)
    chunks = [
        ours(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in ((0, 2), (2, 7), (7, 8), (8, LENGTH))
    ]
    real = mask.bool()
    assert_close(torch.cat(chunks, 1)[real], eager(tokens, attention_mask=mask).logits[real])


@pytest.mark.parametrize("kind", ["bool", "float", "learned"])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_users_own_mask_works_in_training(model_type, kind):
    eager = tiny_model(model_type).train()
    shown = (torch.rand(2, 1, LENGTH, LENGTH) < 0.4) | torch.eye(LENGTH, dtype=torch.bool)
    bias = torch.randn(shown.shape) if kind == "learned" else torch.zeros(shown.shape)
    array = bias.masked_fill(~shown, torch.finfo(torch.float32).min)
    mine, theirs = (array.clone().requires_grad_(kind == "learned") for _ in range(2))
    # These positions restart, but a mask given pair by pair is the whole truth.
    inputs = {"input_ids": random_tokens(2, LENGTH), "position_ids": torch.arange(LENGTH)[None] % 5}
    with kernel_calls() as kernel:
        given = shown if kind == "bool" else mine
        found = outputs_and_gradients(enabled_twin(eager), {**inputs, "attention_mask": given})
    assert kernel.call_count == 2
    expected = outputs_and_gradients(eager, {**inputs, "attention_mask": theirs})
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)
    if kind == "learned":
        assert_close(mine.grad, theirs.grad)


@pytest.mark.parametrize(("model_type", "plans"), [("llama", 1), ("gemma2", 2), ("modernbert", 2)])
def test_layers_share_one_plan_for_each_kind(model_type, plans):
    ours = enabled_twin(tiny_model(model_type, num_hidden_layers=4))
    with pytest.MonkeyPatch.context() as patch, kernel_calls() as kernel:
        patch.delattr(_layer_mask.LayerMask, "as_tensor")
        ours(**padded_inputs(ours)[0])
    assert kernel.call_count == 4
    assert len({id(call.args[1]) for call in kernel.call_args_list}) == plans


def test_long_rows_need_no_square_array():
    pytest.importorskip("resource")
    growth = run_script("""
        import resource, torch, transformers, maskwise.transformers
        config = transformers.MistralConfig(
            vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
            num_attention_heads=1, num_key_value_heads=1, sliding_window=64,
        )
        model = maskwise.transformers.enable(transformers.MistralModel(config))

        def peak_after(length):
            index = torch.arange(length)[None]
            mask = (index > 3) & (index % 1000 != 7)
            out = model(index % 8, attention_mask=mask, position_ids=index % 5000)[0]
            out.sum().backward()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        before = peak_after(100)
        print(peak_after(100_000) - before)
    """)
    assert int(growth) * 1024 < 100_000**2 / 8 / 4  # A quarter of one bit for each pair.


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_checkpointing_repeats_the_dropout(model_type, reentrant):
    rate = {"gpt2": "attn_pdrop", "t5": "dropout_rate"}[model_type]
    ours = enabled_twin(tiny_model(model_type, **{rate: 0.3})).train()
    inputs, real = padded_inputs(ours)
    inputs["use_cache"] = False
    torch.manual_seed(1)
    expected = outputs_and_gradients(ours, inputs, real)
    assert not torch.allclose(ours(**inputs)[0][real], expected[0], atol=1e-2)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    for pair in zip(outputs_and_gradients(ours, inputs, real), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bert", "t5"])
def test_autocast_is_as_accurate_as_eager(model_type):
    eager = tiny_model(model_type)
    inputs, real = padded_inputs(eager)
    exact = outputs_and_gradients(eager, inputs, real)
    with torch.autocast("cpu", torch.bfloat16), kernel_calls() as kernel:
        ours, theirs = (
            outputs_and_gradients(x, inputs, real) for x in (enabled_twin(eager), eager)
        )
    assert kernel.call_args.args[0][0].dtype == torch.bfloat16
    for mine, rounded, truth in zip(ours, theirs, exact, strict=True):
        assert (mine - truth).norm() < 2 * (rounded - truth).norm()


@pytest.mark.parametrize("model_type", ["gemma2", "bert"])
def test_a_model_compiles_whole(model_type):
    torch.compiler.reset()
    eager = tiny_model(model_type)
    ours = torch.compile(enabled_twin(eager), fullgraph=True, backend="aot_eager")
    assert_equals_eager(eager, ours, *padded_inputs(eager))


@torch.no_grad()
def test_a_model_that_computes_with_its_mask_compiles_too():
    eager = tiny_model("doge")
    inputs, real = padded_inputs(eager)
    ours = torch.compile(enabled_twin(eager), fullgraph=True, backend="eager")
    assert_close(ours(**inputs).logits[real], eager(**inputs).logits[real])


def test_compiled_generation_does_not_recompile_at_each_step():
    torch.compiler.reset()
    eager = tiny_model("llama")
    ours, graphs = enabled_twin(eager), []
    ours.forward = torch.compile(
        ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    found = generated_logits(ours, cache_implementation="static")
    assert_close(found, generated_logits(eager, cache_implementation="static"))
    assert len(graphs) == 2  # The prompt, and one token.


@pytest.mark.parametrize("twin", [loaded_twin, enabled_twin])
@pytest.mark.parametrize("model_type", OWN_ATTENTION)
def test_own_attention_stays_correct_with_one_warning(model_type, twin):
    eager = tiny_model(model_type)
    with pytest.warns(UserWarning, match="gains nothing") as caught:
        assert_equals_eager(eager, enable(twin(eager)), *padded_inputs(eager), calls=0)
    assert sum("gains nothing" in str(warning.message) for warning in caught) == 1


def test_a_model_without_attention_gets_the_warning_too():
    with pytest.warns(UserWarning, match="gains nothing"):
        enable(tiny_model("mamba"))


def test_enable_reaches_models_inside_a_module_and_can_be_undone():
    model = tiny_model("llama")
    holder = torch.nn.ModuleDict({"inner": model})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert enable(enable(holder)) is holder
    assert len(model._forward_pre_hooks) == 1
    with kernel_calls() as kernel:
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(random_tokens(1, 4))
        model.set_attn_implementation("sdpa")
        model(random_tokens(1, 4))
    assert kernel.call_count == 6


def test_checkpoints_stay_plain(tmp_path):
    eager = tiny_model("llama")
    enabled_twin(eager).save_pretrained(tmp_path)
    assert "maskwise" not in (tmp_path / "config.json").read_text()
    ours = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="maskwise"
    )
    assert_equals_eager(eager, ours, *padded_inputs(eager))


def test_what_cannot_be_done_is_refused_by_name():
    ours = enabled_twin(tiny_model("llama"))
    tokens = random_tokens(2, 4)
    with pytest.raises(ValueError, match=r"head_mask.*eager"):
        ours(tokens, head_mask=torch.ones(2))
    with pytest.raises(ValueError, match=r"shape \(2, 4, 4\).*mask\[:, None\]"):
        ours(tokens, attention_mask=torch.ones(2, 4, 4))
    with pytest.raises(TypeError, match="Linear; expected a Transformers model"):
        enable(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("installed", "cause"),
    [("None", "needs Transformers"), ("SimpleNamespace(__version__='4.57.1')", "found 4.57.1")],
)
def test_a_missing_or_old_transformers_names_the_extra(installed, cause):
    message = run_script(f"""
        import sys
        from types import SimpleNamespace
        sys.modules["transformers"] = {installed}
        try:
            import maskwise.transformers
        except ImportError as error:
            print(error)
    """)
    assert cause in message
    assert "maskwise[transformers]" in message


def test_only_the_documented_names_are_public():
    public = {name for name in vars(maskwise.transformers) if not name.startswith("_")}
    assert public == set(maskwise.transformers.__all__)


@pytest.mark.parametrize("cache", [None, "static"])
def test_gemma_4_generates_with_no_square_array(cache, monkeypatch):
    kinds = ["sliding_attention", "full_attention"] * 2
    eager = tiny_model(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds
    )
    monkeypatch.delattr(_layer_mask.LayerMask, "as_tensor")
    found = generated_logits(enabled_twin(eager), cache_implementation=cache)
    assert_close(found, generated_logits(eager, cache_implementation=cache))


def test_continuous_batching_is_refused_by_name():
    with pytest.raises(ValueError, match="maskwise is not supported for continuous batching"):
        enabled_twin(tiny_model("llama")).generate_batch([[5, 6, 7]])
