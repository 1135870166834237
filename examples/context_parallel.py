"""Trains a small Llama on packed rows, each of which is spread over several ranks.

    torchrun --nproc-per-node 2 examples/context_parallel.py
    torchrun --nproc-per-node 4 examples/context_parallel.py --ranks-per-row 2

The second command trains on two rows at a time, with two ranks for each. The text is Python's own
documentation, a byte to a token, so nothing is downloaded.
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

import maskwise as mw
from maskwise.distributed import ContextParallel
from packed_training.packing import pack
from packed_training.text import python_reference_paragraphs

NO_TARGET = -100  # cross_entropy skips it.
Row = list[list[int]]


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float,
    scaling: float,
    context: ContextParallel,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Transformers builds no mask for this name, and hands `context` down from the model's call."""
    out = context.attention(query, key, value, dropout=dropout, scale=scaling)
    return out.transpose(1, 2), None


AttentionInterface.register("context_parallel", attend)


def make_model(attention: str = "context_parallel") -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig.from_dict(sizes | layers, attn_implementation=attention)
    model: torch.nn.Module = LlamaForCausalLM(config)
    return model


def make_rows(tokens: int, count: int) -> list[Row]:
    return pack((list(text.encode()) for text in python_reference_paragraphs()), tokens, count)


def summed_loss(
    model: torch.nn.Module, row: Row, group: dist.ProcessGroup | None, device: torch.device
) -> Tensor:
    """This rank's part of the row's loss."""
    ids = [number for number, document in enumerate(row) for _ in document]
    context = ContextParallel(mw.documents(ids) & mw.causal(), len(ids), group)

    # A token's target may lie on another rank, so targets are shifted before they are sharded.
    whole = (
        [token for document in row for token in document],
        [token for document in row for token in (*document[1:], NO_TARGET)],
        [position for document in row for position in range(len(document))],
    )
    tokens, targets, positions = (context.shard(x, 0).to(device) for x in whole)
    output = model(tokens[None], position_ids=positions[None], use_cache=False, context=context)
    return cross_entropy(output.logits[0], targets, reduction="sum")


def train(
    model: torch.nn.Module, rows: list[Row], ranks_per_row: int, device: torch.device
) -> Iterator[float]:
    """Yields each step's mean loss."""
    ranks = dist.get_world_size()
    group, _ = dist.new_subgroups(ranks_per_row)
    rows_per_step = ranks // ranks_per_row
    model = DistributedDataParallel(model.to(device))  # Over all ranks: each has tokens of its own.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for first in range(0, len(rows), rows_per_step):
        batch = rows[first : first + rows_per_step]
        targets = sum(len(document) - 1 for row in batch for document in row)
        loss = summed_loss(model, batch[dist.get_rank() // ranks_per_row], group, device) / targets
        optimizer.zero_grad()
        (loss * ranks).backward()  # DDP averages the ranks' gradients, and we want their sum.
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        yield total.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Start this with torchrun.")
    parser.add_argument("--tokens", type=int, default=8192, help="in a row (default: 8192)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ranks-per-row", type=int, help="(default: all)")
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with: torchrun --nproc-per-node 2 examples/context_parallel.py")

    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    ranks_per_row = arguments.ranks_per_row or dist.get_world_size()
    rows = make_rows(arguments.tokens, arguments.steps * dist.get_world_size() // ranks_per_row)
    for step, loss in enumerate(train(make_model(), rows, ranks_per_row, device), 1):
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
