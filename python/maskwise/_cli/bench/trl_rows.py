"""Times whole steps of TRL's trainers, on a model that shares prefixes and on SDPA."""

import copy
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import transformers

from ...transformers import share_prefixes
from ..errors import CommandError
from .table import Row, Settings, race
from .timing import FEWEST_ROUNDS, difference, require_agreement


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        self.times.append(time.perf_counter())


def rows(
    name: str, settings: Settings, model: Any, trainer: str, prompt: int, completions: list[int]
) -> Iterator[Row]:
    """Each side trains twice, in turns. GRPO's completions are all as long as the longest."""
    if find_spec("trl") is None:
        raise CommandError(f"{name} needs TRL. Run: pip install trl")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**model, num_labels=1, pad_token_id=0)
    task = "SequenceClassification" if trainer == "Reward" else "CausalLM"
    start = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=settings.dtype)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    weights = {}
    for is_shared in (True, False) * 2:
        policy, reference = (share_prefixes(copy.deepcopy(start), is_shared) for _ in range(2))
        seconds[is_shared] += _train(trainer, policy, reference, prompt, completions)
        weights[is_shared] = [x.detach() for x in policy.parameters()]
    require_agreement(name, "SDPA", difference(weights[True], weights[False]), start.dtype)
    yield race(name, "step", "SDPA", min(seconds[True]), min(seconds[False]), None)


def _train(
    kind: str, model: Any, reference: Any, prompt: int, completions: list[int]
) -> list[float]:
    """The seconds of each step but the first."""
    trl, datasets, tokenizers = map(import_module, ("trl", "datasets", "tokenizers"))
    datasets.disable_progress_bars()
    words = ["<pad>", "<s>", "</s>", *(f"w{x}" for x in range(3, model.config.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    torch.manual_seed(0)

    def text(length: int) -> str:
        return "".join(f" {words[x]}" for x in torch.randint(3, len(words), (length,)).tolist())

    options: dict[str, Any] = {"per_device_train_batch_size": 1}
    arguments: dict[str, Any] = {"ref_model": reference} if kind == "DPO" else {}
    lengths = {"prompt": prompt, "chosen": completions[0], "rejected": completions[1]}
    if kind == "GRPO":
        options = dict.fromkeys(
            ("per_device_train_batch_size", "num_generations"), len(completions)
        )
        options["max_completion_length"], lengths = max(completions), {"prompt": prompt}
        arguments = {"reward_funcs": _reward}
    examples = [{x: text(n) for x, n in lengths.items()} for _ in range(FEWEST_ROUNDS)]
    clock = _Clock()
    with tempfile.TemporaryDirectory() as folder:
        options |= {"max_steps": len(examples), "use_cpu": True, "bf16": False}
        options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        trainer = getattr(trl, f"{kind}Trainer")(
            model=model,
            args=getattr(trl, f"{kind}Config")(folder, gradient_checkpointing=False, **options),
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=backend, **special
            ),
            callbacks=[clock],
            **arguments,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [end - start for start, end in pairwise(clock.times)]


def _reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [float(ids[0] % 7) for ids in completion_ids]
