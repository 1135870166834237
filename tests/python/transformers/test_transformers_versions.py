"""What must hold on every Transformers that we admit. `make test` runs it on the oldest too."""

import copy

import pytest
import torch
import transformers

import sweep_transformers as sweep
from encoder_models import (
    MODEL_TYPES,
    WINDOWED,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    inputs_for,
    run,
)
from maskwise.transformers import fuse, last_route

pytestmark = pytest.mark.filterwarnings("ignore")

# Older releases lay these out otherwise.
MAY_BE_REFUSED = ("clip_vision_model", "deit", "vit", "vit_mae", "vit_msn")
MAY_BE_REFUSED += (
    *WINDOWED,
    "dinov2",
    "eurobert",
    "siglip_text_model",
    "siglip_vision_model",
    "t5",
)


@pytest.mark.parametrize("model_type", [x for x in MODEL_TYPES if x in transformers.CONFIG_MAPPING])
def test_a_family_is_fused_and_right_or_refused_by_version(model_type):
    eager = eager_model(model_type)
    try:
        fused = fuse(copy.deepcopy(eager))
    except ValueError as error:
        refusal = str(error)
    else:
        refusal = None
    if refusal is not None:
        assert model_type in MAY_BE_REFUSED
        assert transformers.__version__ in refusal
        return
    inputs, real = inputs_for(model_type)
    with torch.no_grad():
        assert_same_states(fused, eager, inputs, real)
        got, wanted = (run(x, inputs, output_hidden_states=True) for x in (fused, eager))
    assert last_route(fused) == ("library", None)
    key = "encoder_hidden_states" if eager.config.is_encoder_decoder else "hidden_states"
    assert_close([x[real] for x in got[key]], [x[real] for x in wanted[key]])
    assert_same_gradients(fused.train(), eager.train(), inputs, real)


@pytest.mark.parametrize(
    ("model_type", "packed"),
    [
        *[(x, sweep.EQUAL) for x in ("bert", "gemma2", "gpt2", "llama", "llama4_text", "roberta")],
        *[(x, None) for x in ("bart", "bloom", "falcon", "gpt_oss", "modernbert", "mpnet", "t5")],
    ],
)
def test_an_enabled_model_is_right(model_type, packed):
    _, padded, generated, found, shared = sweep.sweep(model_type)
    assert padded == sweep.EQUAL
    assert generated in (sweep.EQUAL, sweep.UNTESTED)
    assert found in ((sweep.EQUAL, sweep.REFUSED) if packed is None else (packed,))
    assert shared in (sweep.EQUAL, sweep.UNSHARED)
    assert shared == sweep.EQUAL or model_type not in ("gemma2", "gpt2", "llama")
