"""Draws attention cases that nobody has tuned for."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace

from . import patterns
from .cases import Problem

LAYOUTS = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3), "sbhd": (2, 0, 1, 3)}
HEAD_SIZES = (16, 24, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256)
DTYPES = ("float32", "float32", "float32", "bfloat16", "bfloat16", "float16")
KINDS = (
    *("none", "none", "none", "causal", "padding", "left padding", "documents"),
    *("short documents", "ragged window", "window", "sinks", "random", "select"),
)
ANY_QUERY_COUNT = ("none", "padding", "left padding")
# Pairs times the head size. More heads are left out beyond this, to keep the sweep to minutes.
MOST_WORK = 2**30
LONGEST_FLOAT16 = 2048  # SDPA's backward pass would take minutes on some CPUs.


def draw_problems(seed: int, count: int, longest: int) -> Iterator[tuple[Problem, str]]:
    generator = random.Random(seed)
    return (_draw(generator, longest) for _ in range(count))


def _between(generator: random.Random, low: float, high: float) -> int:
    """Each power of two is as likely as the next."""
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def _draw(generator: random.Random, longest: int) -> tuple[Problem, str]:
    kind, dtype = generator.choice(KINDS), generator.choice(DTYPES)
    size = generator.choice(HEAD_SIZES)
    longest = min(longest, LONGEST_FLOAT16) if dtype == "float16" else longest
    keys = queries = _between(generator, 1, longest)
    if kind in ANY_QUERY_COUNT and generator.random() < 0.3:
        queries = _between(generator, 1, keys)
    batch, key_heads = _between(generator, 1, 16), _between(generator, 1, 16)
    group = generator.choice((1, 1, 1, 2, 4, 8))
    while batch * key_heads * group * max(queries, 64) * keys * size > MOST_WORK:
        if batch == key_heads == group == 1:
            break
        batch, key_heads, group = (max(1, count * 2 // 3) for count in (batch, key_heads, group))
    pattern = _draw_pattern(generator, kind, batch, keys)
    spellings = [] if kind in ("none", "causal") else ["bool", "float"]
    if pattern.structure() is not None or kind == "none":
        spellings[:0] = ["structure"] * 4
    spelling, layout = generator.choice(spellings), generator.choice(list(LAYOUTS))
    heads = key_heads * group
    problem = Problem((batch, heads, keys, size), pattern, spelling, queries=queries, dtype=dtype)
    sizes = f"{batch}x{heads}/{key_heads}x{queries}x{keys}x{size}"
    return (
        replace(problem, key_heads=key_heads if group > 1 else None, memory_order=LAYOUTS[layout]),
        f"{sizes} {dtype} {layout} {kind}, {spelling}",
    )


def _draw_pattern(generator: random.Random, kind: str, batch: int, keys: int) -> patterns.Pattern:
    def some(most: int = keys) -> int:
        return _between(generator, 1, min(most, keys))

    def lengths(most: int) -> tuple[int, ...]:
        drawn: list[int] = []
        left = keys
        while left > 0:
            drawn.append(min(some(most), left))
            left -= drawn[-1]
        return tuple(drawn)

    real = (keys, *(generator.randint(1, keys) for _ in range(batch - 1)))
    match kind:
        case "causal":
            return patterns.Causal()
        case "padding":
            return patterns.RightPadding(real)
        case "left padding":
            return patterns.LeftPadding(tuple(keys - length for length in real))
        case "documents":
            return patterns.Sequences(lengths(keys))
        case "short documents":
            return patterns.Sequences(lengths(16))
        case "ragged window":
            return patterns.Sequences(lengths(keys), some())
        case "window":
            return patterns.Band(some(), some())
        case "sinks":
            return patterns.Band(some(), 0, some(64))
        case "random":
            return patterns.Random(_between(generator, 1, 900) / 1000)
        case "select":
            return patterns.Selected(some(128), keys)
    return patterns.UNMASKED
