"""Whatever a user has changed in a layer's computation, a fused model gives the changed result."""

import copy
import functools
import types
import warnings

import accelerate.hooks
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert

from encoder_models import (
    MASK,
    assert_close,
    assert_same_states,
    eager_model,
    encoder_states,
    inputs_for,
    library_calls,
    pair,
    run,
    text,
)
from maskwise.transformers import fuse, last_route

pytestmark = pytest.mark.filterwarnings("ignore:maskwise")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def _assert_follows(fused, eager, change, reason, inputs=None, real=None):
    """The change moves the result, and moves the fused model's alike, with a notice."""
    inputs, real = (text(), MASK.bool()) if inputs is None else (inputs, real)
    before = encoder_states(run(fused, inputs))[real]
    for model in (eager, fused):
        change(model)
    after = assert_same_states(fused, eager, inputs, real)[real]
    assert not torch.allclose(after, before, atol=1e-3)
    assert reason in last_route(fused).reason


def _set(path, value):
    parent, _, name = path.rpartition(".")
    return lambda model: setattr(functools.reduce(getattr, parent.split("."), model), name, value)


def _doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def _double_method(path, name):
    def change(model):
        module = model.get_submodule(path)
        setattr(module, name, _doubled(getattr(module, name)))

    return change


def _first_layer_only(encoder, states, *args, **kwargs):
    return transformers.modeling_outputs.BaseModelOutputWithPastAndCrossAttentions(
        encoder.layer[0](states, kwargs["attention_mask"])
    )


def _subclass(model):
    layer = model.encoder.layer[1].output

    class Louder(type(layer)):
        forward = _doubled(type(layer).forward)

    layer.__class__ = Louder


def _other_family(model):
    output = transformers.models.vilt.modeling_vilt.ViltOutput(model.config)
    output.dense, output.LayerNorm = (x for x in [*model.encoder.layer[1].output.children()][:2])
    model.encoder.layer[1].output = output


def _narrow_heads(model):
    for layer in model.encoder.layer:
        layer.attention.self.attention_head_size = 4


def _shift_mask(_, args, kwargs):
    return args, {**kwargs, "attention_mask": kwargs["attention_mask"] + torch.arange(12.0)}


SELF = "encoder.layer.1.attention.self"
ACTIVATION = "encoder.layer.1.intermediate.intermediate_act_fn"
CHANGES = {
    "scaling": (_set(f"{SELF}.scaling", 1 / 8), "scaling"),
    "learned scaling": (_set(f"{SELF}.scaling", nn.Parameter(torch.tensor(2.0))), "scaling"),
    "head size": (_narrow_heads, "heads"),
    "decoder": (_set("config.is_decoder", True), "decoder"),
    "dropout": (_set("encoder.layer.0.output.dropout", nn.ReLU()), "dropout is of type"),
    "activation function": (_set(f"{ACTIVATION}.act", torch.tanh), "activation"),
    "activation along the row": (_set(ACTIVATION, nn.Softmax(0)), "Softmax"),
    "helper method": (_double_method("encoder.layer.0", "feed_forward_chunk"), "feed_forward"),
    "subclass": (_subclass, "Louder"),
    "another family's module": (_other_family, "ViltOutput"),
    "loop": (
        lambda x: setattr(x.encoder, "forward", types.MethodType(_first_layer_only, x.encoder)),
        "forward method of a BertEncoder",
    ),
    "hook on the loop": (
        lambda x: x.encoder.register_forward_pre_hook(_shift_mask, with_kwargs=True),
        "BertEncoder in its layers has a hook",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_module(name):
    eager, fused = pair("bert")
    _assert_follows(fused, eager, *CHANGES[name])


@pytest.mark.parametrize(
    ("model_type", "path", "value", "reason"),
    [
        ("albert", "encoder.albert_layer_groups.0.albert_layers.0.attention.scaling", 2.0, "scal"),
        ("bart", "encoder.layers.1.self_attn.scaling", 2.0, "scaling"),
        ("clip_vision_model", "encoder.layers.1.self_attn.scale", 2.0, "scaling"),
        ("fsmt", "encoder.layers.1.self_attn.scaling", 2.0, "scaling"),
        ("roformer", f"{SELF}.rotary_value", True, "rotation"),
        ("whisper", "encoder.layers.1.self_attn.scaling", 2.0, "scaling"),
    ],
)
def test_a_changed_setting_in_other_families(model_type, path, value, reason):
    eager, fused = pair(model_type)
    _assert_follows(fused, eager, _set(path, value), reason, *inputs_for(model_type))


def test_causal_attention_under_sdpa():
    eager, fused = pair("bert")
    for model in (eager, fused):
        model.set_attn_implementation("sdpa")
    inputs = {"input_ids": text()["input_ids"]}
    _assert_follows(fused, eager, _set(f"{SELF}.is_causal", True), "is_causal", inputs, ...)


def test_a_setting_that_the_layers_were_not_built_with_changes_nothing():
    eager, fused = pair("wav2vec2")
    fused.config.do_stable_layer_norm = True
    with library_calls(1):
        assert_same_states(fuse(fused), eager, *inputs_for("wav2vec2"))


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [
        (modeling_bert.BertSelfOutput, "forward", "BertSelfOutput.forward"),
        (modeling_bert.BertLayer, "feed_forward_chunk", "BertLayer.feed_forward_chunk"),
        (modeling_bert, "eager_attention_forward", "'eager'"),
        (nn.Linear, "forward", "Linear.forward"),
        (nn.functional, "layer_norm", "layer_norm"),
    ],
)
def test_a_patched_class_or_function(owner, name, reason, monkeypatch):
    eager, fused = pair("bert")
    patched = _doubled(getattr(owner, name))
    _assert_follows(fused, eager, lambda _: monkeypatch.setattr(owner, name, patched), reason)


@pytest.mark.parametrize("name", ["doubled", "sdpa"])
def test_the_users_own_attention_function(name, monkeypatch):
    def change(model):
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, name, doubled)
        monkeypatch.setitem(masks, name, masking_utils.sdpa_mask)
        model.set_attn_implementation(name)

    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    doubled = _doubled(ALL_ATTENTION_FUNCTIONS["sdpa"])
    eager, fused = pair("bert")
    _assert_follows(fused, eager, change, f"'{name}'")
    if name != "sdpa":  # We can't tell what masks it takes.
        with pytest.raises(ValueError, match=f"packed.*'{name}'"):
            fused(text()["input_ids"], position_ids=torch.arange(6).repeat(1, 2))


