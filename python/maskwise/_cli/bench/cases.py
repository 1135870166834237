"""The case list, in groups that the command line can name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .patterns import UNMASKED, Causal, LeftPadding, Pattern, Random, RightPadding, Sequences
from .table import MIB

FORWARD, BOTH = PASSES = ("forward", "both")

# What attention is timed against. For those that begin with "ours", a target is the most cost.
OURS, SDPA, FLEX = "maskwise", "SDPA", "FlexAttention"
SDPA_4D, SDPA_LOOP = "SDPA, 4-D view", "SDPA per document"
SDPA_FLASH, SDPA_CUDNN, SDPA_MATH = "SDPA, flash", "SDPA, cuDNN", "SDPA, math"
FIRST_ORDER = "ours, first order"  # The forward pass, or both passes, that a derivative is of.
STRUCTURED, NO_MASK, NO_DROPOUT = "ours, structured", "ours, unmasked", "ours, no dropout"

PEAK = "FMA peak, GFLOP/s"  # Forward's useful FLOP/s, as a share of that peak.
SCALING = "FMA thread gain"  # The speed-up over one thread, as a share of the FMA probe's.
MEMORY = "extra memory"  # Forward's bytes beyond its inputs, mask and output.
OVERHEAD = "overhead"  # Forward's seconds beyond SDPA's.

Goals: TypeAlias = Mapping[str, tuple[float, ...]]
"""For some of the above, a target for each pass in turn. With none, the result is only shown."""


@dataclass(frozen=True)
class Case:
    name: str
    summary: str
    size: str
    kind: str
    """`rows` in the module `KIND_rows` runs it, and takes the options."""
    options: Mapping[str, Any]
    device: str = "cpu"


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, int, int, int]
    """Batch, heads, keys and head size."""
    pattern: Pattern = UNMASKED
    spelling: str = "structure"
    """How maskwise is given the mask: so, or as a "bool" or "float" array. Or it gets a "bias"."""
    passes: tuple[str, ...] = PASSES
    dropout: float = 0.0
    queries: int | None = None
    key_heads: int | None = None
    one_3d_input: bool = False
    """Whether ``q``, ``k`` and ``v`` are one tensor, with no axis for heads."""
    memory_order: tuple[int, ...] = (0, 1, 2, 3)
    """Of the axes, outermost first: (0, 2, 1, 3) is the layout ``bshd``."""
    device: str = "cpu"
    dtype: str | None = None
    """That of its targets, if it takes no other."""


def _timed(
    name: str, summary: str, problem: Problem, goals: Goals, kind: str = "attention"
) -> Case:
    options = {"problem": problem, "goals": goals}
    return Case(name, summary, str(problem.shape), kind, options, problem.device)


def _sized(name: str, summary: str, kind: str, tokens: int, **options: Any) -> Case:
    return Case(name, summary, f"{tokens:,} tokens", kind, {"tokens": tokens, **options})


_DOCUMENTS = (37, 412, 96, 1021, 253, 18, 640, 129, 77, 301, 555, 64, 190, 303)
_SEQUENCES = (1500, 700, 1896)
_CAUSAL = Problem((1, 8, 2048, 64), Causal())
_PADDED = Problem((8, 12, 512, 64), RightPadding((512, 40, 300, 128, 77, 210, 460, 25)))
_PACKED = Problem((1, 8, 4096, 64), Sequences(_DOCUMENTS))
_WINDOW = Problem((1, 8, 4096, 64), Sequences(_SEQUENCES, reach=255))
_WHISPER = Problem((2, 1, 200, 128), RightPadding((200, 160), True), "float", (FORWARD,))
_WIDE = Problem((16, 1, 1024, 1024), Random(0.1), "bool", one_3d_input=True)
_LEFT = LeftPadding((0, 1000, 2000, 3000))
_DECODE = Problem((4, 32, 4096, 128), _LEFT, "bool", (FORWARD,), queries=1, key_heads=8)
RANDOM_SHAPE = (2, 8, 1024, 64)


def _attention_cases() -> Iterator[Case]:
    """Their targets are for float32, on the widest vectors."""
    goals: Goals = {SDPA: (1.25, 1.2), PEAK: (0.75,), SCALING: (0.85, 0.85)}
    yield _timed("dense", "no mask", Problem((1, 8, 2048, 64)), goals)
    yield _timed("dense-128", "no mask", Problem((1, 4, 2048, 128)), {SDPA: (1.1, 1.1)})
    goals = {SDPA: (), SCALING: (0.85, 0.85)}
    yield _timed("one-head", "no mask", Problem((1, 1, 4096, 64)), goals)
    yield _timed("causal", "causal", _CAUSAL, {SDPA: (1.45, 1.4)})
    yield _timed("padded", "key lengths from 25 to 512", _PADDED, {SDPA: (2.7, 2.7)})
    dropped = replace(_PADDED, passes=(BOTH,), dropout=0.1)
    goals = {SDPA: (10,), NO_DROPOUT: (1.25,)}
    yield _timed("padded-dropout", "as padded, with dropout 0.1", dropped, goals)
    goals = {SDPA: (18, 18), SDPA_LOOP: (1.8, 1.8), FLEX: (5,), PEAK: (0.55,)}
    yield _timed("packed", "14 causal documents of 18 to 1021 tokens", _PACKED, goals)
    for kind, cost in (("bool", 1.2), ("float", 1.6)):
        array, goals = replace(_PACKED, spelling=kind), {SDPA: (), STRUCTURED: (cost, cost)}
        yield _timed(f"packed-{kind}", f"as packed, given as a {kind} array", array, goals)
    goals = {SDPA: (18, 18), FLEX: (), PEAK: (0.55,)}
    yield _timed("ragged-window", "3 sequences, window (255, 0)", _WINDOW, goals)
    goals = {SDPA: (1.25,), NO_MASK: (1.05,)}
    yield _timed("whisper", "a float [2, 1, 200, 200] padding mask", _WHISPER, goals)
    for percent, gains in ((1, (10, 8)), (10, (3, 2.5)), (50, ()), (90, ())):
        problem = Problem(RANDOM_SHAPE, Random(percent / 100), "bool")
        goals = {SDPA: gains} if gains else {SDPA: (), NO_MASK: (1.12, 1.12)}
        yield _timed(f"random-{percent}", f"one [L, L] mask, {percent}% visible", problem, goals)
    goals = {SDPA: (3, 2.5), SDPA_4D: (), MEMORY: (6 * MIB,)}
    yield _timed("wide-random", "q = k = v in 3-D, 10% visible", _WIDE, goals)
    yield _timed("decode", "one query, 8 key heads, left padding", _DECODE, {SDPA: (1.5,)})
    tiny = Problem((1, 1, 8, 16), passes=(FORWARD,))
    yield _timed("tiny", "the cost of a call", tiny, {OVERHEAD: (10e-6,)})
    yield _sized("million-plan", "planning windowed documents", "plan", 1_000_000)


def _short_cases() -> Iterator[Case]:
    goals: Goals = {SDPA: (1.3, 1.2)}
    for length, heads, size in ((2, 8, 64), (5, 8, 64), (9, 4, 32), (20, 12, 64)):
        problem = Problem((2048 // length, heads, length, size), memory_order=(0, 2, 1, 3))
        yield _timed(f"short-{length}", "many short sequences", problem, goals)
    swin = Problem((128, 3, 49, 32), spelling="bias")
    yield _timed("swin", "windows of 7 x 7, with a bias for each head", swin, goals)
    for queries in (2, 4, 8):
        problem = Problem((4, 8, 400, 64), passes=(FORWARD,), queries=queries)
        yield _timed(f"draft-{queries}", f"{queries} queries", problem, {SDPA: (1.2,)})


def _derivative_cases() -> Iterator[Case]:
    """Of PyTorch's back ends only math has these, and with more heads it takes gigabytes."""
    goals: Goals = {FIRST_ORDER: (3, 3), SDPA_MATH: ()}
    for name, problem in (("causal", _CAUSAL), ("packed", _PACKED), ("ragged-window", _WINDOW)):
        problem = replace(problem, shape=(1, 2, *problem.shape[2:]))
        summary = f"a JVP and a second derivative, as {name}"
        yield _timed(f"derive-{name}", summary, problem, goals, "derivative")


