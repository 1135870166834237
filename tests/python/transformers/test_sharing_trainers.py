"""TRL's own trainers end with the weights that SDPA gives."""

import copy

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

from maskwise.transformers import enable, share_prefixes, token_counts
from model_checks import assert_close
from tiny_models import VOCABULARY, kernel_calls, random_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("error:.*can't share prefixes")


def text(length, seed):
    return "".join(f" w{token}" for token in random_tokens(length, seed=seed).tolist())


PAIRS = [
    {
        "prompt": text(20 + row, row),
        "chosen": text(5, 20 + row),
        "rejected": text(2 + row, 40 + row),
    }
    for row in range(6)
]


@pytest.fixture(scope="module")
def tokenizer():
    words = ["<s>", "<pad>", "</s>", *(f"w{x}" for x in range(3, VOCABULARY))]
    numbers = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "w3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", eos_token="</s>"
    )


@pytest.fixture
def train(tokenizer, tmp_path):
    def train(kind, model, rows, options, **arguments):
        """How three steps change the weights. Unlike Adam, SGD doesn't magnify rounding."""
        config = getattr(trl, f"{kind}Config")(
            tmp_path,
            **{"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0} | options,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        before = torch.nn.utils.parameters_to_vector(model.parameters())
        getattr(trl, f"{kind}Trainer")(
            model=model,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            **arguments,
        ).train()
        return (torch.nn.utils.parameters_to_vector(model.parameters()) - before).detach()

    return train


def on_sdpa(built_by=None):
    model = tiny_model("llama", built_by)
    model.set_attn_implementation("sdpa")
    return model


def assert_same_steps(ours, theirs):
    assert theirs.abs().max() > 1e-3
    assert_close(ours, theirs, 1e-3)


def test_dpo(train):
    model, options = on_sdpa(), {"per_device_train_batch_size": 2}
    ours, reference = (share_prefixes(copy.deepcopy(model)) for _ in range(2))
    found = train("DPO", ours, PAIRS, options, ref_model=reference)
    assert_same_steps(found, train("DPO", model, PAIRS, options, ref_model=on_sdpa()))
    for counts in map(token_counts, (ours, reference)):
        assert 0 < counts.computed < 0.65 * counts.given


def test_grpo(train):
    def reward(completion_ids, **others):
        return [sum(ids) / 100 for ids in completion_ids]

    model, rows = on_sdpa(), [{"prompt": pair["prompt"]} for pair in PAIRS]
    ours = share_prefixes(copy.deepcopy(model))
    options = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 5}
    options["pad_to_multiple_of"] = 1  # TRL would pad for SDPA alone, past the tiny model's length.
    assert_same_steps(
        *(train("GRPO", x, rows, options, reward_funcs=reward) for x in (ours, model))
    )
    assert 0 < token_counts(ours).computed < 0.45 * token_counts(ours).given


def test_a_reward_model(train):
    model = on_sdpa(transformers.LlamaForSequenceClassification)
    model.config.num_labels = model.num_labels = 1
    model.score = torch.nn.Linear(32, 1, bias=False)
    ours, options = share_prefixes(copy.deepcopy(model)), {"per_device_train_batch_size": 2}
    assert_same_steps(*(train("Reward", x, PAIRS, options) for x in (ours, model)))
    assert 0 < token_counts(ours).computed < 0.65 * token_counts(ours).given


def test_packed_fine_tuning_equals_a_row_for_each_text(train):
    model, rows = on_sdpa(), [{"text": text(length, length)} for length in (5, 19, 11, 8, 14)]
    options = {"per_device_train_batch_size": 8, "max_length": 32}
    with kernel_calls() as kernel:
        found = train("SFT", enable(copy.deepcopy(model)), rows, options | {"packing": True})
    assert kernel.call_count > 0
    assert_same_steps(found, train("SFT", model, rows, options))