def test_a_mode_that_changes_functions():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (_doubled(function) if function is nn.functional.linear else function)(
                *args, **kwargs or {}
            )

    eager, fused = pair("bert")
    with Doubling():
        assert_same_states(fused, eager)
    with torch.device("cpu"), library_calls(1):
        assert_same_states(fused, eager)


def test_an_argument_for_attention():
    eager, fused = pair("bert")
    for model in (eager, fused):
        model.set_attn_implementation("maskwise")
    assert_same_states(fused, eager, {**text(), "softcap": 0.1})
    assert "softcap" in last_route(fused).reason


@pytest.mark.parametrize("is_disguised", [False, True])
def test_a_forward_pass_that_was_replaced_before_fusing(is_disguised):
    def forward(model, input_ids, attention_mask=None):
        states = model.embeddings(input_ids)
        for layer in model.encoder.layer:
            states = layer(states, None) + 1
        return {"last_hidden_state": states}

    if is_disguised:
        forward = functools.wraps(modeling_bert.BertModel.forward)(forward)
    eager, fused = eager_model("bert"), eager_model("bert")
    for model in (eager, fused):
        model.forward = types.MethodType(forward, model)
    assert_same_states(fuse(fused), eager)
    assert last_route(fused).name == "unfused"


def test_wrappers_and_undone_patches_leave_a_model_fused():
    eager = eager_model("bert")
    fused = copy.deepcopy(eager)
    accelerate.hooks.add_hook_to_module(fused, accelerate.hooks.ModelHook())
    for module in (fused.encoder.layer[0], fused.encoder.layer[0].output):
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
        accelerate.hooks.remove_hook_from_module(module)
    with library_calls(1):
        assert_same_states(fuse(fused), eager)


@pytest.mark.parametrize(
    ("settings", "route"),
    [
        (
            peft.LoraConfig(target_modules=["value"], init_lora_weights=False, use_dora=True),
            "packed",
        ),
        (
            peft.IA3Config(target_modules=["key"], feedforward_modules=[], init_ia3_weights=False),
            "unfused",
        ),
    ],
    ids=["dora", "ia3"],
)
def test_other_adapters(settings, route):
    eager = peft.get_peft_model(eager_model("bert"), settings).eval()
    fused = fuse(copy.deepcopy(eager))
    assert_same_states(fused, eager)
    assert last_route(fused).name == route


def test_adapters_chosen_by_row():
    settings = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    eager = peft.get_peft_model(eager_model("bert"), settings).eval()
    inputs = {**text(), "adapter_names": ["default", "__base__"] * 2}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got, wanted = (x(**inputs)[0][MASK.bool()] for x in (fuse(copy.deepcopy(eager)), eager))
    assert_close(got, wanted)