def _gpu_cases() -> Iterator[Case]:
    """Their targets are for an H100."""

    def case(name: str, summary: str, problem: Problem, goals: Goals) -> Case:
        problem = replace(problem, device="cuda", dtype=problem.dtype or "bfloat16")
        return _timed(f"gpu-{name}", summary, problem, goals)

    goals: Goals = {SDPA: (1,), NO_MASK: (1.15,)}
    summary = "a float [2, 1, 200, 200] padding mask"
    yield case("whisper", summary, replace(_WHISPER, dtype="float16"), goals)
    # A peak of 135 MiB, of which the input and the output take 64 each, and the mask 1.
    wide, goals = replace(_WIDE, dtype="float32"), {SDPA: (1, 1), MEMORY: (6 * MIB,)}
    yield case("wide-random", "q = k = v in 3-D, 10% visible", wide, goals)
    goals = {SDPA_FLASH: (0.9, 0.9), SDPA_CUDNN: ()}
    for size in (64, 128):
        for name, pattern in (("dense", UNMASKED), ("causal", Causal())):
            yield case(f"{name}-{size}", name, Problem((2, 16, 8192, size), pattern), goals)
    plain = replace(_DECODE, pattern=UNMASKED)
    yield case("decode", "one query, 8 key heads", plain, {SDPA: ()})
    yield case("decode-left", "the same with left padding", _DECODE, {SDPA: (1,)})
    goals = {SDPA: (7, 7), FLEX: (1.2, 1.2)}
    for scale in (2, 8):
        for name, lengths, reach in (("packed", _DOCUMENTS, None), ("window", _SEQUENCES, 1023)):
            pattern = Sequences(tuple(scale * length for length in lengths), reach)
            problem, name = Problem((1, 16, 4096 * scale, 128), pattern), f"{name}-{4 * scale}k"
            summary = f"{len(lengths)} causal sequences" + ", window 1024" * bool(reach)
            yield case(name, summary, problem, goals)
            yield case(f"{name}-bool", "as an array", replace(problem, spelling="bool"), goals)


