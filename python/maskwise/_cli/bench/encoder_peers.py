"""One BERT-like model in each engine that the fused encoder is compared with."""

import copy
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from ...transformers import fuse
from ..errors import is_installed
from .cases import OURS
from .table import Settings

PEERS = ("Transformers", "fast path", "ORT", "ORT, optimised", "OpenVINO")
SDPA, FAST_PATH, ONNX, OPTIMIZED_ONNX, OPENVINO = PEERS

Engine: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From token ids and a padding mask to the last hidden states."""

_INPUTS = ("input_ids", "attention_mask")


class States(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        return self.model(ids, attention_mask=mask).last_hidden_state


class Engines:
    """Each has weights of its own, so that none finds them in a cache that another has warmed."""

    def __init__(self, options: Iterable[tuple[str, Any]], settings: Settings, device: str) -> None:
        torch.manual_seed(0)
        self.config = AutoConfig.for_model(**dict(options))
        model = AutoModel.from_config(self.config, dtype=settings.dtype, add_pooling_layer=False)
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector.data += 0.02 * torch.randn_like(vector)  # An export would merge equal ones.
        self._settings, self._device = settings, device
        self.theirs = States(model).to(device).eval()
        self.ours = fuse(copy.deepcopy(self.theirs))

    @functools.cached_property
    def for_inference(self) -> dict[str, Engine | None]:
        """None stands for one that isn't installed. The exported ones are for fp32 on a CPU."""
        engines: dict[str, Engine | None] = {OURS: self.ours, SDPA: self.theirs}
        engines[FAST_PATH] = _fast_path(self.theirs.model)
        if self._device == "cpu" and self._settings.has_full_targets:
            engines |= dict.fromkeys((ONNX, OPTIMIZED_ONNX, OPENVINO)) | self._exported()
        return engines

    def _exported(self) -> dict[str, Engine]:
        engines: dict[str, Engine] = {}
        if not is_installed("onnx"):
            return engines
        threads = self._settings.threads
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            _export(self.theirs.model, path)
            if is_installed("onnxruntime"):
                engines[ONNX] = _onnx_runtime(str(path), threads)
                engines[OPTIMIZED_ONNX] = _onnx_runtime(_optimize(path, self.config), threads)
            if is_installed("openvino"):
                engines[OPENVINO] = _openvino(path, threads)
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


def _export(model: Any, path: Path) -> None:
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")  # The only attention that ORT's optimiser can fuse.
    example = (torch.full((2, 8), 5), torch.ones(2, 8, dtype=torch.long).tril(6))
    axes = {name: {0: "batch", 1: "length"} for name in _INPUTS}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            States(model).eval(),
            example,
            path,
            input_names=list(_INPUTS),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def _optimize(path: Path, config: Any) -> Any:
    optimizer = import_module("onnxruntime.transformers.optimizer")
    model = optimizer.optimize_model(
        str(path), "bert", config.num_attention_heads, config.hidden_size
    )
    if not model.get_fused_operator_statistics()["Attention"]:
        warnings.warn("ONNX Runtime's optimiser did not fuse attention.", stacklevel=1)
    return model.model.SerializeToString()


def _onnx_runtime(model: str | bytes, threads: int) -> Engine:
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin within a run, but leave the cores to the next engine after it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensor:
        arrays = {name: x.numpy() for name, x in zip(_INPUTS, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


def _openvino(path: Path, threads: int) -> Engine:
    # Its converter isn't needed, and reports usage over the network when it is imported.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    openvino = import_module("openvino")
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(str(path), "CPU", options).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer([x.numpy() for x in inputs])[0])
