"""Reads the parts of FlexAttention's BlockMask."""

import sys
from functools import partial
from typing import Any

import numpy as np

from .._base.arrays import Array, is_jax, is_tensor, to_host
from .predicates import Predicate, with_tensors

_MODULE = "torch.nn.attention.flex_attention"  # Importing it takes seconds.


def is_block_mask(value: object) -> bool:
    flex = sys.modules.get(_MODULE)
    return flex is not None and isinstance(value, flex.BlockMask)


def lengths_of(block_mask: Any) -> tuple[int, int] | None:
    """None if it has one block of any size."""
    return None if tuple(block_mask.BLOCK_SIZE) == (2**30, 2**30) else block_mask.shape[-2:]


def listed_blocks(counts: Array, indices: Array) -> Array:
    """For each block of queries, its blocks of keys, and then blanks."""
    places = sys.modules["torch"].arange(indices.shape[-1], device=indices.device)
    return indices.masked_fill(places >= counts[..., None], -1)


def predicate_of(block_mask: Any) -> Predicate | None:
    """None if its partial blocks hide nothing."""
    if block_mask.mask_mod is sys.modules[_MODULE].noop_mask:
        return None
    return partial(_ask, block_mask.mask_mod, block_mask.kv_indices.device)


def _ask(mask_mod: Predicate, device: Any, *indices: Array) -> Array:
    """A mask_mod is PyTorch code for its own device, whatever kind of array the inputs are."""
    if is_tensor(indices[0]):
        return mask_mod(*(axis.to(device) for axis in indices))
    if not is_jax(indices[0]):
        return _ask_with_numpy(mask_mod, device, *indices)

    def ask_on_host(*indices: Array) -> Array:
        indices = np.broadcast_arrays(*indices)
        listed = [axis.astype(np.int64).reshape(1, 1, 1, -1) for axis in indices]
        return _ask_with_numpy(mask_mod, device, *listed).reshape(indices[0].shape)

    jax = sys.modules["jax"]
    answer = jax.ShapeDtypeStruct((), np.bool_)
    return jax.pure_callback(ask_on_host, answer, *indices, vmap_method="expand_dims")


def _ask_with_numpy(mask_mod: Predicate, device: Any, *indices: Array) -> Array:
    listed = indices[0].shape[3] > 1  # In a region, only the keys lie along that axis.
    answers = with_tensors(mask_mod, [axis.ravel() for axis in indices], device, listed)
    return to_host(answers.reshape(1, 1, 1, -1) if listed else answers).numpy()
