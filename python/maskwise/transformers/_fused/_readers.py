"""Which of an encoder's states at padding are read, and so have to be computed."""

from enum import IntEnum

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._forward import Forward
from ._families import Family, source_of

# What the heads and wrappers of Transformers read of an encoder's states, by the ends of their
# names. Any other reads all: spans are chosen, and speech is decoded, over the whole row.
_READ_REAL = (
    *("ForMaskedLM", "ForTokenClassification", "T5EncoderModel"),
    *("Gemma3ForCausalLM", "Qwen3ForCausalLM"),
)
_READ_FIRST = (
    *("ForMultipleChoice", "ForNextSentencePrediction", "ForPreTraining"),
    *("ForSequenceClassification", "ViltForQuestionAnswering", "ViltForImageAndTextRetrieval"),
    *("ViltForImagesAndTextClassification", "VisionTextDualEncoderModel"),
    *("DPREncoder", "DPRContextEncoder", "DPRQuestionEncoder"),
)
_READ_ALL = (
    *("RoCBertForPreTraining", "RoFormerForMultipleChoice"),
    *("SplinterForPreTraining", "Wav2Vec2ForPreTraining"),
)
# In other libraries. They score a query's expansion, which attention hides like padding.
_LATE_INTERACTION = ("ColBERT", "MultiVectorEncoder")


class Reads(IntEnum):
    """Which padded positions have to be computed."""

    NONE = 0
    POOLED = 1
    """The first of a row, if the encoder has a pooler, and only for that."""
    FIRST = 2
    """The position that a classifier reads: the first, or in a decoder the last."""
    ALL = 3


def read_by(wrapper: nn.Module) -> Reads:
    """What a module that holds an encoder reads. Of the user's own modules we can't tell."""
    if not isinstance(wrapper, PreTrainedModel):
        is_late = any(base.__name__.endswith(_LATE_INTERACTION) for base in type(wrapper).__mro__)
        expands = is_late or getattr(wrapper, "query_expansion", None)
        return Reads.ALL if expands else Reads.POOLED
    source = source_of(type(wrapper))
    name = source.__name__
    if name.endswith(_READ_ALL) or not source.__module__.startswith("transformers."):
        return Reads.ALL
    if name.endswith(_READ_REAL) or wrapper.config.is_encoder_decoder:
        return Reads.POOLED
    return Reads.FIRST if name.endswith(_READ_FIRST) else Reads.ALL


def read_in(forward: Forward, family: Family, reads: Reads) -> Reads:
    """What this call reads, given what the encoder's wrappers do."""
    if reads in (Reads.NONE, Reads.ALL):
        return reads
    children = forward.model._modules
    if children.get(family.mixer) is not None or _has_labels_at_padding(forward.outer, family):
        return Reads.ALL
    if family.is_decoder and reads is Reads.FIRST:
        return Reads.NONE if _ends_on_real_tokens(forward) else Reads.ALL
    return Reads.NONE if reads is Reads.POOLED and children.get("pooler") is None else reads


def _has_labels_at_padding(head: Forward | None, family: Family) -> bool:
    if head is None or "decoder_input_ids" in head.names:
        return False
    labels, mask = head.arguments.get("labels"), head.arguments.get("attention_mask")
    if not (isinstance(labels, Tensor) and isinstance(mask, Tensor)) or labels.shape != mask.shape:
        return False
    is_read = labels != -100
    if family.is_decoder:  # A language head reads the position before the label's.
        is_read[:, :-1] |= labels[:, 1:] != -100
    return bool(((mask == 0).to(labels.device) & is_read).any())


def _ends_on_real_tokens(forward: Forward) -> bool:
    """A decoder's classifier finds a row's end by the padding id, whatever the mask says."""
    ids, mask = forward.arguments.get("input_ids"), forward.arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return mask is None
    padding = getattr(forward.config, "pad_token_id", None)
    if ids is None or padding is None:
        return bool(mask[:, -1].all())
    ends = (torch.arange(ids.shape[1], device=ids.device) * (ids != padding)).argmax(1, True)
    return bool(mask.expand_as(ids).gather(1, ends.to(mask.device)).all())
