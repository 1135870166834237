"""The models that can be fused, as data. A path is a chain of attributes, joined by dots."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from torch import nn
from transformers import PreTrainedModel


class Parts(NamedTuple):
    """Paths from a layer to its modules. The last four lead to a `Dropout` or a probability."""

    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    down: str
    feed_forward_norm: str
    activation: str
    heads: str
    weights_dropout: str
    output_dropout: str | None
    inner_dropout: str | None
    down_dropout: str | None


@dataclass(frozen=True)
class Family:
    """A model's encoder. Paths start at the module that takes ``output_hidden_states``."""

    layers: str
    parts: Parts
    norms_first: bool = False
    final_norm: str | None = None
    """It would turn the zeros at padding into its bias."""
    passes_mask_on: bool = True
    """Whether ``attention_mask`` is for the layers alone, and gets there unread if it is 4-D."""
    positions: Literal["bias", "rotary"] | None = None
    """What a layer's third argument is."""
    layer_drop: str | None = None
    adds_between_layers: str | None = None
    """A flag that says that the model changes the states on their way to the next layer."""
    extra_step: str | None = None
    """From a layer to a module that it has to lack."""
    mixer: str | None = None
    """A module that, where there is one, mixes the last states along the row, padding and all."""
    shares_layers: bool = False
    """`layers` holds ALBERT's groups, each of which runs several times."""
    is_fairseq: bool = False
    """Layers take time first, and a 2-D mask that is true at padding."""
    clamps_float16: bool = False


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


def _attention(prefix: str, names: str) -> dict[str, str]:
    roles = ("query", "key", "value", "output", "heads", "weights_dropout")
    return dict(zip(roles, _under(prefix, names), strict=True))


_BERT_PARTS = Parts(
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    feed_forward_norm="output.LayerNorm",
    activation="intermediate.intermediate_act_fn",
    heads="attention.self.num_attention_heads",
    weights_dropout="attention.self.dropout",
    output_dropout="attention.output.dropout",
    inner_dropout=None,
    down_dropout="output.dropout",
)
_LAYOUTLM_PARTS = _BERT_PARTS._replace(weights_dropout="attention.self.attention_dropout")
_MPNET_PARTS = _BERT_PARTS._replace(
    **_attention("attention.attn", "q k v o num_attention_heads dropout"),
    attention_norm="attention.LayerNorm",
    output_dropout="attention.dropout",
)
_VILT_PARTS = _BERT_PARTS._replace(
    query="attention.attention.query",
    key="attention.attention.key",
    value="attention.attention.value",
    heads="attention.attention.num_attention_heads",
    weights_dropout="attention.attention.dropout",
    attention_norm="layernorm_before",
    feed_forward_norm="layernorm_after",
)
_ALBERT_PARTS = Parts(
    **_attention("attention", "query key value dense num_attention_heads attention_dropout"),
    attention_norm="attention.LayerNorm",
    up="ffn",
    down="ffn_output",
    feed_forward_norm="full_layer_layer_norm",
    activation="activation",
    output_dropout="attention.output_dropout",
    inner_dropout=None,
    down_dropout=None,
)
_DISTILBERT_PARTS = Parts(
    **_attention("attention", "q_lin k_lin v_lin out_lin n_heads dropout"),
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    feed_forward_norm="output_layer_norm",
    activation="ffn.activation",
    output_dropout=None,
    inner_dropout=None,
    down_dropout="ffn.dropout",
)
_BART_PARTS = Parts(
    **_attention("self_attn", "q_proj k_proj v_proj out_proj num_heads dropout"),
    attention_norm="self_attn_layer_norm",
    up="fc1",
    down="fc2",
    feed_forward_norm="final_layer_norm",
    activation="activation_fn",
    output_dropout="dropout",
    inner_dropout="activation_dropout",
    down_dropout="dropout",
)
_PROPHETNET_PARTS = Parts(
    **_attention(
        "self_attn", "query_proj key_proj value_proj out_proj num_attn_heads attention_dropout"
    ),
    attention_norm="self_attn_layer_norm",
    up="feed_forward.intermediate",
    down="feed_forward.output",
    feed_forward_norm="feed_forward_layer_norm",
    activation="feed_forward.activation_fn",
    output_dropout="self_attn.dropout",
    inner_dropout="feed_forward.activation_dropout",
    down_dropout="feed_forward.dropout",
)
_VIT_PARTS = Parts(
    **_attention("attention", "q_proj k_proj v_proj o_proj num_attention_heads attention_dropout"),
    attention_norm="layernorm_before",
    up="mlp.fc1",
    down="mlp.fc2",
    feed_forward_norm="layernorm_after",
    activation="mlp.activation_fn",
    output_dropout="dropout",
    inner_dropout=None,
    down_dropout="dropout",
)
_CLIP_PARTS = _VIT_PARTS._replace(
    **_attention("self_attn", "q_proj k_proj v_proj out_proj num_heads dropout"),
    attention_norm="layer_norm1",
    feed_forward_norm="layer_norm2",
    output_dropout=None,
    down_dropout=None,
)
_WAV2VEC2_PARTS = Parts(
    **_attention("attention", "q_proj k_proj v_proj out_proj num_heads dropout"),
    attention_norm="layer_norm",
    up="feed_forward.intermediate_dense",
    down="feed_forward.output_dense",
    feed_forward_norm="final_layer_norm",
    activation="feed_forward.intermediate_act_fn",
    output_dropout="dropout",
    inner_dropout="feed_forward.intermediate_dropout",
    down_dropout="feed_forward.output_dropout",
)

