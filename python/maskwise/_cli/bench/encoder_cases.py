"""The cases that time the fused encoder beside Transformers and other engines."""

from dataclasses import dataclass, replace

SDPA, FAST_PATH, ONNX, OPTIMIZED_ONNX, OPENVINO = PEERS = (
    *("Transformers", "fast path", "ORT", "ORT, optimised", "OpenVINO"),
)

BATCH = (12, 128, 40, 23, 77, 9, 55, 31, 18, 96, 27, 14, 64, 35, 21, 48)
_BY_LENGTH = tuple(sorted(BATCH))


@dataclass(frozen=True)
class Architecture:
    """The weights are random, which changes no time and needs no download."""

    model_type: str
    config: tuple[tuple[str, int], ...]
    """What differs from the model type's default configuration."""


@dataclass(frozen=True)
class EncoderCase:
    name: str
    architecture: Architecture
    batches: tuple[tuple[int, ...], ...]
    """The lengths of the texts of each batch. One run takes them all in turn."""
    targets: tuple[float | None, ...] = ()
    """The least speed-up over each of PEERS."""
    device: str = "cpu"
    trains: bool = False
    summary: str = ""

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.batches))


_ROBERTA = Architecture("roberta", (("vocab_size", 50265), ("max_position_embeddings", 514)))
_MINILM = Architecture(
    "bert", (("hidden_size", 384), ("intermediate_size", 1536), ("num_hidden_layers", 6))
)


def _cases(
    name: str, model: str, architecture: Architecture, one: tuple[float, ...], batch: float
) -> tuple[EncoderCase, ...]:
    def case(suffix: str, summary: str, *batches: tuple[int, ...]) -> EncoderCase:
        return EncoderCase(f"{name}-{suffix}", architecture, batches, summary=f"{model}, {summary}")

    fours = [_BY_LENGTH[first : first + 4] for first in range(0, len(BATCH), 4)]
    return (
        replace(case("one", "one text", (60,)), targets=one),
        replace(case("batch", "16 texts, padded", BATCH), targets=(3, batch, 3)),
        case("sorted", "those texts in 4 batches by length", *fours),
        replace(case("full", "8 texts, unpadded", (256,) * 8), targets=(1,) * len(PEERS)),
        replace(case("train", "a step on the 16 texts", BATCH), targets=(2.2,), trains=True),
    )


ENCODER_CASES = (
    *_cases("roberta", "roberta-base", _ROBERTA, (1.55, 1.55, 1.1), 1.6),
    *_cases("minilm", "all-MiniLM-L6-v2", _MINILM, (1.7, 1.7, 1.25), 1.8),
    EncoderCase("roberta-gpu", _ROBERTA, ((60,),), (3,), "cuda", summary="roberta-one on a GPU"),
    EncoderCase("roberta-gpu-16", _ROBERTA, (BATCH,), (), "cuda", summary="roberta-batch on a GPU"),
)
