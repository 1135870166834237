"""A fused model stays an ordinary one: it can be changed, copied, saved, hooked and unfused."""

import copy
import inspect
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import accelerate.hooks
import peft
import pytest
import torch
import transformers
from torch import nn

from encoder_models import (
    MASK,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    inputs_for,
    library_calls,
    pair,
    text,
)
from maskwise.bettertransformer import BetterTransformer
from maskwise.transformers import fuse, unfuse

REAL = MASK.bool()


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def _attributes(model):
    return [sorted(vars(module)) for module in model.modules()]


def _first_linear(model):
    return model.encoder.layer[0].intermediate.dense


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "vit"])
def test_fusing_keeps_the_interface_and_unfusing_leaves_no_trace(model_type):
    model = eager_model(model_type)
    kind, signature = type(model), inspect.signature(model.forward)
    attributes, weights = _attributes(model), model.state_dict(keep_vars=True)
    assert fuse(fuse(model)) is model
    assert (type(model), inspect.signature(model.forward)) == (kind, signature)
    assert list(map(id, model.state_dict(keep_vars=True).values())) == [*map(id, weights.values())]
    assert unfuse(unfuse(model)) is model
    assert _attributes(model) == attributes
    with library_calls(0):
        model(**inputs_for(model_type)[0])


CHANGES = {
    "in place": lambda linear: linear.weight.mul_(2),
    "through data": lambda linear: linear.weight.data.mul_(2),
    "through numpy": lambda linear: linear.bias.detach().numpy().fill(1),
    "new data": lambda linear: setattr(linear.weight, "data", linear.weight.data * 2),
    "transposed": lambda linear: setattr(linear.weight, "data", linear.weight.data.T),
    "new parameter": lambda linear: setattr(linear, "weight", nn.Parameter(linear.weight * 2)),
    "no bias": lambda linear: setattr(linear, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees_a_changed_weight(change):
    eager, fused = pair("bert")
    before = fused(**text())[0]
    for model in (eager, fused):
        CHANGES[change](_first_linear(model))
    with library_calls(1):
        assert not torch.allclose(assert_same_states(fused, eager), before, atol=1e-2)


def test_the_next_call_sees_changed_modules():
    eager, fused = pair("bert", num_hidden_layers=3)
    fused(**text())
    linear = nn.Linear(32, 32)
    for model in (eager, fused):
        model.encoder.layer[0].output.dense = linear
        model.encoder.layer[0].intermediate.intermediate_act_fn = nn.GELU("tanh")
        model.encoder.layer = model.encoder.layer[::2]
    with library_calls(1):
        assert_same_states(fused, eager)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_a_copy_is_fused_and_has_its_own_weights(model_type, duplicate):
    eager, fused = pair(model_type)
    fused(**text())
    twin = duplicate(fused)
    _first_linear(fused).weight.zero_()
    with library_calls(1):
        assert_same_states(twin.to("cpu"), eager)


def test_a_data_parallel_replica_runs_its_own_modules():
    fused = pair("bert")[1]
    replica = fused._replicate_for_data_parallel()
    other = pair("bert", hidden_act="relu")[1]
    replica._modules = other._modules
    assert_same_states(replica, other)


def test_threads_share_a_model():
    eager, fused = pair("bert")
    batches = [text(MASK.roll(shift, 1)) for shift in range(12)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.no_grad()(lambda batch: fused(**batch)[0]), batches))
    for batch, got in zip(batches, results, strict=True):
        real = batch["attention_mask"].bool()
        assert_close(got[real], eager(**batch)[0][real])


def test_a_saved_model_is_an_ordinary_checkpoint(tmp_path):
    models = pair("roberta", "RobertaForSequenceClassification")
    for name, model in zip(("eager", "fused"), models, strict=True):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "fused" / file).read_bytes() == (tmp_path / "eager" / file).read_bytes()


def test_heads_tuples_and_generation():
    eager, fused = pair("bert", "BertForMaskedLM")
    with library_calls(1):
        (logits,) = fused(**text(), return_dict=False)
    assert_close(logits[REAL], eager(**text()).logits[REAL])
    eager, fused = pair("bart", "BartForConditionalGeneration")
    with library_calls(1):
        got = fused.generate(**text(), max_new_tokens=4)
    assert torch.equal(got, eager.generate(**text(), max_new_tokens=4))


def test_selected_hidden_states():
    got, wanted = (
        model(**text(), output_hidden_states=[1]).hidden_states for model in pair("bert")
    )
    assert_close(got[1][REAL], wanted[1][REAL])


class _Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return 2 * self.inner(*args)


def _replace_forward(model):
    linear = _first_linear(model)
    linear.forward = lambda states: 2 * nn.Linear.forward(linear, states)


def _wrap_output(model):
    model.encoder.layer[1].output = _Doubled(model.encoder.layer[1].output)


def _add_layer(model):
    model.encoder.layer.append(eager_model("bert").encoder.layer[0])


def _quantise(model):
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


OBSTACLES = {
    "has a hook": lambda x: _first_linear(x).register_forward_hook(lambda _, __, out: 2 * out),
    "BertLayer in its": lambda x: x.encoder.layer[1].register_forward_pre_hook(lambda *_: None),
    "has been replaced": _replace_forward,
    "_Doubled": _wrap_output,
    "added after fuse": _add_layer,
    "quantized": _quantise,
    "Parametrized": lambda x: nn.utils.parametrizations.weight_norm(_first_linear(x)),
    "no kernel for the activation Mish": lambda x: setattr(
        x.encoder.layer[1].intermediate, "intermediate_act_fn", nn.Mish()
    ),
}


