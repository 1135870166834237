"""Times a training step on padded rows and on a packed one, and measures its memory."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

from ...transformers import enable
from ..errors import CommandError
from .memory import can_measure_memory, in_fresh_process, peak_growth
from .settings import Settings
from .table import RATIO, Figure, Row, mebibytes
from .timing import fastest, timed
from .training_cases import TrainingCase

OURS, PACKED, PADDED = CONTENDERS = ("maskwise", "SDPA, packed", "SDPA, padded")
# Of the largest logit. Rounding in 16 bits moves one by about 1%, and a leak by 10% or more.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 5e-2}


class Training:
    """One model and optimiser, which the contenders take turns with."""

    def __init__(self, case: TrainingCase, settings: Settings) -> None:
        torch.manual_seed(0)
        config = AutoConfig.for_model(case.model_type, **dict(case.config))
        self.model = AutoModelForCausalLM.from_config(config, dtype=settings.dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        documents = torch.randint(config.vocab_size, (case.tokens,)).split(case.lengths)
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


def training_rows(case: TrainingCase, settings: Settings) -> Iterator[Row]:
    seconds = _time_steps(case, settings)
    for peer, target in ((PACKED, case.target), (PADDED, None)):
        target = target if settings.has_full_targets else None
        figure = Figure(seconds[peer] / seconds[OURS], RATIO, at_least=target)
        ours, theirs = (f"{case.tokens / seconds[name]:,.0f}" for name in (OURS, peer))
        yield Row(case.name, "token/s", peer, figure, ours, theirs)
    if not can_measure_memory():
        yield Row(case.name, "memory", PACKED, None)
        return
    sizes = {x: in_fresh_process(partial(_peak_memory, case, settings, x)) for x in CONTENDERS}
    for peer in (PACKED, PADDED):
        figure = Figure(sizes[peer] / sizes[OURS], RATIO)
        yield Row(case.name, "memory", peer, figure, mebibytes(sizes[OURS]), mebibytes(sizes[peer]))


def _time_steps(case: TrainingCase, settings: Settings) -> dict[str, float]:
    training = Training(case, settings)
    training.model.eval()
    with torch.no_grad():
        ours, theirs = (training.forward(name)[1] for name in (OURS, PACKED))
    difference = float((ours - theirs).abs().max() / theirs.abs().max())
    if not difference <= TOLERANCES[settings.dtype]:
        raise CommandError(f"{case.name}: maskwise and SDPA differ by {difference:.1e}.")
    del ours, theirs
    training.model.train()
    timers = {name: timed(partial(training.step, name)) for name in CONTENDERS}
    padded = timers.pop(PADDED)  # It is the slowest by far, and has no target: one run will do.
    return {**fastest(timers, settings.seconds), PADDED: padded()}


def _peak_memory(case: TrainingCase, settings: Settings, contender: str) -> int:
    """Of the two passes, beyond the weights."""
    torch.set_num_threads(settings.threads)
    training = Training(case, settings)
    return peak_growth(lambda: training.forward(contender)[0].backward())
