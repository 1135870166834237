"""The models that can be fused, as data. A path is a chain of attributes, joined by dots."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import nn

from .._internals import is_at_least


class Parts(NamedTuple):
    """Paths from a layer to its modules, named as in the C++ `EncoderLayer`.

    Linear layers with one path share its outputs equally. A dropout may also be a probability.
    """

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
    """To their number, or to their size if it ends in ``head_dim``."""
    weights_dropout: str
    output_dropout: str | None
    inner_dropout: str | None
    down_dropout: str | None
    gate: str | None = None
    query_norm: str | None = None
    key_norm: str | None = None
    output_norm: str | None = None
    down_norm: str | None = None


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
    positions: Literal["bias", "own bias", "rotary", "rotary halves"] | None = None
    """A layer's third argument, the first one's `compute_bias`, or its ``position_embeddings``."""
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
    looks_up: Literal["bert", "roberta"] | None = None
    """Its embeddings are those of that model, which the library can make."""
    has_windows: bool = False
    """The configuration's ``layer_types`` say which layers have one."""
    is_decoder: bool = False
    """It is causal unless its configuration says otherwise, and can fill a cache."""
    has_own_scale: bool = False
    pools_padding: bool = False
    drop_path: str | None = None
    variant: "tuple[str, Family] | None" = None
    """The family of those whose layers have a module at that path."""
    since: str = "5"
    """The oldest Transformers in which it is known to be laid out so."""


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
_GATED = {"up": "mlp.gate_proj", "gate": "mlp.up_proj", "down": "mlp.down_proj"}
_EUROBERT_PARTS = Parts(
    **_attention("self_attn", "q_proj k_proj v_proj o_proj head_dim attention_dropout"),
    **_GATED,
    attention_norm="input_layernorm",
    feed_forward_norm="post_attention_layernorm",
    activation="mlp.act_fn",
    output_dropout=None,
    inner_dropout=None,
    down_dropout=None,
)
_QWEN3_PARTS = _EUROBERT_PARTS._replace(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
_GEMMA3_PARTS = _QWEN3_PARTS._replace(
    output_norm="post_attention_layernorm",
    feed_forward_norm="pre_feedforward_layernorm",
    down_norm="post_feedforward_layernorm",
)
_NOMIC_PARTS = _EUROBERT_PARTS._replace(
    attention_norm="post_attention_layernorm",
    feed_forward_norm="post_mlp_layernorm",
    output_dropout="post_attention_dropout",
    down_dropout="post_mlp_dropout",
)
_JINA_PARTS = _NOMIC_PARTS._replace(
    up="mlp.fc1", gate=None, down="mlp.fc2", activation="mlp.activation_fn"
)
_MODERNBERT_PARTS = Parts(
    **_attention("attn", "Wqkv Wqkv Wqkv Wo head_dim attention_dropout"),
    attention_norm="attn_norm",
    up="mlp.Wi",
    gate="mlp.Wi",
    down="mlp.Wo",
    feed_forward_norm="mlp_norm",
    activation="mlp.act",
    output_dropout="attn.out_drop",
    inner_dropout="mlp.drop",
    down_dropout=None,
)
_T5_PARTS = Parts(
    **_attention("layer.0.SelfAttention", "q k v o n_heads dropout"),
    attention_norm="layer.0.layer_norm",
    up="layer.1.DenseReluDense.wi",
    down="layer.1.DenseReluDense.wo",
    feed_forward_norm="layer.1.layer_norm",
    activation="layer.1.DenseReluDense.act",
    output_dropout="layer.0.dropout",
    inner_dropout="layer.1.DenseReluDense.dropout",
    down_dropout="layer.1.dropout",
)
_GATED_T5_PARTS = _T5_PARTS._replace(up=f"{_T5_PARTS.up}_0", gate=f"{_T5_PARTS.up}_1")
_DINOV2_PARTS = _VIT_PARTS._replace(
    attention_norm="norm1",
    output_norm="layer_scale1",
    feed_forward_norm="norm2",
    down_norm="layer_scale2",
    output_dropout=None,
    down_dropout=None,
)
_GATED_DINOV2_PARTS = _DINOV2_PARTS._replace(**_GATED, activation="mlp.act_fn")

_BERT = Family("encoder.layer", _BERT_PARTS)
_ROBERTA = replace(_BERT, looks_up="roberta")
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
_NOMIC = Family("layers", _NOMIC_PARTS, positions="rotary halves", since="5.17")
_EUROBERT = replace(_NOMIC, parts=_EUROBERT_PARTS, norms_first=True, final_norm="norm")
_QWEN3 = replace(_EUROBERT, parts=_QWEN3_PARTS, has_windows=True, is_decoder=True)
_SIGLIP = Family("encoder.layers", _CLIP_PARTS, norms_first=True, since="5.17")
_DINOV2 = replace(
    _SIGLIP,
    layers="encoder.layer",
    parts=_DINOV2_PARTS,
    final_norm="layernorm",
    drop_path="drop_path",
)
_T5 = Family(
    "block",
    _T5_PARTS,
    norms_first=True,
    final_norm="final_layer_norm",
    positions="own bias",
    has_own_scale=True,
    since="5.17",
)

FAMILIES = {
    "AlbertModel": Family("encoder.albert_layer_groups", _ALBERT_PARTS, shares_layers=True),
    "BartEncoder": _BART,
    "BertGenerationEncoder": _BERT,
    "BertModel": replace(_BERT, looks_up="bert"),
    "CamembertModel": _ROBERTA,
    "CLIPVisionModel": Family(
        "encoder.layers", _CLIP_PARTS, norms_first=True, passes_mask_on=False
    ),
    "Data2VecTextModel": _BERT,
    "DeiTModel": _VIT,
    "Dinov2Model": replace(
        _DINOV2, variant=("mlp.gate_proj", replace(_DINOV2, parts=_GATED_DINOV2_PARTS))
    ),
    "DistilBertModel": Family("transformer.layer", _DISTILBERT_PARTS),
    "ElectraModel": _BERT,
    "ErnieModel": _BERT,
    "EuroBertModel": _EUROBERT,
    "FSMTEncoder": replace(_BART, passes_mask_on=False, is_fairseq=True, clamps_float16=False),
    "Gemma3TextModel": replace(_QWEN3, parts=_GEMMA3_PARTS, has_own_scale=True),
    "GteModel": replace(_NOMIC, parts=_NOMIC_PARTS._replace(inner_dropout="mlp.dropout")),
    "HubertModel": _WAV2VEC2,
    "JinaEmbeddingsV3Model": replace(_NOMIC, parts=_JINA_PARTS),
    "LayoutLMModel": _LAYOUTLM,
    "M2M100Encoder": _MBART,
    "MarianEncoder": _BART,
    "MarkupLMModel": _LAYOUTLM,
    "MBartEncoder": _MBART,
    "ModernBertModel": replace(
        _EUROBERT, parts=_MODERNBERT_PARTS, final_norm="final_norm", has_windows=True
    ),
    "MPNetModel": replace(_BERT, parts=_MPNET_PARTS, positions="bias"),
    "NomicBertModel": _NOMIC,
    "ProphetNetEncoder": Family("layers", _PROPHETNET_PARTS, passes_mask_on=False),
    "Qwen3Model": _QWEN3,
    "RemBertModel": _BERT,
    "RobertaModel": _ROBERTA,
    "RoCBertModel": _BERT,
    "RoFormerModel": replace(_BERT, positions="rotary"),
    "SiglipTextModel": replace(_SIGLIP, pools_padding=True),
    "SiglipVisionModel": replace(_SIGLIP, passes_mask_on=False),
    "SplinterModel": replace(_BERT, parts=_LAYOUTLM_PARTS),
    "T5Stack": replace(_T5, variant=(_GATED_T5_PARTS.up, replace(_T5, parts=_GATED_T5_PARTS))),
    "TapasModel": _BERT,
    "ViltModel": replace(_VIT, layers="encoder.layer", parts=_VILT_PARTS, passes_mask_on=False),
    "ViTMAEModel": _VIT,
    "ViTModel": _VIT,
    "ViTMSNModel": _VIT,
    "Wav2Vec2Model": _WAV2VEC2,
    "WhisperEncoder": replace(_MBART, final_norm=None, passes_mask_on=False),
    "XLMRobertaModel": _ROBERTA,
    "YolosModel": Family(
        "encoder.layer",
        _VILT_PARTS._replace(weights_dropout="attention.attention.dropout_prob"),
        norms_first=True,
        passes_mask_on=False,
        adds_between_layers="config.use_mid_position_embeddings",
    ),
}


def family_of(module: nn.Module) -> Family | None:
    """A subclass with a forward pass of its own, or a model set up as a decoder, has none."""
    source = source_of(type(module))
    family = FAMILIES.get(source.__name__)
    if family is None or not source.__module__.startswith("transformers.models."):
        return None
    config = vars(module).get("config")
    if not is_at_least(family.since) or (
        config and vars(config).get("is_decoder") and not family.is_decoder
    ):
        return None
    if family.variant is not None:
        path, variant = family.variant
        with contextlib.suppress(AttributeError):
            follow(module, f"{family.layers}.0.{path}")
            return variant
    is_stable = family is _WAV2VEC2 and "StableLayerNorm" in type(module.encoder).__name__
    return _STABLE_WAV2VEC2 if is_stable else family


def source_of(module_type: type) -> type:
    """The class whose forward pass it has."""
    return next(base for base in module_type.__mro__ if "forward" in vars(base))


def follow(module: nn.Module, path: str) -> Any:
    """Looking among the children first is several times faster than `getattr`."""
    found: Any = module
    for name in _names(path):
        try:
            found = found._modules[name]
        except (KeyError, AttributeError):
            found = getattr(found, name)
    return found


@functools.cache
def _names(path: str) -> list[str]:
    return path.split(".")
