"""Builds any model type of Transformers at a tiny size, with weights that make attention matter."""

import contextlib
import copy
import dataclasses
import inspect
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import maskwise.transformers
from maskwise.torch import _native

VOCABULARY = 64
WINDOW = 4
MOST_PARAMETERS = 20_000_000

# The names that configurations have for each size.
SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
    "vocab_size_per_layer_input encoder_hash_byte_group_vocab max_position_embeddings n_positions "
    "max_target_positions unpadded_vocab_size",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size intermediate_size d_ff "
    "ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner d_inner dff moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size lru_width true_hidden_size "
    "intra_bottleneck_size entity_emb_size cross_attention_hidden_size",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim max_source_positions image_size",
    8: "head_dim d_kv d_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim "
    "global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "mamba_chunk_size state_size ssm_state_size chunk_size hidden_size_per_layer_input "
    "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim num_mel_bins",
    WINDOW: "sliding_window attention_chunk_size local_attention window_size attention_window "
    "attention_window_size sliding_window_size index_topk rotary_dim patch_size "
    "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "index_n_heads linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_key_value_heads num_experts_per_tok moe_topk moe_k "
    "sliding_window_pattern global_attn_every_n_layers full_attention_interval eos_token_id",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace pad_token_id",
    0: "bos_token_id decoder_start_token_id num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}

# What the names alone don't settle.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
_DEEPER = {"num_hidden_layers": 4}
EXTRAS = {
    **dict.fromkeys(("bailing_hybrid", "granitemoehybrid", "kimi_linear", "qwen3_next"), _HYBRID),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _HYBRID),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3"), _CONVOLVING),
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text"), _DEEPER),
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 2,
    },
    "neomme": {"head_dim": 16},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
_DROPOUTS = ("dropout", "pdrop", "layerdrop", "dropout_prob", "dropout_rate")

_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
_BARE_TASKS = ("TEXT_ENCODING", "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION")


def _types_for(task):
    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def text_model_types():
    return sorted({name for task in (*_TASKS, *_BARE_TASKS) for name in _types_for(task)})


def tiny_config(config_class, **overrides):
    if dataclasses.is_dataclass(config_class):
        fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    else:  # In the first releases of Transformers 5.
        fields = {name: x.default for name, x in inspect.signature(config_class).parameters.items()}
    values = {name: size for name, size in SIZE_OF.items() if name in fields}
    if "kv_lora_rank" in fields:  # Latent attention has a key head for each query head.
        values["num_key_value_heads"] = WINDOW
    if config_class.sub_configs:
        whole = config_class()
        for name in config_class.sub_configs:
            if (part := getattr(whole, name, None)) is not None:
                values[name] = tiny_config(type(part))
    for name, default in fields.items():
        if name.endswith(_DROPOUTS) and isinstance(default, float):
            values[name] = 0.0
    config = config_class(**values | EXTRAS.get(config_class.model_type, {}) | overrides)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 0
    return config


def model_classes(model_type):
    """Its classes with a language head, or failing those the bare one."""
    tables = [x for x in map(_types_for, _TASKS) if model_type in x]
    names = [table[model_type] for table in tables or [modeling_auto.MODEL_MAPPING_NAMES]]
    names = dict.fromkeys(name if isinstance(name, str) else name[0] for name in names)
    return [getattr(transformers, name) for name in names]


def tiny_model(model_type, built_by=None, **overrides):
    """An eager model in eval mode."""
    built_by = built_by or model_classes(model_type)[0]
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], **overrides)
    if built_by.__name__ == _types_for("CAUSAL_LM").get(model_type):
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        if built_by.config_class is type(getattr(config, "text_config", None)):
            config = config.text_config
    with torch.device("meta"):
        size = built_by._from_config(copy.deepcopy(config), attn_implementation="eager")
    if size.num_parameters() > MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size.num_parameters():,} parameters.")
    torch.manual_seed(0)
    model = built_by._from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # As initialised, every query attends evenly.
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def loaded_twin(model):
    """The same weights, in a model that is made with our name."""
    config = copy.deepcopy(model.config)
    twin = type(model)._from_config(config, attn_implementation="maskwise", dtype=model.dtype)
    twin.load_state_dict(model.state_dict())
    return twin.train(model.training)


def enabled_twin(model):
    return maskwise.transformers.enable(copy.deepcopy(model))


@contextlib.contextmanager
def kernel_calls():
    """Gives a mock whose `call_count` is the number of forward passes of our kernels."""
    with mock.patch.object(_native, "forward", wraps=_native.forward) as forward:
        yield forward


def random_tokens(*shape, seed=0):
    return torch.randint(4, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
