"""PackingCollator loses no token, packs tightly, and trains as the unpacked examples do."""

import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from effort import examples
from maskwise.transformers import PackingCollator
from model_checks import assert_close
from tiny_models import enabled_twin, kernel_calls, random_tokens, tiny_model

WORDS = {"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3, "<mask>": 4}
GPT2 = transformers.GPT2Tokenizer()  # It has no padding token.
ROBERTA = transformers.RobertaTokenizer(vocab=WORDS, merges=[])
BERT = transformers.BertTokenizer()


def numbered(lengths):
    """Every token is unlike every other, and unlike padding."""
    tokens = torch.arange(1, sum(lengths) + 1).split(list(lengths))
    return [{"input_ids": part.tolist()} for part in tokens]


def documents_in(batch):
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    parts = batch["input_ids"].flatten().tensor_split(starts)
    return sorted(part.tolist() for part in parts if part[0] != 0)


@examples(100)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=30).filter(any), st.integers(20, 50))
def test_every_example_is_packed_whole(lengths, max_length):
    given = numbered(lengths)
    batch = PackingCollator(GPT2, max_length)(given)
    assert documents_in(batch) == [x["input_ids"] for x in given if x["input_ids"]]
    assert batch["input_ids"].shape[1] <= max_length
    assert torch.equal(
        batch["labels"], batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    )


