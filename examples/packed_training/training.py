"""Checks the packed loss, then trains one copy of the model with each attention, in turns."""

from pathlib import Path
from time import perf_counter

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

from maskwise.transformers import PackingCollator

from .errors import DemoError
from .packing import pack
from .report import Readings, print_row, print_times
from .stopwatch import timing_attention

IMPLEMENTATIONS = {"maskwise": "maskwise", "PyTorch SDPA": "sdpa"}
LEARNING_RATE = 5e-5
# For any one token's loss. Logits near 100 are rounded to 1e-5 at each of many steps, whereas a
# token that sees another paragraph moves by 0.1 or more.
TOLERANCE = 2e-3

Batch = dict[str, Tensor]


def compare_training(folder: Path, paragraphs: list[str], steps: int, row_tokens: int) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    documents = (tokenizer.encode(paragraph + tokenizer.eos_token) for paragraph in paragraphs)
    rows = pack(documents, row_tokens, steps)
    collator = PackingCollator(tokenizer, row_tokens)
    batches = [collator([{"input_ids": document} for document in row]) for row in rows]
    models = {
        name: AutoModelForCausalLM.from_pretrained(folder, attn_implementation=implementation)
        for name, implementation in IMPLEMENTATIONS.items()
    }
    config = models["maskwise"].config
    print_row(rows[0], "tokens", config.n_head, config.n_embd // config.n_head)
    _check_loss(models["maskwise"], models["PyTorch SDPA"], batches[0], rows[0])

    print(f"\nTraining with dropout {config.attn_pdrop} (each side draws its own), one row a step")
    optimizers = {
        name: torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        for name, model in models.items()
    }
    readings: dict[str, list[Readings]] = {name: [] for name in models}
    for step, batch in enumerate(batches, 1):
        print(f"  step {step} of {steps}", end="", flush=True)
        for name, model in models.items():
            start = perf_counter()
            with timing_attention(IMPLEMENTATIONS[name]) as stopwatch:
                loss = _train_step(model, optimizers[name], batch)
            seconds = perf_counter() - start
            readings[name].append({**stopwatch.readings(), "whole training step": seconds})
            print(f"   {name}: loss {loss:.3f}, {seconds:.1f} s", end="", flush=True)
        print()
    print_times(readings)


def _train_step(model: PreTrainedModel, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    # SDPA keeps the paragraphs apart only without a cache. maskwise does either way.
    loss: Tensor = model.train()(**batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def _check_loss(
    model: PreTrainedModel, unchanged: PreTrainedModel, batch: Batch, row: list[list[int]]
) -> None:
    packed = _token_losses(model, **batch)
    tokens = (torch.tensor([document]) for document in row)
    separate = torch.cat([_token_losses(unchanged, input_ids=x, labels=x) for x in tokens])
    print("\nLoss on the first row, with dropout off")
    print(f"  packed, through maskwise   {packed.mean():.5f}")
    print(f"  each paragraph run apart   {separate.mean():.5f}")
    difference = float((packed - separate).abs().max())
    if not difference <= TOLERANCE:
        raise DemoError(f"packing changed a token's loss by {difference:.1e}.")
    print(f"  They are equal (largest difference on any token: {difference:.0e}).", flush=True)


def _token_losses(model: PreTrainedModel, labels: Tensor, **inputs: Tensor) -> Tensor:
    targets = labels[0, 1:]
    logits = model.eval()(**inputs).logits[0, :-1]
    return cross_entropy(logits, targets, reduction="none")[targets >= 0]
