"""An enabled or fused model is still a model: for autograd, export, memory and pickles."""

import copy
import functools
import gc
import inspect
import pickle
import pickletools
import types
import weakref

import accelerate
import pytest
import torch

from encoder_models import MASK, assert_close, eager_model, inputs_for, pair, run, text
from maskwise.transformers import enable, fuse, is_fused, last_route, unfuse
from model_checks import LENGTH, each_alone, packed_positions
from processes import run_script
from tiny_models import random_tokens

pytestmark = pytest.mark.filterwarnings("ignore:maskwise", "ignore:.*gains nothing")

REAL = MASK.bool()


@pytest.mark.parametrize("model_type", ["albert", "bert", "mpnet"])
def test_the_returned_states_are_in_the_graph(model_type):
    gradients = []
    for model in pair(model_type):
        output = model(**text(), output_hidden_states=True)
        gradients.append(torch.autograd.grad(output.pooler_output.sum(), output.hidden_states))
    assert_close(*gradients)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("change", [fuse, enable])
def test_a_bare_model_exports(change, strict):
    eager = eager_model("bert")
    program = torch.export.export(change(copy.deepcopy(eager)), (), text(), strict=strict)
    inputs = text(MASK.flip(0))
    real = inputs["attention_mask"].bool()
    assert_close(program.module()(**inputs)[0][real], eager(**inputs)[0][real])


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy])
@pytest.mark.parametrize("change", [fuse, enable])
@pytest.mark.parametrize(
    ("model_type", "head"), [("bert", "BertForMaskedLM"), ("mpnet", None), ("mbart", None)]
)
def test_the_weights_go_with_the_last_reference(model_type, head, change, duplicate):
    model = duplicate(change(eager_model(model_type, head)))
    gc.collect(0)
    gc.disable()
    try:
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                run(model, inputs_for(model_type)[0])
        weights = [weakref.ref(x) for x in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@torch.no_grad()
def test_a_forward_method_outlives_its_model():
    eager = eager_model("bart", dropout=0.5)
    forward = fuse(copy.deepcopy(eager).train()).eval().encoder.forward
    assert_close(forward(**text())[0][REAL], eager.encoder(**text())[0][REAL])


def test_a_model_says_whether_it_is_fused_and_how_it_ran():
    eager, fused = pair("bert", "BertForMaskedLM")
    assert (is_fused(eager), is_fused(fused), last_route(fused)) == (False, True, None)
    fused(**text())
    assert last_route(fused) == ("packed", None)
    for _ in range(2):
        fused(**text(), output_attentions=True)
        assert last_route(fused).name == "unfused"
        assert "output_attentions" in last_route(fused).reason
        with torch.no_grad():
            fused(**text())
        assert last_route(fused) == ("library", None)
    assert not is_fused(unfuse(fused))
    with pytest.raises(TypeError, match="is_fused: model is a str"):
        is_fused("bert")


def _wrap(model):
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
    return model


def _replace(model):
    model.forward = types.MethodType(type(model).forward, model)
    return model


@pytest.mark.parametrize(
    "steps",
    [(enable, fuse, unfuse), (fuse, enable, unfuse), (enable, _wrap), (enable, _replace)],
    ids=lambda steps: "-".join(step.__name__ for step in steps),
)
@torch.no_grad()
def test_a_model_stays_enabled(steps):
    eager, tokens = eager_model("distilbert"), random_tokens(1, LENGTH)
    ours = functools.reduce(lambda model, step: step(model), steps, copy.deepcopy(eager))
    assert_close(ours(tokens, position_ids=packed_positions())[0], each_alone(eager, tokens))
    assert_close(ours(tokens)[0], eager(tokens)[0])


@pytest.mark.parametrize("is_prepared_first", [False, True])
@pytest.mark.parametrize("change", [fuse, enable])
@torch.no_grad()
def test_accelerate_can_wrap_copy_and_unwrap_a_model(change, is_prepared_first):
    eager, tokens = eager_model("bert", "BertForMaskedLM"), random_tokens(1, LENGTH)
    model, wanted = copy.deepcopy(eager), each_alone(eager, tokens)
    forget = functools.partial(accelerate.state.AcceleratorState._reset_state, True)
    forget()  # Its settings last for a process.
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        for step in (change, accelerator.prepare)[:: -1 if is_prepared_first else 1]:
            model = step(model)
        twin = copy.deepcopy(model)
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        forget()
    assert list(inspect.signature(model.forward).parameters)[:2] == ["input_ids", "attention_mask"]
    assert_close(model(tokens, position_ids=packed_positions())[0], wanted, 1e-4)
    model.cls.predictions.bias.add_(1)
    assert_close(twin(tokens, position_ids=packed_positions())[0], wanted, 0.1)


def test_a_fused_models_pickle_names_one_module_of_ours():
    stored = pickle.dumps(pair("mpnet", "MPNetForMaskedLM")[1])
    texts = {str(argument) for _, argument, _ in pickletools.genops(stored)}
    assert {x for x in texts if x.startswith("maskwise")} == {"maskwise._pickles"}


def test_the_import_changes_one_method_and_needs_no_private_mask_function():
    script = """
        import torch, transformers
        from transformers import masking_utils
        classes = (transformers.PreTrainedModel, transformers.PreTrainedConfig, torch.nn.Module)
        before = [dict(vars(x)) for x in classes]
        del masking_utils.bidirectional_mask_function, masking_utils.chunked_overlay
        import maskwise.transformers
        for x, old in zip(classes, before):
            print(*[name for name, y in vars(x).items() if old.get(name) is not y], end='')
    """
    assert run_script(script) == "get_correct_attn_implementation"