# A model is what differs from its type's default configuration. Its weights are random, which
# changes no time and needs no download.
_GPT2 = {"model_type": "gpt2", "n_layer": 6}
_LLAMA = {"model_type": "llama", "vocab_size": 4096, "max_position_embeddings": 8192}
_LLAMA |= {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_ROBERTA = {"model_type": "roberta", "vocab_size": 50265, "max_position_embeddings": 514}
_MINILM = {"model_type": "bert", "hidden_size": 384, "intermediate_size": 1536}
_MINILM |= {"num_hidden_layers": 6}
_SHALLOW = {"num_hidden_layers": 4}
_FAMILIES: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for name in ("eurobert", "gte", "jina_embeddings_v3", "modernbert", "nomic_bert", "t5")
    },
    "gemma3_text": {"hidden_size": 768, "intermediate_size": 1152, "num_attention_heads": 3}
    | {"num_key_value_heads": 1, "use_bidirectional_attention": True},
    "qwen3": {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    | {"num_key_value_heads": 8},
}
_PUBLISHED = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
}
_TEXTS = (12, 128, 40, 23, 77, 9, 55, 31, 18, 96, 27, 14, 64, 35, 21, 48)


def _training(name: str, what: str, model: object, lengths: list[int], **options: Any) -> Case:
    options |= {"model": model, "lengths": lengths}
    return Case(name, f"a training step of {what}", f"{sum(lengths):,} tokens", "training", options)


def _encoding(name: str, summary: str, model: object, *batches: Any, **options: Any) -> Case:
    size, device = f"{sum(map(sum, batches)):,} tokens", options.get("device", "cpu")
    options |= {"model": model, "batches": batches}
    return Case(name, summary, size, "encoder", options, device)


def _grid(name: str, summary: str, *values: Any) -> Case:
    options = dict(zip(("form", "heads", "tokens", "size", "gain"), values, strict=True))
    return Case(name, summary, " x ".join(map(str, options["tokens"])), "grid", options)


def _encoder_cases() -> Iterator[Case]:
    fours = [sorted(_TEXTS)[first : first + 4] for first in range(0, len(_TEXTS), 4)]
    for name, title, model, one, batch in (
        ("roberta", "roberta-base", _ROBERTA, (1.55, 1.55, 1.1), (3, 1.6, 3)),
        ("minilm", "all-MiniLM-L6-v2", _MINILM, (1.7, 1.7, 1.25), (3, 1.8, 3)),
    ):
        yield _encoding(f"{name}-one", f"{title}, one text", model, [60], targets=one)
        yield _encoding(f"{name}-batch", f"{title}, 16 texts, padded", model, _TEXTS, targets=batch)
        summary = f"{title}, those texts in 4 batches by length"
        yield _encoding(f"{name}-sorted", summary, model, *fours)
        summary = f"{title}, 8 texts, unpadded"
        yield _encoding(f"{name}-full", summary, model, [256] * 8, targets=(1,) * 5)
        summary = f"{title}, a step on the 16 texts"
        yield _encoding(f"{name}-train", summary, model, _TEXTS, targets=(2.2,), trains=True)


