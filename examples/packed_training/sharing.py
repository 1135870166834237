"""Scores several continuations of one passage, as multiple choice and preference training do."""

from itertools import chain, cycle, islice
from pathlib import Path
from time import perf_counter

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from maskwise.transformers import share_prefixes, token_counts

from .errors import DemoError
from .training import TOLERANCE

CHOICES = 6
ROUNDS = 2


def compare_sharing(folder: Path, paragraphs: list[str], row_tokens: int) -> None:
    batch, prompt = _make_batch(folder, paragraphs, row_tokens)
    ours = share_prefixes(AutoModelForCausalLM.from_pretrained(folder))
    theirs = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    print(f"\nOne passage of {prompt} tokens with {CHOICES} continuations, through share_prefixes")
    steps = [[_step(model, batch) for model in (ours, theirs)] for _ in range(ROUNDS)]
    given, computed = (count // ROUNDS for count in token_counts(ours))
    print(f"  {computed:,} of the batch's {given:,} tokens are computed")
    (our_losses, _), (their_losses, _) = steps[0]
    difference = float((our_losses - their_losses).abs().max())
    if not difference <= TOLERANCE:
        raise DemoError(f"sharing changed a token's loss by {difference:.1e}.")
    print(f"  Each token's loss equals SDPA's (largest difference: {difference:.0e}).")
    shared, plain = (min(seconds for _, seconds in side) for side in zip(*steps, strict=True))
    print(f"  Both passes: {shared:.1f} s shared, {plain:.1f} s with SDPA, {plain / shared:.2f}x")


def _make_batch(
    folder: Path, paragraphs: list[str], row_tokens: int
) -> tuple[dict[str, Tensor], int]:
    """The text's start, followed in each row by the start of another paragraph."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.encode(paragraph) for paragraph in paragraphs[:100]]
    passage = list(islice(chain(*texts), max(row_tokens // 4, 1)))
    endings = [text[: max(row_tokens // 32, 1)] for text in islice(cycle(texts[::-1]), CHOICES)]
    rows = [torch.tensor(passage + ending) for ending in endings]
    ids = pad_sequence(rows, batch_first=True, padding_value=-100)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(passage), -100)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": labels}
    return batch, len(passage)


def _step(model: PreTrainedModel, batch: dict[str, Tensor]) -> tuple[Tensor, float]:
    """The loss of each token of the continuations, and the seconds of both passes."""
    model.zero_grad()
    start = perf_counter()
    output = model(**batch, use_cache=False)
    output.loss.backward()
    seconds, targets = perf_counter() - start, batch["labels"][:, 1:]
    logits = output.logits.detach()[:, :-1][targets >= 0]
    return cross_entropy(logits, targets[targets >= 0], reduction="none"), seconds
