"""The cases for attention on a GPU. Their targets are for an H100."""

from collections.abc import Iterator
from dataclasses import replace

from .attention_cases import ATTENTION_CASES, PACKED, RAGGED_WINDOW, SDPA
from .goals import MIB, AttentionCase, Contender, ExtraMemory, Faster, Goal, Within
from .patterns import UNMASKED, Causal, Sequences

_TO_FUSED_PEERS = (Faster(Contender.SDPA_FLASH, 0.9, 0.9), Faster(Contender.SDPA_CUDNN))
_TO_SDPA = Faster(SDPA, 7, 7)
_TO_FLEX = Faster(Contender.FLEX, 1.2, 1.2)


def _as_on_a_cpu(name: str, dtype: str, *goals: Goal) -> AttentionCase:
    case = next(case for case in ATTENTION_CASES if case.name == name)
    assert isinstance(case, AttentionCase)
    return replace(case, name=f"gpu-{name}", goals=goals, dtype=dtype)


def _cases() -> Iterator[AttentionCase]:
    yield _as_on_a_cpu("whisper", "float16", Faster(SDPA, 1), Within(Contender.UNMASKED, 1.15))
    # A peak of 135 MiB, of which the input and the output take 64 each, and the mask 1.
    yield _as_on_a_cpu("wide-random", "float32", Faster(SDPA, 1, 1), ExtraMemory(6 * MIB))
    for size in (64, 128):
        for name, pattern in (("dense", UNMASKED), ("causal", Causal())):
            shape = (2, 16, 8192, size)
            yield AttentionCase(f"gpu-{name}-{size}", shape, _TO_FUSED_PEERS, pattern, summary=name)
    for tokens in (8192, 32768):
        shape = (1, 16, tokens, 128)
        for name, short in (("packed", PACKED), ("window", RAGGED_WINDOW)):
            lengths = tuple(length * tokens // sum(short.lengths) for length in short.lengths)
            pattern = Sequences(lengths, short.reach and 1023)
            case = AttentionCase(
                f"gpu-{name}-{tokens // 1024}k",
                shape,
                (_TO_SDPA, _TO_FLEX),
                pattern,
                summary=f"{len(lengths)} causal sequences" + (", window 1024" * bool(short.reach)),
            )
            yield case
            yield replace(case, name=f"{case.name}-bool", spelling="bool", summary="as an array")


GPU_CASES = tuple(replace(case, device="cuda", dtype=case.dtype or "bfloat16") for case in _cases())
