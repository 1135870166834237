"""Trains a small Flax language model on packed sequences with a sliding window, twice.

One run uses maskwise and the other Flax's unfused attention. Both start from the same weights and
see the same batches, each packed differently, so their losses have to agree.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax import Array

import maskwise as mw
from maskwise.jax import flax_attention

SYMBOLS = 32
WIDTH = 64
REACH = 31  # A token sees itself and this many before it.
SHORTEST, LONGEST = 16, 256
TOLERANCE = 1e-3

MakeMask = Callable[[Array], Any]


def structured_mask(ids: Array) -> mw.Mask:
    return mw.documents(ids) & mw.window(REACH, 0)


def array_mask(ids: Array) -> Array:
    same_sequence = ids[:, None, :, None] == ids[:, None, None, :]
    return jnp.triu(jnp.tril(same_sequence), -REACH)


class Model(nn.Module):
    attention_fn: Callable[..., Array]

    @nn.compact
    def __call__(self, tokens: Array, mask: Any) -> Array:
        x = nn.Embed(SYMBOLS, WIDTH)(tokens)
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(4, attention_fn=self.attention_fn)
            x += attention(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(SYMBOLS)(nn.LayerNorm()(x))


def packed_batch(step: int, length: int) -> tuple[Array, Array]:
    """Each sequence draws on three symbols of its own, which only attention can find out."""
    generator = np.random.default_rng(step)
    ends = np.cumsum(generator.integers(SHORTEST, LONGEST, length // SHORTEST + 1))
    ids = np.searchsorted(ends, np.arange(length), side="right")
    alphabets = generator.integers(0, SYMBOLS, (len(ends), 3))
    tokens = alphabets[ids, generator.integers(0, 3, length)]
    return jnp.asarray(tokens[None]), jnp.asarray(ids[None])


def train(model: Model, make_mask: MakeMask, steps: int, length: int) -> tuple[list[float], float]:
    """Returns each step's loss, and the median seconds of a step."""
    optimizer = optax.adam(3e-3)

    def loss_of(weights: Any, tokens: Array, ids: Array) -> Array:
        logits: Any = model.apply(weights, tokens, make_mask(ids))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return jnp.mean(losses, where=ids[:, :-1] == ids[:, 1:])

    @jax.jit  # The ids are traced, so this compiles once for all packings.
    def update(weights: Any, state: Any, tokens: Array, ids: Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, ids)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state, loss

    weights = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 1), int), None)
    state = optimizer.init(weights)
    losses, seconds = [], []
    for step in range(steps):
        batch = packed_batch(step, length)
        start = time.perf_counter()
        weights, state, loss = update(weights, state, *batch)
        losses.append(float(loss))
        seconds.append(time.perf_counter() - start)
    return losses, float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=2048, help="tokens in a packed row")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.length < SHORTEST:
        parser.error(f"expected 1 step or more, and a length of {SHORTEST} or more")
    sizes = arguments.steps, arguments.length
    ours, our_time = train(Model(flax_attention), structured_mask, *sizes)
    theirs, their_time = train(Model(nn.dot_product_attention), array_mask, *sizes)

    print(f"{'step':>6}{'maskwise':>12}{'unfused':>12}")
    for step in np.unique(np.linspace(0, arguments.steps - 1, 7, dtype=int)):
        print(f"{step + 1:>6}{ours[step]:>12.5f}{theirs[step]:>12.5f}")
    print(f"{'ms':>6}{1e3 * our_time:>12.1f}{1e3 * their_time:>12.1f}  (median of a step)")
    gap = np.abs(np.subtract(ours, theirs)).max()
    if not gap <= TOLERANCE:
        raise SystemExit(f"The losses differ by {gap:.1e}; expected at most {TOLERANCE}.")
    print(f"\nThe losses agree to {gap:.1e}.")


if __name__ == "__main__":
    main()
