"""A BERT-like model in ONNX Runtime and OpenVINO, with their reports of usage turned off."""

import contextlib
import copy
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Engine: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From token ids and a padding mask to the last hidden states."""

_INPUTS = ("input_ids", "attention_mask")


class States(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        return self.model(ids, attention_mask=mask).last_hidden_state


def export(model: Any, path: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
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


def optimize(path: Path, config: Any) -> Path:
    optimizer = import_module("onnxruntime.transformers.optimizer")
    model = optimizer.optimize_model(
        str(path), "bert", config.num_attention_heads, config.hidden_size
    )
    if not model.get_fused_operator_statistics()["Attention"]:
        warnings.warn("ONNX Runtime's optimiser did not fuse attention.", stacklevel=1)
    model.save_model_to_file(str(optimized := path.with_stem("optimized")))
    return optimized


def quantize(path: Path) -> Path:
    """ONNX Runtime's dynamic int8, with a scale for each output."""
    options = {"DefaultTensorType": import_module("onnx").TensorProto.FLOAT}
    import_module("onnxruntime.quantization").quantize_dynamic(
        path, quantized := path.with_stem("int8"), per_channel=True, extra_options=options
    )
    return quantized


def onnx_runtime(path: Path, threads: int) -> Engine:
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin within a run, but leave the cores to the next engine after it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensor:
        arrays = {name: x.numpy() for name, x in zip(_INPUTS, inputs, strict=True)}
        return torch.from_numpy(session.run(None, arrays)[0])

    return run


def openvino(
    path: Path, threads: int, calibration: Sequence[tuple[Tensor, Tensor]] = (), **options: str
) -> Engine:
    """With batches to calibrate on, it is NNCF's int8."""
    for unneeded in ("openvino.tools.ovc", "openvino_telemetry"):
        sys.modules.setdefault(unneeded, None)  # type: ignore[arg-type]
    core = import_module("openvino").Core()
    model = core.read_model(path)
    if calibration:
        nncf = import_module("nncf")
        nncf.set_log_level(logging.ERROR)
        batches = [dict(zip(_INPUTS, map(Tensor.numpy, x), strict=True)) for x in calibration]
        with contextlib.redirect_stdout(None):
            model = nncf.quantize(
                model,
                nncf.Dataset(batches),
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=len(batches),
            )
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads, **options})
    request = compiled.create_infer_request()
    return lambda *inputs: torch.from_numpy(
        request.infer([x.numpy() for x in inputs], share_outputs=True)[0]
    )
