"""Shows that a random mask with few entries set saves work by itself, and asks maskwise why."""

from functools import partial

import torch

import maskwise as mw
from maskwise.torch import scaled_dot_product_attention as ours
from timing import best_milliseconds

theirs = torch.nn.functional.scaled_dot_product_attention

torch.manual_seed(0)
x = torch.randn(16, 1024, 1024)
print(f"q = k = v of {tuple(x.shape)}, with one random bool mask")

for share in (0.1, 0.9):
    mask = torch.rand(1024, 1024) < share
    print(f"\n--- {share:.0%} of the mask set ---")
    print(mw.explain(x[:, None], x[:, None], x[:, None], mask))  # It takes an axis for heads.
    our_call, their_call = (partial(attend, x, x, x, mask) for attend in (ours, theirs))
    torch.testing.assert_close(our_call(), their_call(), rtol=0, atol=1e-4)
    our_time, their_time = best_milliseconds(our_call, their_call, rounds=3)
    print(f"maskwise {our_time:.0f} ms, PyTorch SDPA {their_time:.0f} ms: ", end="")
    print(f"a speed-up of {their_time / our_time:.2f}x. The outputs agree.")
