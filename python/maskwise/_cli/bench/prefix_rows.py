"""Times a training step on rows that begin with one prompt, and measures its memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from ...transformers import enable, share_prefixes
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .table import Figure, Row, Settings, mebibytes, race
from .timing import difference, fastest, require_agreement, timed

OURS, ENABLED, SDPA = "maskwise", "ours, enabled", "SDPA"
_PREPARATIONS: dict[str, Callable[[Any], Any]] = {
    OURS: share_prefixes,
    ENABLED: enable,
    SDPA: lambda model: model,
}


class Step:
    """Both passes over a batch that is padded on the right, with a loss on its completions."""

    def __init__(
        self, model: dict[str, Any], prompt: int, completions: list[int], dtype: str, contender: str
    ) -> None:
        torch.manual_seed(0)
        config = AutoConfig.for_model(**model)
        self.model = _PREPARATIONS[contender](AutoModelForCausalLM.from_config(config, dtype=dtype))
        start = torch.randint(config.vocab_size, (prompt,))
        texts = [torch.cat([start, torch.randint(config.vocab_size, (n,))]) for n in completions]
        ids = pad_sequence(texts, batch_first=True, padding_value=-100)
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < prompt, -100)
        self.batch = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": labels}

    def __call__(self) -> list[Tensor]:
        self.model.zero_grad()
        self.model(**self.batch, use_cache=False).loss.backward()
        return [parameter.grad for parameter in self.model.parameters()]


def rows(
    name: str, settings: Settings, model: Any, prompt: int, completions: list[int]
) -> Iterator[Row]:
    """The target is the real tokens over the distinct ones; without a prompt, to cost nothing."""
    start = partial(Step, model, prompt, completions, settings.dtype)
    peer = SDPA if prompt else ENABLED
    steps = {contender: start(contender) for contender in (OURS, peer)}
    require_agreement(
        name, peer, difference(steps[OURS](), steps[peer]()), getattr(torch, settings.dtype)
    )
    seconds = fastest({x: timed(step) for x, step in steps.items()}, settings.seconds)
    saving = (prompt * len(completions) + sum(completions)) / (prompt + sum(completions))
    target = (saving if prompt else 1.03) if settings.has_full_targets else None
    yield race(name, "both", peer, seconds[OURS], seconds[peer], target)
    if not can_measure_memory():
        yield Row(name, "memory", peer, None)
    elif prompt:
        ours, theirs = (in_fresh_process(partial(_peak_memory, start, settings, x)) for x in steps)
        yield Row(name, "memory", peer, Figure(theirs / ours), mebibytes(ours), mebibytes(theirs))


def _peak_memory(start: Callable[[str], Step], settings: Settings, contender: str) -> int:
    """Beyond the weights."""
    torch.set_num_threads(settings.threads)
    return peak_growth(start(contender))
