"""The encoder in int8 and bf16 against the engines that people deploy, on published weights."""

import copy
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from ... import _core
from ...transformers import fuse
from ..errors import is_installed
from . import exports
from .exports import Engine, States
from .table import Figure, Row, Settings, race
from .timing import fastest, timed

INT8, BF16 = "int8", "bf16"
OPENVINO, OPENVINO_INT8, ONNX_INT8 = PEERS = ("OpenVINO", "OpenVINO, int8", "ORT, int8")
# The lengths of a batch's texts, and the speed-ups for int8 and for bf16.
INPUTS = {
    "query": ([11], 1.1, 1),
    "text": ([53], 1.2, 1),
    "padded": ([12, 96, 40, 23, 77, 9, 55, 31, 18, 96, 27, 14, 64, 35, 21, 48], 2.3, 2.3),
    "full": ([224] * 6, 1.1, 1.05),
}
_TEXTS = 64  # To calibrate on, and as many others to compare on.


def rows(name: str, settings: Settings, model: str) -> Iterator[Row]:
    exact = States(AutoModel.from_pretrained(model, dtype=torch.float32)).eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    tokenize = functools.partial(tokenizer, truncation=True, return_tensors="pt")
    prose = paragraphs()
    texts = [tuple(tokenize(x, return_token_type_ids=False).values()) for x in prose[: 2 * _TEXTS]]
    engines: dict[str, Engine] = {
        INT8: fuse(copy.deepcopy(exact), "int8"),
        BF16: fuse(copy.deepcopy(exact).bfloat16()),
        **_exported(exact.model, texts[0::2], settings.threads),
    }
    with torch.inference_mode():
        wanted = _embeddings(exact, texts[1::2])
        agreement = {x: cosines(_embeddings(y, texts[1::2]), wanted) for x, y in engines.items()}
    yield Row(name, INT8, "fp32, mean", Figure(float(agreement[INT8].mean()), "{:.4f}", 0.995))
    yield Row(name, INT8, "fp32, worst text", Figure(float(agreement[INT8].min()), "{:.4f}", 0.98))

    has_bf16 = _core.instruction_set() in ("avx512bf16", "amx")
    for size, (lengths, int8_target, bf16_target) in INPUTS.items():
        batch = _batch(tokenize, prose, lengths)
        timers = {
            x: timed(functools.partial(torch.inference_mode()(y), *batch))
            for x, y in engines.items()
        }
        seconds = fastest(timers, settings.seconds)
        for ours, peer in (*((INT8, peer) for peer in PEERS), (BF16, OPENVINO)):
            if peer not in engines:
                yield Row(f"{name}-{size}", ours, peer, None, kernel="pip install --group peers")
                continue
            target = int8_target if ours == INT8 else bf16_target if has_bf16 else None
            row = race(f"{name}-{size}", ours, peer, seconds[ours], seconds[peer], target)
            yield row._replace(
                kernel=f"cosines {agreement[ours].mean():.4f} and {agreement[peer].mean():.4f}"
            )


def paragraphs() -> list[str]:
    """The prose of the Python language reference, which every Python has."""
    blocks = (
        " ".join(x.split())
        for topic in topics.values()
        for x in topic.split("\n\n")
        if x[:1].isalpha()
    )
    return [x for x in dict.fromkeys(blocks) if x.endswith(".") and len(x.split()) >= 8]


def cosines(got: Tensor, wanted: Tensor) -> Tensor:
    """Without the part that all embeddings share, which would hide their errors."""
    return torch.cosine_similarity(got - wanted.mean(0), wanted - wanted.mean(0))


def _embeddings(engine: Engine, texts: Sequence[Any]) -> Tensor:
    return torch.cat([engine(*text).float().mean(1) for text in texts])


def _batch(tokenize: Any, prose: list[str], lengths: list[int]) -> tuple[Tensor, Tensor]:
    texts = [" ".join(prose[16 * row : 16 * row + 16]) for row in range(len(lengths))]
    ids = [tokenize(x, max_length=n).input_ids[0] for x, n in zip(texts, lengths, strict=True)]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), mask.long()


def _exported(model: Any, calibration: Sequence[Any], threads: int) -> dict[str, Engine]:
    engines: dict[str, Engine] = {}
    if not is_installed("onnx"):
        return engines
    with tempfile.TemporaryDirectory() as folder:
        exports.export(model, path := Path(folder, "model.onnx"))
        if is_installed("openvino"):
            engines[OPENVINO] = exports.openvino(path, threads)
        if is_installed("openvino") and is_installed("nncf"):
            engines[OPENVINO_INT8] = exports.openvino(path, threads, calibration)
        if is_installed("onnxruntime"):
            quantized = exports.quantize(exports.optimize(path, model.config))
            engines[ONNX_INT8] = exports.onnx_runtime(quantized, threads)
    return engines
