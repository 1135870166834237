"""A fused model computes the padded positions that a head, a loss or a wrapper reads."""

import copy

import pytest
import sentence_transformers
import torch
import transformers
from transformers.models.auto import modeling_auto

from encoder_models import (
    MASK,
    MODEL_TYPES,
    SPEECH,
    VISION,
    WINDOWED,
    assert_close,
    assert_same_gradients,
    assert_same_states,
    eager_model,
    inputs_for,
    library_calls,
    pair,
    run,
    text,
)
from maskwise.transformers import fuse

REAL = MASK.bool()
PER_TOKEN = ("MaskedLM", "TokenClassification", "PreTraining")
TASKS = (
    *("MASKED_LM", "TOKEN_CLASSIFICATION", "SEQUENCE_CLASSIFICATION", "QUESTION_ANSWERING"),
    *("MULTIPLE_CHOICE", "NEXT_SENTENCE_PREDICTION", "PRETRAINING", "CTC", "AUDIO_XVECTOR"),
    *("AUDIO_CLASSIFICATION", "AUDIO_FRAME_CLASSIFICATION", "VISUAL_QUESTION_ANSWERING"),
)
HEADS = sorted(
    {
        (model_type, table[model_type])
        for task in TASKS
        for table in [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")]
        for model_type in MODEL_TYPES
        if model_type in table and model_type not in (*VISION, *WINDOWED, "whisper")
    }
)
SETTINGS = {
    "RoFormerForMultipleChoice": {"summary_type": "mean"},
    "Wav2Vec2ForXVector": {"tdnn_dim": (8, 8), "tdnn_kernel": (1, 2), "tdnn_dilation": (1, 2)},
}


def _inputs(model_type, head, config):
    inputs = inputs_for(model_type)[0]
    if head.endswith("MultipleChoice"):
        return {name: x.view(2, 2, -1) for name, x in inputs.items()}
    if head == "SplinterForPreTraining":
        inputs["question_positions"] = torch.full((len(MASK), 1), 10)
    if config.is_encoder_decoder and not head.endswith("Generation"):
        del inputs["decoder_input_ids"]
        inputs["input_ids"][:, -1] = config.eos_token_id
    return inputs


@pytest.mark.parametrize(("model_type", "head"), HEADS, ids=[head for _, head in HEADS])
@torch.no_grad()
def test_every_head_gives_eagers_results(model_type, head):
    """All of them, but for those at padding of a head that scores each token by itself."""
    eager, fused = pair(model_type, head, **SETTINGS.get(head, {}))
    inputs = _inputs(model_type, head, eager.config)
    with library_calls(1):
        got, wanted = run(fused, inputs), run(eager, inputs)
    names = [x for x in wanted if torch.is_tensor(wanted[x]) and not x.startswith("encoder_")]
    assert names
    for name in names:
        by_token = head.endswith(PER_TOKEN) and wanted[name].shape[:2] == MASK.shape
        real = REAL if by_token and model_type not in SPEECH else ...
        assert_close(got[name][real], wanted[name][real], 1e-4)


@pytest.mark.parametrize("head", ["BertForMaskedLM", "BertForTokenClassification"])
def test_labels_at_padding_count_as_they_do_in_eager(head):
    eager, fused = pair("bert", head)
    labels = text()["input_ids"] % 2
    assert_close(fused(**text(), labels=labels).loss, eager(**text(), labels=labels).loss)
    skipped = fused(**text(), labels=labels.masked_fill(~REAL, -100), output_hidden_states=True)
    assert not skipped.hidden_states[-1][~REAL].any()


@pytest.mark.parametrize("model_type", ["albert", "bert", "mpnet", "vilt"])
@pytest.mark.parametrize("is_learning", [False, True])
def test_the_pooler_reads_a_first_token_that_is_padding(model_type, is_learning):
    eager, fused = pair(model_type)
    inputs, real = inputs_for(model_type)
    with torch.set_grad_enabled(is_learning):
        states, pooled = run(fused, inputs, return_dict=False)
    assert_close(pooled, run(eager, inputs).pooler_output)
    assert not states[~real].any()


@pytest.mark.parametrize("model_type", ["bert", "fsmt", "mbart", "mpnet", "roformer", "wav2vec2"])
def test_the_option_computes_every_position(model_type):
    eager = eager_model(model_type)
    fused, inputs = fuse(copy.deepcopy(eager), compute_padding=True), inputs_for(model_type)[0]
    if model_type == "bert":
        inputs["attention_mask"] = MASK * torch.tensor([[1], [0], [1], [1]])
    with torch.no_grad(), library_calls(1):
        assert_same_states(fused, eager, inputs, ...)
    assert_same_gradients(fused, eager, inputs, ...)


@torch.no_grad()
def test_the_option_can_forbid_it_and_takes_only_a_bool():
    fused = fuse(pair("bert", "BertForQuestionAnswering")[1], compute_padding=False)
    assert not fused(**text(), output_hidden_states=True).hidden_states[-1][~REAL].any()
    with pytest.raises(TypeError, match="compute_padding is 'no'"):
        fuse(fused, compute_padding="no")


@torch.no_grad()
def test_an_adapter_that_convolves_the_row():
    eager, fused = pair("wav2vec2", add_adapter=True, num_adapter_layers=1)
    assert_same_states(fused, eager, inputs_for("wav2vec2")[0], ...)


@torch.no_grad()
def test_a_head_that_we_do_not_know():
    class Averaging(transformers.BertForMaskedLM):
        def forward(self, **inputs):
            return self.bert(**inputs)[0].mean(1)

    eager = eager_model("bert", "BertForMaskedLM")
    eager.__class__ = Averaging
    assert_close(fuse(copy.deepcopy(eager))(**text()), eager(**text()))


@pytest.mark.skipif(not hasattr(sentence_transformers, "MultiVectorEncoder"), reason="too old")
def test_the_expansion_of_a_colbert_query(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "fox"]
    tokenizer = transformers.BertTokenizer(vocab={x: i for i, x in enumerate(words)})
    for part in (tokenizer, eager_model("bert")):
        part.save_pretrained(tmp_path)
    model = sentence_transformers.MultiVectorEncoder(str(tmp_path), device="cpu")
    model[0].query_expansion = {"strategy": "fixed", "attend": False, "length": 8}
    wanted = model.encode_query(["red fox", "fox"])
    assert [len(vectors) for vectors in wanted] == [8, 8]
    with library_calls(1):
        assert_close(fuse(model).encode_query(["red fox", "fox"]), wanted)
