"""Drawn combinations of family, head, padding, packing, adapter and route equal eager attention."""

import copy
import functools

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.auto import modeling_auto

from effort import examples
from encoder_models import eager_model
from maskwise.transformers import enable, fuse, last_route
from model_checks import assert_close, gradients
from tiny_models import kernel_calls, random_tokens

# With the position of a text's first token.
ENCODERS = {"albert": 0, "bert": 0, "distilbert": 0, "electra": 0, "mpnet": 2, "roberta": 2}
DECODERS = {"gemma2": 0, "gpt2": 0, "llama": 0, "mistral": 0, "opt": 0}
PER_TOKEN = ["", "_FOR_CAUSAL_LM", "_FOR_MASKED_LM", "_FOR_TOKEN_CLASSIFICATION"]
PER_ROW = ["_FOR_QUESTION_ANSWERING", "_FOR_SEQUENCE_CLASSIFICATION"]
PACKINGS = ["position_ids", "cu_seq_lens_q", "seq_idx", "attention_mask"]
WIDTH = 12


def _head(model_type, task):
    return getattr(modeling_auto, f"MODEL{task}_MAPPING_NAMES").get(model_type)


@functools.cache
def _eager(model_type, task, has_adapter):
    model = eager_model(model_type, _head(model_type, task))
    if not has_adapter:
        return model
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, settings).eval()


def _padding(draw, is_packed):
    """Windows and relative biases count a hole, which a document alone doesn't have."""
    kinds = ["right", "left"] if is_packed else ["right", "left", "holes"]
    rows = []
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3)):
        row = torch.arange(WIDTH) < draw(st.integers(3, WIDTH))
        if kind == "holes":
            row = row[torch.tensor(draw(st.permutations(range(WIDTH))))]
        rows.append(row.flip(0) if kind == "left" else row)
    return torch.stack(rows)


def _packed(draw, spelling, real, first):
    """The arguments that state a packing, and the lengths of its documents."""
    lengths, numbers = [], torch.zeros(real.shape, dtype=torch.int64)
    for row, count in enumerate(real.sum(1).tolist()):
        cuts = sorted(
            draw(st.sets(st.integers(2, count - 1), min_size=int(row == 0), max_size=3)) | {count}
        )
        sizes = torch.tensor([0, *cuts]).diff()
        numbers[row, real[row]] = torch.repeat_interleave(sizes) + 1
        lengths += sizes.tolist()
    places = torch.cat([torch.arange(n) for n in lengths]) + first
    statement = {
        "position_ids": torch.zeros_like(numbers).masked_scatter(real, places),
        "cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0),
        "seq_idx": numbers.cummax(1).values,
        "attention_mask": numbers,
    }
    padding = {} if real.all() else {"attention_mask": real.long()}
    return {**padding, spelling: statement[spelling]}, lengths


@pytest.mark.filterwarnings("ignore:maskwise", "ignore:.*gains nothing", "ignore:fan_in_fan_out")
@examples(200)
@given(st.data())
def test_any_combination_equals_eager(data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    model_type = choose(*ENCODERS, *DECODERS)
    is_encoder = model_type in ENCODERS
    changes = choose([fuse], [enable], [fuse, enable], [enable, fuse]) if is_encoder else [enable]
    packing = choose(None, None, *PACKINGS)
    # Beside a mask, positions describe a packing only to an enabled model.
    is_padded = choose(True, True, False) and (enable in changes or packing != "position_ids")
    tasks = PER_TOKEN + PER_ROW * (is_encoder and packing is None)
    tasks = [x for x in tasks if _head(model_type, x) and not (is_encoder and "CAUSAL" in x)]
    task, has_adapter = choose(*tasks), choose(False, False, True)
    is_learning, is_hooked = choose(False, True), choose(False, False, False, True)

    eager = _eager(model_type, task, has_adapter)
    ours = functools.reduce(lambda model, change: change(model), changes, copy.deepcopy(eager))
    if is_hooked:
        for module in ours.modules():
            module.register_forward_hook(lambda *_: None)
    real = _padding(data.draw, packing is not None)
    real = real if is_padded else torch.ones_like(real)
    tokens, kept = random_tokens(*real.shape), ... if task in PER_ROW else real
    with torch.set_grad_enabled(is_learning), kernel_calls() as kernel:
        if packing is None:
            inputs = {"attention_mask": real.to(choose(torch.int64, torch.bool))}
            expected = eager(input_ids=tokens, **inputs)[0][kept]
        else:
            inputs, lengths = _packed(
                data.draw, packing, real, {**ENCODERS, **DECODERS}[model_type]
            )
            expected = torch.cat(
                [eager(input_ids=x[None])[0][0] for x in tokens[real].split(lengths)]
            )
        found = ours(input_ids=tokens, **inputs)[0][kept]

    assert_close(found, expected)
    if is_learning:
        assert_close(gradients(ours, found), gradients(eager, expected))
    if fuse in changes:
        route = "unfused" if is_hooked else "packed" if is_learning or has_adapter else "library"
        assert last_route(ours).name == route
    else:
        assert kernel.called == (model_type != "mpnet")