def test_rows_are_few_and_no_wider_than_needed():
    lengths = random.Random(0).choices(range(10, 400), k=200)
    batch = PackingCollator(GPT2, 1024)(numbered(lengths))
    assert len(batch["input_ids"]) == -(-sum(lengths) // 1024)
    assert batch["input_ids"].numel() < 1.01 * sum(lengths)
    assert PackingCollator(GPT2, 100)(numbered([30] * 4))["input_ids"].shape == (2, 60)


def test_a_long_example_is_split_truncated_or_refused():
    given = numbered([7, 1])
    collator = PackingCollator(GPT2, 3)
    with pytest.warns(UserWarning, match="example 0 has 7 tokens.*split") as caught:
        batches = [collator(given), collator(given)]
    assert len(caught) == 1
    assert documents_in(batches[1]) == [[1, 2, 3], [4, 5, 6], [7], [8]]
    assert documents_in(PackingCollator(GPT2, 3, too_long="truncate")(given)) == [[1, 2, 3], [8]]
    with pytest.raises(ValueError, match="example 0 has 7 tokens, but max_length is 3"):
        PackingCollator(GPT2, 3, too_long="error")(given)


def test_examples_come_in_any_form():
    given = [
        {"input_ids": np.array([0, 5, 6], np.uint16), "attention_mask": [0, 1, 1], "text": "ab"},
        transformers.BatchEncoding({"input_ids": torch.tensor([[7, 8]], dtype=torch.int32)}),
    ]
    batch = pickle.loads(pickle.dumps(PackingCollator(GPT2, 8)))(given)
    assert {name: x.tolist() for name, x in batch.items()} == {
        "input_ids": [[5, 6, 7, 8]],
        "labels": [[-100, 6, -100, 8]],
        "position_ids": [[0, 1, 0, 1]],
    }


def test_an_encoders_fields_are_kept_and_its_positions_are_its_own():
    example = {"input_ids": [5, 6], "labels": [1, 2], "token_type_ids": [0, 1]}
    batch = PackingCollator(ROBERTA, 4)([example, example])
    assert batch["labels"].tolist() == [[1, 2, 1, 2]]
    assert batch["token_type_ids"].tolist() == [[0, 1, 0, 1]]
    assert batch["position_ids"].tolist() == [[2, 3, 2, 3]]
    assert list(PackingCollator(BERT, 4)(numbered([2]))) == ["input_ids", "position_ids"]
    told = PackingCollator(ROBERTA, 4, causal=True, first_position=0)([example])
    assert (told["labels"].tolist(), told["position_ids"].tolist()) == ([[-100, 2]], [[0, 1]])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "no tokens"),
        (["some text"], "example 0 is no mapping"),
        ([{"text": "a"}], r"example 0 has \['text'\]"),
        ([{"input_ids": [1.5]}], "input_ids of example 0 .* float64"),
        ([{"input_ids": [1, 2], "labels": [1]}], r"labels of example 0 has shape \(1,\)"),
        ([{"input_ids": [1, 2], "label": 1}], "one label"),
        ([{"input_ids": [1], "labels": [1]}, {"input_ids": [1]}], "the same fields"),
    ],
)
def test_bad_examples_are_named(given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        PackingCollator(GPT2, 8)(given)


@pytest.mark.parametrize(
    ("name", "value"),
    [("tokenizer", "gpt2"), ("max_length", 0), ("max_length", None), ("too_long", "drop")],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        PackingCollator(**{"tokenizer": GPT2, "max_length": 8, name: value})


def padded(given):
    def pad(name, value):
        rows = [torch.tensor(example[name]) for example in given]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    tokens = pad("input_ids", 1)
    return {"input_ids": tokens, "attention_mask": tokens != 1, "labels": pad("labels", -100)}


def train(model, collator, dataset, folder):
    """Returns each step's loss and gradients."""
    steps = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **unused):
            steps.append(torch.cat([x.grad.flatten() for x in model.parameters()]))

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=3,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collator, dataset, callbacks=[Recorder()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor(losses), torch.stack(steps)


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "flatten"),
    [
        ("gpt2", GPT2, False),
        ("mistral", GPT2, False),
        ("llama", GPT2, True),
        ("bert", BERT, False),
        ("roberta", ROBERTA, False),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_trainer_on_packed_rows_matches_unpacked(model_type, tokenizer, flatten, tmp_path):
    lengths = random.Random(0).choices(range(2, 15), k=24)
    tokens = [x.tolist() for x in random_tokens(sum(lengths)).split(lengths)]
    # Nothing predicts a first token, but for GPT-2, Trainer would count it among the labels.
    dataset = [
        {"input_ids": x, "labels": [-100, *x[1:]] if model_type == "gpt2" else x} for x in tokens
    ]
    eager = tiny_model(model_type)
    ours = enabled_twin(eager)
    packer = (
        transformers.DataCollatorWithFlattening() if flatten else PackingCollator(tokenizer, 20)
    )
    with kernel_calls() as kernel:
        found = train(ours, packer, dataset, tmp_path)
    assert kernel.call_count == 12
    for pair in zip(found, train(eager, padded, dataset, tmp_path), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_trainers_mask_decides_the_labels(name):
    def labels(collator=PackingCollator(GPT2, 8), **fields):  # noqa: B008
        return collator([{"input_ids": np.array([5, 6, 7, 8], np.uint16), **fields}])["labels"]

    assert labels(**{name: [0, 0, 0, 1]}).tolist() == [[-100, -100, -100, 8]]
    both = {"assistant_tokens_mask": [1, 1, 0, 1], name: [0.0, 1.0, 1.0, 1.0]}
    assert labels(labels=[1, 2, 3, -100], **both).tolist() == [[-100, 2, -100, -100]]
    cut = PackingCollator(GPT2, 3, too_long="truncate")
    assert labels(cut, **{name: [0, 0, 1, 1]}).tolist() == [[-100, -100, 7]]
    with pytest.raises(ValueError, match=f"{name} of example 0"):
        labels(**{name: [0, 0.5, 1, 1]})


@pytest.mark.parametrize(
    "field",
    [
        {"weights": [0.5, 1.0, 1.0]},
        {"shift_labels": torch.tensor([[6, 7, -100]])},
        {"bbox": np.zeros((3, 4))},
        {"position_ids": [0, 1, 0]},
        {"attention_mask": [1, 1, 2]},
        {"seq_lengths": [2, 1]},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_would_be_lost_is_refused(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        PackingCollator(GPT2, 8)([{"input_ids": [5, 6, 7], **field}])


def test_fields_that_no_model_takes_are_left_out():
    notes = {"special_tokens_mask": [1, 0], "offset_mapping": [(0, 0), (0, 3)], "id": 7}
    notes |= {"tokens": ["a", "b"], "position_ids": [0, 1], "seq_lengths": [2], "text": "ab"}
    assert len(PackingCollator(GPT2, 8)([{"input_ids": [5, 6], **notes}])) == 3


def test_padding_stays_out_of_a_routers_loss():
    given = [{"input_ids": x.tolist(), "labels": x.tolist()} for x in random_tokens(19).split(16)]
    eager = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    batch = PackingCollator(GPT2, 16)(given)
    assert batch["seq_idx"].tolist() == [[0] * 16, [0] * 3 + [-1] * 13]
    found, expected = enabled_twin(eager)(**batch), eager(**padded(given))
    assert_close(found.aux_loss, expected.aux_loss)
    assert_close(found.loss, expected.loss)
