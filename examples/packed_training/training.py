"""Checks the packed loss, then trains one copy of the model with each attention, in turns."""

from pathlib import Path
from time import perf_counter

import torch
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import logging

from .contenders import CONTENDERS, Attend, Maskwise
from .errors import DemoError
from .model import load_model, packed_losses, separate_losses
from .packing import pack
from .report import Readings, print_row, print_times
from .stopwatch import Stopwatch

LEARNING_RATE = 5e-5
# For any one token's loss. Logits near 100 are rounded to 1e-5 at each of many steps, whereas a
# token that sees another paragraph moves by 0.1 or more.
TOLERANCE = 2e-3


def compare_training(folder: Path, paragraphs: list[str], steps: int, row_tokens: int) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    documents = (tokenizer.encode(paragraph + tokenizer.eos_token) for paragraph in paragraphs)
    rows = pack(documents, row_tokens, steps)
    models = {name: load_model(folder) for name in CONTENDERS}
    config = models["maskwise"].config
    print_row(rows[0], "tokens", config.n_head, config.n_embd // config.n_head)
    _check_loss(models["maskwise"], load_model(folder, attention="eager"), rows[0])

    print(f"\nTraining with dropout {config.attn_pdrop} (each side draws its own), one row a step")
    optimizers = {
        name: torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        for name, model in models.items()
    }
    readings: dict[str, list[Readings]] = {name: [] for name in CONTENDERS}
    for step, row in enumerate(rows, 1):
        print(f"  step {step} of {steps}", end="", flush=True)
        for name, contender in CONTENDERS.items():
            start = perf_counter()
            stopwatch = Stopwatch(contender(row))
            loss = _train_step(models[name], optimizers[name], row, stopwatch)
            seconds = perf_counter() - start
            readings[name].append({**stopwatch.readings(), "whole training step": seconds})
            print(f"   {name}: loss {loss:.3f}, {seconds:.1f} s", end="", flush=True)
        print()
    print_times(readings)


@torch.no_grad()
def _check_loss(model: PreTrainedModel, unchanged: PreTrainedModel, row: list[list[int]]) -> None:
    packed = packed_losses(model.eval(), row, Maskwise(row))
    separate = separate_losses(unchanged.eval(), row)
    print("\nLoss on the first row, with dropout off")
    print(f"  packed, through maskwise   {packed.mean():.5f}")
    print(f"  each paragraph run apart   {separate.mean():.5f}")
    difference = float((packed - separate).abs().max())
    if not difference <= TOLERANCE:
        raise DemoError(f"packing changed a token's loss by {difference:.1e}.")
    print(f"  They are equal (largest difference on any token: {difference:.0e}).", flush=True)


def _train_step(
    model: PreTrainedModel, optimizer: torch.optim.Optimizer, row: list[list[int]], attend: Attend
) -> float:
    loss = packed_losses(model.train(), row, attend).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
