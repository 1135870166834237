"""Compares attention without a model, on random inputs of distilgpt2's size."""

from functools import partial

import torch

from .contenders import CONTENDERS
from .errors import DemoError
from .packing import pack
from .report import Readings, print_row, print_times
from .stopwatch import Stopwatch

LAYERS = 6
HEADS = 12
HEAD_SIZE = 64
DROPOUT = 0.1
TOLERANCE = 1e-4  # Outputs are near 1, and float32 rounding moves them by about 1e-6.


def compare_attention(paragraphs: list[str], steps: int, row_tokens: int) -> None:
    torch.manual_seed(0)
    # With no tokenizer, words stand in for tokens.
    rows = pack(([*paragraph.split(), "\n"] for paragraph in paragraphs), row_tokens, steps)
    print_row(rows[0], "words", HEADS, HEAD_SIZE)
    _check_outputs(rows[0])

    print(f"\nTiming {LAYERS} layers of {HEADS} heads, with dropout {DROPOUT}")
    readings: dict[str, list[Readings]] = {name: [] for name in CONTENDERS}
    for step, row in enumerate(rows, 1):
        print(f"  step {step} of {steps}", flush=True)
        q, k, v = _draw_inputs(row)
        for name, contender in CONTENDERS.items():
            stopwatch, attend = Stopwatch(), partial(contender(row), dropout=DROPOUT)
            for _ in range(LAYERS):
                out = stopwatch.run(attend, q, k, v)
                out.backward(torch.randn_like(out))
            readings[name].append(stopwatch.readings())
    print_times(readings)


def _check_outputs(row: list[list[str]]) -> None:
    q, k, v = _draw_inputs(row)
    with torch.no_grad():
        ours, theirs = (contender(row)(q, k, v, dropout=0.0) for contender in CONTENDERS.values())
    difference = float((ours - theirs).abs().max())
    if not difference <= TOLERANCE:
        raise DemoError(f"our output differs from SDPA's by {difference:.1e}.")
    print(f"\nWith dropout off, the output equals SDPA's (largest difference {difference:.0e}).")


def _draw_inputs(row: list[list[str]]) -> list[torch.Tensor]:
    shape = (1, HEADS, sum(map(len, row)), HEAD_SIZE)
    return [torch.randn(shape, requires_grad=True) for _ in "qkv"]
