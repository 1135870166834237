"""Times a training step on padded rows and on a packed one, and measures its memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

from ...transformers import enable
from ..errors import CommandError
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .table import RATIO, Figure, Row, Settings, mebibytes
from .timing import fastest, timed

OURS, PACKED, PADDED = CONTENDERS = ("maskwise", "SDPA, packed", "SDPA, padded")
# Of the largest logit. Rounding in 16 bits moves one by about 1%, and a leak by 10% or more.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 5e-2}


class Training:
    """One model and optimiser, which the contenders take turns with."""

    def __init__(self, model: dict[str, Any], lengths: list[int], dtype: str) -> None:
        torch.manual_seed(0)
        config = AutoConfig.for_model(**model)
        self.model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        documents = torch.randint(config.vocab_size, (sum(lengths),)).split(lengths)
        self.packed = DataCollatorWithFlattening()([{"input_ids": x} for x in documents])
        labels = pad_sequence(list(documents), batch_first=True, padding_value=-100)
        self.padded = {
            "input_ids": labels.clamp(min=0),
            "attention_mask": (labels >= 0).long(),
            "labels": labels,
        }

    def forward(self, contender: str) -> tuple[Tensor, Tensor]:
        """The loss and the logits."""
        if contender == OURS:
            enable(self.model)
        else:
            self.model.set_attn_implementation("sdpa")
        # With a cache, SDPA would let the packed documents see each other.
        output = self.model(**self.padded if contender == PADDED else self.packed, use_cache=False)
        return output.loss, output.logits

    def step(self, contender: str) -> None:
        self.forward(contender)[0].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def rows(
    name: str, settings: Settings, model: Any, lengths: list[int], target: float | None = None
) -> Iterator[Row]:
    """The documents fill one packed row. `target` is the least speed-up over SDPA on that row."""
    start = partial(Training, model, lengths, settings.dtype)
    seconds = _time_steps(name, start(), settings)
    for peer, least in ((PACKED, target if settings.has_full_targets else None), (PADDED, None)):
        figure = Figure(seconds[peer] / seconds[OURS], RATIO, least)
        ours, theirs = (f"{sum(lengths) / seconds[x]:,.0f}" for x in (OURS, peer))
        yield Row(name, "token/s", peer, figure, ours, theirs)
    if not can_measure_memory():
        yield Row(name, "memory", PACKED, None)
        return
    sizes = {x: in_fresh_process(partial(_peak_memory, start, settings, x)) for x in CONTENDERS}
    for peer in (PACKED, PADDED):
        figure = Figure(sizes[peer] / sizes[OURS])
        yield Row(name, "memory", peer, figure, mebibytes(sizes[OURS]), mebibytes(sizes[peer]))


def _time_steps(case: str, training: Training, settings: Settings) -> dict[str, float]:
    training.model.eval()
    with torch.no_grad():
        ours, theirs = (training.forward(name)[1] for name in (OURS, PACKED))
    difference = float((ours - theirs).abs().max() / theirs.abs().max())
    if not difference <= TOLERANCES[settings.dtype]:
        raise CommandError(f"{case}: maskwise and SDPA differ by {difference:.1e}.")
    del ours, theirs
    training.model.train()
    timers = {name: timed(partial(training.step, name)) for name in CONTENDERS}
    padded = timers.pop(PADDED)  # It is the slowest by far, and has no target: one run will do.
    return {**fastest(timers, settings.seconds), PADDED: padded()}


def _peak_memory(start: Callable[[], Training], settings: Settings, contender: str) -> int:
    """Of the two passes, beyond the weights."""
    torch.set_num_threads(settings.threads)
    training = start()
    return peak_growth(lambda: training.forward(contender)[0].backward())
