"""Times the search for a batch's common prefixes, from its tensors to the tree."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from ...transformers._forward import Forward, Watch
from ...transformers._sharing._batch import Batch
from .table import Figure, Row, Settings, duration
from .timing import fastest, timed


def rows(name: str, settings: Settings, model: Any, count: int, length: int) -> Iterator[Row]:
    """Groups of 8 rows share three quarters of their length, and each ends in some padding."""
    backbone = AutoModel.from_config(AutoConfig.for_model(**model))
    torch.manual_seed(0)
    ids, prompt = torch.randint(backbone.config.vocab_size, (count, length)), length * 3 // 4
    ids[:, :prompt] = ids[torch.arange(count) % (count // 8), :prompt]
    mask = (torch.arange(length) < torch.randint(prompt, length + 1, (count, 1))).long()
    call = Forward(backbone, Watch(backbone, None), (), {"input_ids": ids, "attention_mask": mask})
    timer = timed(lambda: Batch(call, fills_cache=False).merge())
    seconds = fastest({name: timer}, settings.seconds)[name]
    yield Row(name, "search", "", Figure(seconds * 1e3, "{:.1f} ms", at_most=5), duration(seconds))
