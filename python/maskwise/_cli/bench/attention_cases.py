"""The cases for attention on a CPU. Their targets are for float32, on the widest vectors."""

from .goals import (
    MIB,
    AttentionCase,
    Contender,
    ExtraMemory,
    Faster,
    JaxCase,
    Overhead,
    Pass,
    PeakShare,
    PlanCase,
    Scaling,
    Within,
)
from .patterns import Causal, LeftPadding, Random, RightPadding, Sequences

SDPA = Contender.SDPA
PADDED = RightPadding((512, 40, 300, 128, 77, 210, 460, 25))
PACKED = Sequences((37, 412, 96, 1021, 253, 18, 640, 129, 77, 301, 555, 64, 190, 303))
RAGGED_WINDOW = Sequences((1500, 700, 1896), reach=255)
RANDOM_SHAPE = (2, 8, 1024, 64)
NEAR_UNMASKED = (Faster(SDPA), Within(Contender.UNMASKED, 1.12, 1.12))

ATTENTION_CASES: tuple[AttentionCase | PlanCase, ...] = (
    AttentionCase(
        "dense",
        (1, 8, 2048, 64),
        (Faster(SDPA, 1.25, 1.2), PeakShare(0.75), Scaling(0.85)),
        summary="no mask",
    ),
    AttentionCase("dense-128", (1, 4, 2048, 128), (Faster(SDPA, 1.1, 1.1),), summary="no mask"),
    AttentionCase("one-head", (1, 1, 4096, 64), (Faster(SDPA), Scaling(0.85)), summary="no mask"),
    AttentionCase(
        "causal", (1, 8, 2048, 64), (Faster(SDPA, 1.45, 1.4),), Causal(), summary="causal"
    ),
    AttentionCase(
        "padded",
        (8, 12, 512, 64),
        (Faster(SDPA, 2.7, 2.7),),
        PADDED,
        summary="key lengths from 25 to 512",
    ),
    AttentionCase(
        "padded-dropout",
        (8, 12, 512, 64),
        (Faster(SDPA, both=10), Within(Contender.NO_DROPOUT, both=1.25)),
        PADDED,
        passes=(Pass.BOTH,),
        dropout=0.1,
        summary="as padded, with dropout 0.1",
    ),
    AttentionCase(
        "packed",
        (1, 8, 4096, 64),
        (
            Faster(SDPA, 18, 18),
            Faster(Contender.SDPA_LOOP, 1.8, 1.8),
            Faster(Contender.FLEX, 5),
            PeakShare(0.55),
        ),
        PACKED,
        summary="14 causal documents of 18 to 1021 tokens",
    ),
    AttentionCase(
        "packed-bool",
        (1, 8, 4096, 64),
        (Faster(SDPA), Within(Contender.STRUCTURED, 1.2, 1.2)),
        PACKED,
        "bool",
        summary="as packed, given as a bool array",
    ),
    AttentionCase(
        "packed-float",
        (1, 8, 4096, 64),
        (Faster(SDPA), Within(Contender.STRUCTURED, 1.6, 1.6)),
        PACKED,
        "float",
        summary="as packed, given as a float array",
    ),
    AttentionCase(
        "ragged-window",
        (1, 8, 4096, 64),
        (Faster(SDPA, 18, 18), Faster(Contender.FLEX), PeakShare(0.55)),
        RAGGED_WINDOW,
        summary="3 sequences, window (255, 0)",
    ),
    AttentionCase(
        "whisper",
        (2, 1, 200, 128),
        (Faster(SDPA, 1.25), Within(Contender.UNMASKED, 1.05)),
        RightPadding((200, 160), repeat_for_each_query=True),
        "float",
        passes=(Pass.FORWARD,),
        summary="a float [2, 1, 200, 200] padding mask",
    ),
    *(
        AttentionCase(
            f"random-{percent}",
            RANDOM_SHAPE,
            goals,
            Random(percent / 100),
            "bool",
            summary=f"one [L, L] mask, {percent}% visible",
        )
        for percent, goals in (
            (1, (Faster(SDPA, 10, 8),)),
            (10, (Faster(SDPA, 3, 2.5),)),
            (50, NEAR_UNMASKED),
            (90, NEAR_UNMASKED),
        )
    ),
    AttentionCase(
        "wide-random",
        (16, 1, 1024, 1024),
        (Faster(SDPA, 3, 2.5), Faster(Contender.SDPA_4D), ExtraMemory(6 * MIB)),
        Random(0.1),
        "bool",
        one_3d_input=True,
        summary="q = k = v in 3-D, 10% visible",
    ),
    AttentionCase(
        "decode",
        (4, 32, 4096, 128),
        (Faster(SDPA, 1.5),),
        LeftPadding((0, 1000, 2000, 3000)),
        "bool",
        passes=(Pass.FORWARD,),
        queries=1,
        key_heads=8,
        summary="one query, 8 key heads, left padding",
    ),
    AttentionCase(
        "tiny",
        (1, 1, 8, 16),
        (Overhead(SDPA, 10e-6),),
        passes=(Pass.FORWARD,),
        summary="the cost of a call",
    ),
    PlanCase(
        "million-plan",
        tokens=1_000_000,
        seconds=0.1,
        size=64 * MIB,
        growth=12,
        summary="planning windowed documents",
    ),
)
JAX_CASES = tuple(
    JaxCase(case, within=1.1, faster=10)
    for case in ATTENTION_CASES
    if isinstance(case, AttentionCase) and case.name in ("packed", "ragged-window")
)
