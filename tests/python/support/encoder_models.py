"""Tiny models of each family that can be fused, inputs for them, and comparisons with eager."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from maskwise import _core
from maskwise.transformers import fuse
from tiny_models import VOCABULARY, tiny_model

TEXT = (
    *("albert", "bert", "bert-generation", "camembert", "data2vec-text", "distilbert", "electra"),
    *("ernie", "layoutlm", "markuplm", "mpnet", "rembert", "roberta", "roc_bert", "roformer"),
    *("splinter", "tapas", "xlm-roberta"),
    *("eurobert", "gte", "jina_embeddings_v3", "nomic_bert"),
)
WINDOWED = ("gemma3_text", "modernbert", "qwen3")
SEQUENCE_TO_SEQUENCE = ("bart", "fsmt", "m2m_100", "marian", "mbart", "prophetnet", "t5")
VISION = (
    "clip_vision_model",
    "deit",
    "dinov2",
    "siglip_vision_model",
    "vit",
    "vit_mae",
    "vit_msn",
    "yolos",
)
SPEECH = ("hubert", "wav2vec2")
MODEL_TYPES = (
    *TEXT,
    *SEQUENCE_TO_SEQUENCE,
    *VISION,
    *SPEECH,
    *WINDOWED,
    "siglip_text_model",
    "vilt",
    "whisper",
)

_SPEECH = {
    "conv_dim": (8, 8),
    "conv_stride": (2, 2),
    "conv_kernel": (2, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}
_SETTINGS = {
    "albert": {"num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "hubert": _SPEECH,
    "qwen3": {"use_sliding_window": True, "max_window_layers": 1},
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "wav2vec2": _SPEECH,
    "yolos": {"image_size": [16, 16], "num_detection_tokens": 3},
}
_BARE = {"siglip_text_model": "SiglipTextModel"}
# Right padding, none, left padding, and holes.
MASK = torch.tensor(
    [[1] * 5 + [0] * 7, [1] * 12, [0] * 9 + [1] * 3, [1, 0, 0, 1, 1, 1, 0, 1, 1, 0, 1, 0]]
)


def eager_model(model_type, head=None, **settings):
    name = head or _BARE.get(model_type) or modeling_auto.MODEL_MAPPING_NAMES[model_type]
    return tiny_model(
        model_type, getattr(transformers, name), **_SETTINGS.get(model_type, {}) | settings
    )


def pair(model_type, head=None, **settings):
    """An eager model, and its fused twin."""
    eager = eager_model(model_type, head, **settings)
    return eager, fuse(copy.deepcopy(eager))


def text(mask=MASK):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=generator)
    return {"input_ids": ids, "attention_mask": mask}


def inputs_for(model_type):
    """The model's arguments, and which of its encoder's states are of real tokens."""
    torch.manual_seed(2)
    pixels = torch.randn(len(MASK), 3, 16, 16)
    if model_type in VISION:
        return {"pixel_values": pixels}, ...
    if model_type in SEQUENCE_TO_SEQUENCE:
        return {**text(), "decoder_input_ids": text()["input_ids"][:, :3]}, MASK.bool()
    if model_type == "whisper":
        ids = text()["input_ids"][:, :3]
        return {"input_features": torch.randn(len(MASK), 8, 32), "decoder_input_ids": ids}, ...
    if model_type in SPEECH:
        real = torch.arange(12) < MASK.sum(1, keepdim=True)
        mask = real.repeat_interleave(4, 1).long()
        return {"input_values": torch.randn(mask.shape), "attention_mask": mask}, real
    if model_type in WINDOWED:  # Holes would make them run layer by layer.
        return text(MASK[:3]), MASK[:3].bool()
    if model_type == "siglip_text_model":  # It pools the last position.
        return text(), ...
    if model_type == "vilt":
        real = torch.nn.functional.pad(MASK.bool(), (0, 17), value=True)
        return {**text(), "pixel_values": pixels}, real
    return text(), MASK.bool()


def run(model, inputs, **options):
    torch.manual_seed(3)  # ViLT and ViT-MAE shuffle their patches.
    return model(**inputs, **options)


def encoder_states(output):
    return output.get("encoder_last_hidden_state", output.get("last_hidden_state"))


def assert_close(got, wanted, tolerance=2e-5):
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)


def assert_same_states(fused, eager, inputs=None, real=None, tolerance=2e-5):
    inputs = inputs or text()
    real = inputs["attention_mask"].bool() if real is None else real
    got, wanted = (encoder_states(run(model, inputs)) for model in (fused, eager))
    assert got.shape == wanted.shape
    assert got.isfinite().all()
    assert_close(got[real], wanted[real], tolerance)
    return got


@contextlib.contextmanager
def library_calls(count):
    """Checks how often the C++ stack runs, and that there is no notice."""
    with mock.patch.object(_core, "encode", wraps=_core.encode) as spy, warnings.catch_warnings():
        warnings.filterwarnings("error", "maskwise")
        yield
    assert spy.call_count == count


def assert_same_gradients(fused, eager, inputs, real):
    for model in (fused, eager):
        model.zero_grad()
        states = encoder_states(run(model, inputs))[real]
        torch.manual_seed(4)
        (states * torch.randn(states.shape).to(states)).sum().backward()
    wanted = {name: x.grad for name, x in eager.named_parameters() if x.grad is not None}
    got = {name: x.grad for name, x in fused.named_parameters() if x.grad is not None}
    assert wanted
    scale = max(float(gradient.abs().max()) for gradient in wanted.values())
    torch.testing.assert_close(got, wanted, atol=2e-5 * scale, rtol=1e-4)