def _prefix_cases() -> Iterator[Case]:
    model = _LLAMA | {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 3}
    model |= {"num_attention_heads": 6}
    group, pair = (512, [96, 40, 128, 64, 24, 88, 56, 80]), (384, [100, 64])
    for name, summary, (prompt, completions), trainer in (
        ("prefix-8", "a training step on a prompt's 8 completions", group, None),
        ("prefix-2", "a training step on a prompt's 2 completions", pair, None),
        ("prefix-none", "a training step with nothing to share", (0, [256] * 4), None),
        ("trl-dpo", "a step of TRL's DPOTrainer", pair, "DPO"),
        ("trl-grpo", "a step of TRL's GRPOTrainer, with its sampling", group, "GRPO"),
        ("trl-reward", "a step of TRL's RewardTrainer", pair, "Reward"),
    ):
        options = {"model": model, "prompt": prompt, "completions": completions}
        options |= {"trainer": trainer} if trainer else {}
        size = f"{prompt * len(completions) + sum(completions):,} tokens"
        yield Case(name, summary, size, "trl" if trainer else "prefix", options)
    options = {"model": model, "count": 64, "length": 4096}
    yield Case(
        "prefix-search", "finding the prefixes of 64 rows", "262,144 tokens", "trie", options
    )


_JAX_GOALS = {"ours, PyTorch": (1.1, 1.1), "jax.nn": (10, 10)}
_PARAGRAPHS = [37, 212, 96, 183, 18, 129, 77, 208, 64]
GROUPS = {
    "attention": list(_attention_cases()),
    "short": list(_short_cases()),
    "sweeps": [
        _sized(f"sweep-{seed}", "200 drawn shapes and masks", "sweep", 16_384, seed=seed)
        for seed in (1, 2, 3)
    ],
    "jax": [
        _timed("jax-packed", "as packed, jitted in JAX", _PACKED, _JAX_GOALS, "jax"),
        _timed("jax-window", "as ragged-window, jitted in JAX", _WINDOW, _JAX_GOALS, "jax"),
    ],
    "derivatives": list(_derivative_cases()),
    "training": [
        _training("train-gpt2", "distilgpt2, dropout on", _GPT2, _PARAGRAPHS, target=1.15),
        _training(
            "train-llama", "a Llama with 2 layers of width 256", _LLAMA, [2 * x for x in _DOCUMENTS]
        ),
    ],
    "prefixes": list(_prefix_cases()),
    "encoder": list(_encoder_cases()),
    "grids": [
        _grid("image", "a window of 13 x 13", "grid", 4, (96, 96), 13, 20),
        _grid("video", "a window of 5 x 9 x 9", "grid", 1, (16, 32, 32), (5, 9, 9), 15),
        _grid("blocks", "a random 10% of 64 x 64 blocks", "blocks", 2, (8192,), 64, 8),
        _grid("picks", "causal, 4 blocks of 128 keys a query", "picks", 2, (8192,), 128, 2),
        _grid("relative-bias", "a learned table under a window", "table", 2, (8192,), None, 0),
        _grid("alibi", "ALiBi under a window", "alibi", 2, (8192,), None, 0),
    ],
    "engines": [
        Case(name, f"{model} in int8 and bf16", "11 to 1,344 tokens", "engine", {"model": model})
        for name, model in _PUBLISHED.items()
    ],
    "families": [
        _encoding(
            name,
            "4 layers, 16 texts, padded",
            _SHALLOW | model | {"model_type": name},
            _TEXTS,
            targets=(3,),
        )
        for name, model in _FAMILIES.items()
    ],
    "distributed": [
        _sized("two-ranks", "packed documents on two gloo ranks", "ranks", 32_768),
        _sized("million-ranks", "balance and traffic on 8 and 64 ranks", "placement", 2**20),
    ],
    "gpu": [
        _encoding(
            "roberta-gpu", "roberta-one on a GPU", _ROBERTA, [60], targets=(3,), device="cuda"
        ),
        _encoding("roberta-gpu-16", "roberta-batch on a GPU", _ROBERTA, _TEXTS, device="cuda"),
        *_gpu_cases(),
    ],
}
CASES = {case.name: case for group in GROUPS.values() for case in group}
