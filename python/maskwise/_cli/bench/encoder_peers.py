"""One BERT-like model in each engine that the fused encoder is compared with."""

import copy
import functools
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding

from ...transformers import fuse
from ..errors import is_installed
from . import exports
from .cases import OURS
from .exports import Engine, States
from .table import Settings

PEERS = ("Transformers", "fast path", "ORT", "ORT, optimised", "OpenVINO")
SDPA, FAST_PATH, ONNX, OPTIMIZED_ONNX, OPENVINO = PEERS


class Engines:
    """Each has weights of its own, so that none finds them in a cache that another has warmed."""

    def __init__(self, options: Iterable[tuple[str, Any]], settings: Settings, device: str) -> None:
        torch.manual_seed(0)
        self.config = AutoConfig.for_model(**dict(options))
        self.is_bert = self.config.model_type in ("bert", "roberta")
        kind = AutoModelForTextEncoding if self.config.is_encoder_decoder else AutoModel
        extra = {"add_pooling_layer": False} if self.is_bert else {}
        model = kind.from_config(self.config, dtype=settings.dtype, **extra)
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector.data += 0.02 * torch.randn_like(vector)  # An export would merge equal ones.
        self._settings, self._device = settings, device
        self.theirs = States(model).to(device).eval()
        self.ours = fuse(copy.deepcopy(self.theirs))

    @functools.cached_property
    def for_inference(self) -> dict[str, Engine | None]:
        """None stands for one that isn't installed. The exported ones are for fp32 on a CPU."""
        engines: dict[str, Engine | None] = {OURS: self.ours, SDPA: self.theirs}
        if not self.is_bert:
            return engines
        engines[FAST_PATH] = _fast_path(self.theirs.model)
        if self._device == "cpu" and self._settings.has_full_targets:
            engines |= dict.fromkeys((ONNX, OPTIMIZED_ONNX, OPENVINO)) | self._exported()
        return engines

    def _exported(self) -> dict[str, Engine]:
        engines: dict[str, Engine] = {}
        if not is_installed("onnx"):
            return engines
        threads = self._settings.threads
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            exports.export(self.theirs.model, path)
            if is_installed("onnxruntime"):
                engines[ONNX] = exports.onnx_runtime(path, threads)
                engines[OPTIMIZED_ONNX] = exports.onnx_runtime(
                    exports.optimize(path, self.config), threads
                )
            if is_installed("openvino"):
                engines[OPENVINO] = exports.openvino(path, threads, INFERENCE_PRECISION_HINT="f32")
        return engines


def _fast_path(model: Any) -> Engine:
    """PyTorch's encoder in eval mode, which is the engine that BetterTransformer called."""
    config = model.config
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    first = nn.TransformerEncoderLayer(*sizes, 0, "gelu", config.layer_norm_eps, batch_first=True)
    encoder = nn.TransformerEncoder(first, config.num_hidden_layers)
    for layer, source in zip(encoder.layers, model.encoder.layer, strict=True):
        projections = [getattr(source.attention.self, x) for x in ("query", "key", "value")]
        parts = {
            "self_attn.out_proj": source.attention.output.dense,
            "norm1": source.attention.output.LayerNorm,
            "linear1": source.intermediate.dense,
            "linear2": source.output.dense,
            "norm2": source.output.LayerNorm,
        }
        weights = {}
        for kind in ("weight", "bias"):
            weights[f"self_attn.in_proj_{kind}"] = torch.cat(
                [getattr(x, kind) for x in projections]
            )
            weights |= {f"{name}.{kind}": getattr(part, kind) for name, part in parts.items()}
        layer.load_state_dict(weights)
    encoder.to(model.device, model.dtype).eval()
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")

    def run(ids: Tensor, mask: Tensor) -> Any:
        padding = None if mask.all() else mask == 0  # Nested tensors would slow a full batch.
        return encoder(model.embeddings(ids), src_key_padding_mask=padding)

    return run
