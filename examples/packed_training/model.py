"""Runs a Transformers language model on a packed row, with the attention that we give it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel

from .contenders import Attend

PACKED = "packed"
NO_TARGET = -100  # cross_entropy skips it.


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float,
    scaling: float,
    attend: Attend,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Transformers builds no mask for this name, and hands `attend` down from the model's call."""
    return attend(query, key, value, dropout, scaling).transpose(1, 2), None


AttentionInterface.register(PACKED, _packed_attention)


def load_model(folder: Path, attention: str = PACKED) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation=attention
    )
    return model


def packed_losses(model: PreTrainedModel, row: list[list[int]], attend: Attend) -> Tensor:
    """The loss of each prediction. A document's last token does not predict the next document."""
    tokens = torch.tensor([token for document in row for token in document])
    targets = torch.tensor([token for document in row for token in (*document[1:], NO_TARGET)])
    positions = torch.cat([torch.arange(len(document)) for document in row])
    logits = model(
        tokens[None], position_ids=positions[None], use_cache=False, attend=attend
    ).logits
    return cross_entropy(logits.squeeze(0), targets, reduction="none")[targets != NO_TARGET]


def separate_losses(model: PreTrainedModel, row: list[list[int]]) -> Tensor:
    """The same losses, from one ordinary call of the model for each document."""
    losses = []
    for document in row:
        tokens = torch.tensor(document)
        logits = model(tokens[None], use_cache=False).logits
        losses.append(cross_entropy(logits[0, :-1], tokens[1:], reduction="none"))
    return torch.cat(losses)
