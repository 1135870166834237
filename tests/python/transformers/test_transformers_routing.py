"""On a GPU, PyTorch gets the calls that save us nothing. Here the CPU is taken for that GPU."""

import pytest
import torch

from maskwise.torch import _routing
from model_checks import (
    LENGTH,
    assert_close,
    each_alone,
    generated_logits,
    offsets,
    outputs_and_gradients,
    packed_positions,
    padded_inputs,
)
from tiny_models import enabled_twin, kernel_calls, random_tokens, tiny_model


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    monkeypatch.setattr(_routing, "GPU", "cpu")
    monkeypatch.setattr(_routing, "_has_fused_kernel", lambda *_: True)
    monkeypatch.setattr(_routing, "_obstacle", lambda gpu: "")


@pytest.mark.parametrize(
    ("model_type", "length", "ours"),
    [
        ("llama", 9, 0),
        ("bert", 9, 0),
        ("bart", 9, 0),
        ("mistral", 4, 0),
        ("mistral", 5, 2),
        ("gemma2", 4, 2),
    ],
)
def test_only_calls_that_hide_something_or_have_options_are_ours(model_type, length, ours):
    eager = tiny_model(model_type)
    twin, tokens = enabled_twin(eager), random_tokens(2, length)
    for more in ({}, {"attention_mask": torch.ones_like(tokens)}):
        inputs = {"input_ids": tokens, **more}
        with kernel_calls() as kernel:
            found = outputs_and_gradients(twin, inputs)
        assert kernel.call_count == ours
        for both in zip(found, outputs_and_gradients(eager, inputs), strict=True):
            assert_close(*both)


@torch.no_grad()
def test_plain_decoding_is_left_and_padding_and_packing_are_not():
    eager = tiny_model("llama")
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with kernel_calls() as kernel:
        assert_close(*(torch.stack(x.generate(tokens, **options).logits) for x in (ours, eager)))
        assert kernel.call_count == 0
        assert_close(ours(tokens, position_ids=packed_positions())[0], each_alone(eager, tokens))
        assert kernel.call_count == 2
        assert_close(generated_logits(ours), generated_logits(eager))
        assert kernel.call_count == 12


@pytest.mark.filterwarnings("ignore:maskwise")
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "t5", "deepseek_v32"])
def test_a_gpu_that_cannot_be_used_gets_no_call(model_type, monkeypatch):
    monkeypatch.setattr(_routing, "_obstacle", lambda gpu: "It is too old.")
    eager = tiny_model(model_type)
    ours, tokens = enabled_twin(eager), random_tokens(1, LENGTH)
    inputs, real = padded_inputs(eager)
    with kernel_calls() as kernel:
        found = outputs_and_gradients(ours, inputs, real)
        if model_type in ("llama", "gemma2", "gpt_oss"):
            assert_close(ours(tokens, cu_seq_lens_q=offsets())[0], each_alone(eager, tokens))
    assert kernel.call_count == 0
    for both in zip(found, outputs_and_gradients(eager, inputs, real), strict=True):
        assert_close(*both)