_BERT = Family("encoder.layer", _BERT_PARTS)
_LAYOUTLM = Family("encoder.layer", _LAYOUTLM_PARTS, passes_mask_on=False)
_BART = Family("layers", _BART_PARTS, layer_drop="layerdrop", clamps_float16=True)
_MBART = replace(_BART, norms_first=True, final_norm="layer_norm")
_VIT = Family("layers", _VIT_PARTS, norms_first=True, final_norm="layernorm")
_WAV2VEC2 = Family(
    "encoder.layers",
    _WAV2VEC2_PARTS,
    passes_mask_on=False,
    layer_drop="config.layerdrop",
    mixer="adapter",
)
_STABLE_WAV2VEC2 = replace(
    _WAV2VEC2, norms_first=True, final_norm="encoder.layer_norm", extra_step="adapter_layer"
)

FAMILIES = {
    "AlbertModel": Family("encoder.albert_layer_groups", _ALBERT_PARTS, shares_layers=True),
    "BartEncoder": _BART,
    "BertGenerationEncoder": _BERT,
    "BertModel": _BERT,
    "CamembertModel": _BERT,
    "CLIPVisionModel": Family(
        "encoder.layers", _CLIP_PARTS, norms_first=True, passes_mask_on=False
    ),
    "Data2VecTextModel": _BERT,
    "DeiTModel": _VIT,
    "DistilBertModel": Family("transformer.layer", _DISTILBERT_PARTS),
    "ElectraModel": _BERT,
    "ErnieModel": _BERT,
    "FSMTEncoder": replace(_BART, passes_mask_on=False, is_fairseq=True, clamps_float16=False),
    "HubertModel": _WAV2VEC2,
    "LayoutLMModel": _LAYOUTLM,
    "M2M100Encoder": _MBART,
    "MarianEncoder": _BART,
    "MarkupLMModel": _LAYOUTLM,
    "MBartEncoder": _MBART,
    "MPNetModel": replace(_BERT, parts=_MPNET_PARTS, positions="bias"),
    "ProphetNetEncoder": Family("layers", _PROPHETNET_PARTS, passes_mask_on=False),
    "RemBertModel": _BERT,
    "RobertaModel": _BERT,
    "RoCBertModel": _BERT,
    "RoFormerModel": replace(_BERT, positions="rotary"),
    "SplinterModel": replace(_BERT, parts=_LAYOUTLM_PARTS),
    "TapasModel": _BERT,
    "ViltModel": replace(_VIT, layers="encoder.layer", parts=_VILT_PARTS, passes_mask_on=False),
    "ViTMAEModel": _VIT,
    "ViTModel": _VIT,
    "ViTMSNModel": _VIT,
    "Wav2Vec2Model": _WAV2VEC2,
    "WhisperEncoder": replace(_MBART, final_norm=None, passes_mask_on=False),
    "XLMRobertaModel": _BERT,
    "YolosModel": Family(
        "encoder.layer",
        _VILT_PARTS._replace(weights_dropout="attention.attention.dropout_prob"),
        norms_first=True,
        passes_mask_on=False,
        adds_between_layers="config.use_mid_position_embeddings",
    ),
}


# What the heads and wrappers of Transformers read of an encoder's states, by the ends of their
# names. Any other reads all: spans are chosen, and speech is decoded, over the whole row.
_READ_REAL = ("ForMaskedLM", "ForTokenClassification")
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
    ALL = 3


def family_of(module: nn.Module) -> Family | None:
    """A subclass with a forward pass of its own, or a model set up as a decoder, has none."""
    source = source_of(type(module))
    family = FAMILIES.get(source.__name__)
    if family is None or not source.__module__.startswith("transformers.models."):
        return None
    if getattr(getattr(module, "config", None), "is_decoder", False):
        return None
    is_stable = family is _WAV2VEC2 and "StableLayerNorm" in type(module.encoder).__name__
    return _STABLE_WAV2VEC2 if is_stable else family


def source_of(module_type: type) -> type:
    """The class whose forward pass it has."""
    return next(base for base in module_type.__mro__ if "forward" in vars(base))


def read_by(wrapper: nn.Module) -> Reads:
    """What a module that holds an encoder reads. Of the user's own modules we can't tell."""
    if not isinstance(wrapper, PreTrainedModel):
        is_late = any(base.__name__.endswith(_LATE_INTERACTION) for base in type(wrapper).__mro__)
        expands = is_late or getattr(wrapper, "query_expansion", None)
        return Reads.ALL if expands else Reads.POOLED
    source = source_of(type(wrapper))
    name = source.__name__
    if name.endswith(_READ_ALL) or not source.__module__.startswith("transformers.models."):
        return Reads.ALL
    if name.endswith(_READ_REAL) or wrapper.config.is_encoder_decoder:
        return Reads.POOLED
    return Reads.FIRST if name.endswith(_READ_FIRST) else Reads.ALL
