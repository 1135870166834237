"""`precision="int8"`: close to the model's dtype, alike in any batch, and never stale."""

import copy
import gc
import pickle
import warnings
import weakref
from unittest import mock

import peft
import pytest
import torch
from torch import nn

from encoder_models import (
    MASK,
    MODEL_TYPES,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    encoder_states,
    inputs_for,
    run,
    text,
)
from maskwise import _core
from maskwise.transformers import fuse, last_route, unfuse
from tiny_models import random_tokens

REAL = MASK.bool()


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def _pair(model_type="bert", **settings):
    eager = eager_model(model_type, **settings)
    return eager, fuse(copy.deepcopy(eager), precision="int8")


def _assert_rounded(fused, eager, inputs=None, real=REAL):
    """A product's error is about 1% of its size, and far above float32's."""
    got, wanted = (encoder_states(run(x, inputs or text()))[real].float() for x in (fused, eager))
    assert last_route(fused) == ("int8", None)
    assert 1e-4 < (got - wanted).norm() / wanted.norm() < 0.04


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family(model_type):
    eager, fused = _pair(model_type)
    _assert_rounded(fused, eager, *inputs_for(model_type))


@pytest.mark.cpu
@pytest.mark.bfloat16
@pytest.mark.parametrize("model_type", ["bert", "gemma3_text", "modernbert", "mpnet"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_has_the_same_bits_in_any_batch(isa, model_type, side):
    fused = _pair(model_type, max_position_embeddings=160)[1]
    fuse(fused, "int8", compute_padding=False)
    lengths = torch.tensor([150, 3, 40, 17, 64, 1])
    mask = torch.arange(150) < lengths[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids, positions = random_tokens(*mask.shape), (mask.cumsum(1) - 1).clamp(min=0) + 2
    together = fused(input_ids=ids, attention_mask=mask, position_ids=positions)[0]
    for row, real in enumerate(mask):
        alone = fused(input_ids=ids[None, row, real], position_ids=positions[None, row, real])[0]
        assert torch.equal(together[row, real], alone[0])


def _step(model, **options):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.1, **options).step()


def _merge_lora(model):
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["value"], init_lora_weights=False, lora_alpha=32)
    peft.get_peft_model(model, settings).merge_and_unload().eval()


def _weight(model):
    return model.encoder.layer[0].output.dense.weight


CHANGES = {
    "load_state_dict": lambda x: x.load_state_dict({k: -v for k, v in x.state_dict().items()}),
    "step": _step,
    "fused step": lambda x: _step(x, fused=True),
    "merged LoRA": _merge_lora,
    "one entry": lambda x: _weight(x)[3, 1:2].fill_(20),
    "through data": lambda x: _weight(x).data.mul_(-2),
    "new data": lambda x: setattr(_weight(x), "data", -_weight(x).data),
    "transposed": lambda x: setattr(_weight(x), "data", _weight(x).data.T),
    "bias through numpy": lambda x: (
        x.encoder.layer[0].output.dense.bias.detach().numpy()[:9].fill(3)
    ),
    "new module": lambda x: setattr(x.encoder.layer[0].output, "dense", x.pooler.dense),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_copy_follows_the_weights(change):
    eager, fused = _pair()
    before = fused(**text())[0]
    for model in (eager, fused):
        CHANGES[change](model)
    after = fused(**text())[0]
    assert (after - before).norm() > 0.1 * before.norm()
    assert torch.equal(after, fuse(eager, "int8")(**text())[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_copy_follows_a_change_of_dtype(dtype):
    eager, fused = _pair()
    fused(**text())
    assert fused.to(dtype)(**text())[0].dtype is dtype
    _assert_rounded(fused, eager)
    assert torch.equal(fused(**text())[0], fuse(eager.to(dtype), "int8")(**text())[0])


def test_weights_that_were_made_in_inference_mode():
    eager = eager_model("bert")
    with torch.inference_mode():
        fused = fuse(copy.deepcopy(eager), "int8")
        _assert_rounded(fused, eager)
        _weight(fused).neg_()
    _weight(eager).neg_()
    _assert_rounded(fused, eager)


def test_each_weight_is_copied_once():
    fused = _pair("albert")[1]
    with mock.patch.object(_core, "quantize", wraps=_core.quantize) as spy:
        fused(**text())
        linears = [x for x in fused.encoder.albert_layer_groups.modules() if type(x) is nn.Linear]
        assert spy.call_count == len(linears)
        with pytest.warns(UserWarning, match="int8"):
            fused.train()(**text())
        linears[0].weight.neg_()
        fused.eval()(**text())
        assert spy.call_count == len(linears) + 1


def test_the_models_own_weights_stay_for_training_saving_and_unfusing():
    eager, fused = _pair()
    fused(**text())
    assert_close(fused.state_dict(), eager.state_dict(), 0)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_gradients(fused, eager, text(), REAL)
    [notice] = [str(each.message) for each in caught if "maskwise" in str(each.message)]
    assert "computes in the model's dtype" in notice
    assert_same_states(fuse(fused), eager)
    assert_same_states(unfuse(fuse(fused, "int8")), eager, real=...)


def test_a_call_that_runs_unfused_says_that_it_is_not_int8():
    eager, fused = _pair()
    with pytest.warns(UserWarning, match="output_attentions.*int8"):
        assert_same_states(fused, eager, {**text(), "output_attentions": True})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_stays_int8(duplicate):
    fused = _pair()[1]
    wanted = fused(**text())[0]
    assert torch.equal(duplicate(fused)(**text())[0], wanted)


def test_deleting_the_model_frees_its_weights():
    fused = _pair()[1]
    fused(**text())
    weight = weakref.ref(_weight(fused))
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("precision", ["int4", "INT8", torch.int8, True, 8])
def test_another_precision_is_refused_and_changes_nothing(precision):
    model = eager_model("bert")
    with pytest.raises(ValueError, match="expected None or 'int8'"):
        fuse(model, precision)
    assert "forward" not in vars(model)