def _notices(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
        call()
    return [str(each.message) for each in caught if str(each.message).startswith("maskwise")]


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_fused_is_right_and_has_one_notice(reason):
    eager, fused = pair("bert")
    fused(**text())
    for model in (eager, fused):
        OBSTACLES[reason](model)
    [notice] = _notices(lambda: assert_same_states(fused, eager))
    assert reason in notice


def test_attention_weights_come_from_the_model_and_later_calls_are_fused_again():
    eager, fused = pair("bert")
    wanted = eager(**text(), output_attentions=True).attentions
    [notice] = _notices(lambda: assert_close(fused(**text(), output_attentions=True)[2], wanted))
    assert "output_attentions" in notice
    with library_calls(1):
        assert_same_states(fused, eager)


def test_another_device_takes_the_models_own_layers():
    fused = pair("bert")[1].to("meta")
    [notice] = _notices(lambda: fused(text()["input_ids"].to("meta")))
    assert "the device 'meta'" in notice


def test_a_model_whose_forward_was_wrapped_stays_fused_until_it_is_unfused():
    eager, fused = pair("bert")
    accelerate.hooks.add_hook_to_module(fused, accelerate.hooks.ModelHook())
    with library_calls(1):
        assert_same_states(fused, eager)
    with library_calls(0):
        assert_same_states(unfuse(fused), eager, real=...)


def test_a_weight_that_is_no_parameter_gets_its_gradient():
    gradients = []
    for model in pair("bert"):
        linear = _first_linear(model.requires_grad_(False))
        weight = linear.weight.clone().requires_grad_()
        del linear.weight
        linear.weight = weight
        with torch.enable_grad():
            model(**text())[0][REAL][:, 0].sum().backward()
        gradients.append(weight.grad)
    assert_close(*gradients)


def test_the_trainer_reaches_the_same_weights(tmp_path):
    batch = {**text(MASK.sort(descending=True).values), "labels": torch.tensor([0, 1, 1, 0])}
    examples = [{name: values[row] for name, values in batch.items()} for row in range(4)]
    options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True}
    models = pair("roberta", "RobertaForSequenceClassification")
    before = copy.deepcopy(models[0].state_dict())
    with torch.enable_grad(), library_calls(0):
        for model in models:
            arguments = transformers.TrainingArguments(tmp_path, **options)
            transformers.Trainer(model, arguments, train_dataset=examples).train()
    eager, fused = (model.state_dict() for model in models)
    assert_close(fused, eager)
    name = "roberta.encoder.layer.0.attention.self.value.weight"
    assert not torch.allclose(fused[name], before[name], atol=1e-3)


def test_compiling_takes_the_models_own_layers():
    eager, fused = pair("bert")
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    [notice] = _notices(lambda: assert_same_states(compiled, eager))
    assert "compiled" in notice


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_lora(is_fused_first):
    models = []
    for model in (eager_model("bert"), eager_model("bert")):
        fuses = bool(models)
        settings = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
        torch.manual_seed(0)
        model = peft.get_peft_model(fuse(model) if fuses and is_fused_first else model, settings)
        models.append(fuse(model) if fuses and not is_fused_first else model)
    eager, fused = models
    with torch.enable_grad(), library_calls(0):
        assert_same_gradients(fused.train(), eager.train(), text(), REAL)
    [notice] = _notices(lambda: assert_same_states(fused.eval(), eager.eval()))
    assert "adapters" in notice
    with library_calls(1):
        assert_same_states(fused.merge_and_unload(), eager)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("deberta-v2", {}), ("gpt2", {}), ("bert", {"is_decoder": True}), ("clip_text_model", {})],
)
def test_other_models_are_refused_by_name_and_left_alone(model_type, settings):
    model = eager_model(model_type, **settings)
    attributes = _attributes(model)
    with pytest.raises(ValueError, match=f"{type(model).__name__} .model type '{model_type}'"):
        fuse(model)
    assert _attributes(model) == attributes


def test_only_a_module_can_be_fused():
    with pytest.raises(TypeError, match="model is a str"):
        fuse("roberta-base")


def test_of_two_berts_only_the_encoder_is_fused():
    decoder = eager_model("bert", "BertLMHeadModel", add_cross_attention=True, is_decoder=True)
    eager = transformers.EncoderDecoderModel(encoder=eager_model("bert"), decoder=decoder).eval()
    inputs = inputs_for("bart")[0]
    with library_calls(1):
        assert_close(fuse(copy.deepcopy(eager))(**inputs).logits, eager(**inputs).logits)


def test_transform_and_reverse():
    model = eager_model("roberta")
    twin = BetterTransformer.transform(model, keep_original_model=True)
    with library_calls(1):
        assert_same_states(twin, model)
    assert BetterTransformer.transform(model) is model
    with library_calls(1):
        assert_same_states(BetterTransformer.reverse(twin), model)


@pytest.mark.parametrize(("model_type", "fused_calls"), [("gpt2", 0), ("t5", 0), ("bart", 1)])
def test_transform_gives_decoders_our_attention(model_type, fused_calls):
    model = eager_model(model_type)
    inputs = text(torch.ones(2, 5)) | {"use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    wanted = model(**inputs)[0]

    def names():
        return {x.config._attn_implementation for x in model.modules() if hasattr(x, "config")}

    with library_calls(fused_calls):
        assert_close(BetterTransformer.transform(model)(**inputs)[0], wanted, 1e-4)
    assert names() == {"maskwise"}
    BetterTransformer.reverse(model)
    assert names() == {"eager"}
    assert torch.equal(model(**inputs)[0], wanted)


def test_transform_refuses_other_models():
    model = eager_model("deberta-v2")
    with pytest.raises(ValueError, match="deberta-v2"):
        BetterTransformer.transform(model)
    assert model.config._attn_implementation == "eager"
