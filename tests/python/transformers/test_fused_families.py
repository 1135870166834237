"""Every family that can be fused, on a tiny configuration, against its eager attention."""

import pytest
import torch
from torch import nn

from encoder_models import (
    MODEL_TYPES,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    encoder_states,
    inputs_for,
    library_calls,
    pair,
    run,
)
from maskwise.transformers import enable
from maskwise.transformers._fused._families import FAMILIES
from maskwise.transformers._fused._layers import layers_of
from maskwise.transformers._fused._switch import encoders_in

VARIANTS = [
    *[(model_type, {}) for model_type in MODEL_TYPES],
    ("dinov2", {"use_swiglu_ffn": True}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
    ("qwen3", {"is_causal": False}),
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("hubert", {"do_stable_layer_norm": True}),
    ("wav2vec2", {"do_stable_layer_norm": True}),
    ("roformer", {"rotary_value": True}),
    ("vit", {"qkv_bias": False}),
    ("yolos", {"use_mid_position_embeddings": False}),
]


@pytest.fixture(params=VARIANTS, ids=lambda variant: "-".join([variant[0], *variant[1]]))
def case(request):
    model_type, settings = request.param
    return *pair(model_type, **settings), *inputs_for(model_type)


def test_the_cases_cover_every_family():
    found = {
        type(encoder).__name__
        for model_type in MODEL_TYPES
        for encoder, _ in encoders_in(eager_model(model_type), "test")
    }
    assert found == set(FAMILIES)


@torch.no_grad()
def test_inference_is_one_call_of_the_library(case):
    eager, fused, inputs, real = case
    adds_between_layers = getattr(eager.config, "use_mid_position_embeddings", False)
    with library_calls(2 if adds_between_layers else 1):
        states = assert_same_states(fused, eager, inputs, real)
    if real is not ...:
        assert not states[~real].any()
    if eager.config.is_encoder_decoder:
        assert_close(run(fused, inputs)[0], run(eager, inputs)[0])


@torch.no_grad()
@pytest.mark.parametrize("asked_by", ["argument", "configuration"])
def test_hidden_states(case, asked_by):
    eager, fused, inputs, real = case
    options = {"output_hidden_states": True} if asked_by == "argument" else {}
    for module in (*eager.modules(), *fused.modules()):
        if hasattr(module, "config") and not options:
            module.config.output_hidden_states = True
    key = "encoder_hidden_states" if eager.config.is_encoder_decoder else "hidden_states"
    got, wanted = (run(model, inputs, **options)[key] for model in (fused, eager))
    assert len(wanted) > 2
    assert_close([x[real] for x in got], [x[real] for x in wanted])


def test_gradients(case):
    eager, fused, inputs, real = case
    with library_calls(0):
        assert_same_gradients(fused.train(), eager.train(), inputs, real)


@torch.no_grad()
def test_each_dropout_acts_where_it_does_in_the_model(case):
    """A probability of 1 is the only one whose result doesn't depend on the random numbers."""
    eager, fused, inputs, real = case
    sites = []
    for model in (eager.train(), fused.train()):
        [(encoder, family)] = encoders_in(model, "test")
        modules = layers_of(encoder, family)[-1].modules()
        sites.append([(x, name) for x in modules for name in _probabilities(x)])
    assert sites[0]
    for both in zip(*sites, strict=True):
        for module, name in both:
            setattr(module, name, 1.0)
        assert_same_states(fused, eager, inputs, real)
        for module, name in both:
            setattr(module, name, 0.0)


def _probabilities(module):
    if isinstance(module, nn.Dropout):
        return ["p"]
    numbers = [name for name, value in vars(module).items() if type(value) in (int, float)]
    return [name for name in numbers if "dropout" in name]


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*keeps its own attention")
@pytest.mark.parametrize("model_type", ["bert", "bart", "mpnet", "wav2vec2", "vilt", "layoutlm"])
def test_whichever_attention_the_model_was_loaded_with(model_type):
    eager, fused = pair(model_type)
    inputs, real = inputs_for(model_type)
    if fused._supports_sdpa:
        fused.set_attn_implementation("sdpa")
        with library_calls(1):
            assert_same_states(fused, eager, inputs, real)
    enable(fused)
    with library_calls(1):
        states = assert_same_states(fused, eager, inputs, real)
    assert not states[~real].any()


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["bart", "fsmt", "wav2vec2"])
def test_layer_drop_skips_the_same_layers(model_type):
    name = "layerdrop" if model_type == "wav2vec2" else "encoder_layerdrop"
    depth = "num_hidden_layers" if model_type == "wav2vec2" else "encoder_layers"
    eager, fused = pair(model_type, **{name: 0.5, depth: 6})
    inputs, real = inputs_for(model_type)
    whole = encoder_states(run(eager, inputs))
    states = assert_same_states(fused.train(), eager.train(), inputs, real)
    assert not torch.allclose(states[real], whole[real], atol=1e-2)
