"""Shows what a float -inf padding mask costs at Whisper's size, here and in PyTorch's SDPA."""

from functools import partial

import torch

from maskwise.torch import scaled_dot_product_attention as ours
from timing import best_milliseconds

theirs = torch.nn.functional.scaled_dot_product_attention

torch.manual_seed(0)
q, k, v = torch.randn(3, 2, 1, 200, 128)
padding = torch.zeros(2, 1, 200, 200)
padding[1, :, :, 160:] = -torch.inf  # The second clip has only 160 frames.

print(f"q, k, v of {tuple(q.shape)}, with a float mask of {tuple(padding.shape)}\n")
print(f"{'':<10}{'maskwise':>12}{'PyTorch SDPA':>15}{'speed-up':>11}")
for name, mask in (("unmasked", None), ("masked", padding)):
    our_call, their_call = (partial(attend, q, k, v, mask) for attend in (ours, theirs))
    torch.testing.assert_close(our_call(), their_call())
    our_time, their_time = best_milliseconds(our_call, their_call, rounds=500)
    print(f"{name:<10}{our_time:>9.3f} ms{their_time:>12.3f} ms{their_time / our_time:>10.2f}x")
print("\nThe outputs agree.")
