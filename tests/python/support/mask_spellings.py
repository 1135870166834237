"""The ways to write one mask down. Each takes a bool array of 2 or 4 axes, and returns a Spec."""

from functools import partial

import numpy as np
import torch

from mask_specs import Dense, Predicate, Select, Sparse


def as_indices(shown):
    """Each row's keys in no order, among blanks, and some of them twice."""
    keys = np.where(shown, np.arange(shown.shape[-1]), -1)
    keys = np.sort(keys)[..., keys.shape[-1] - shown.sum(-1).max(initial=0) :]
    return Select(
        np.random.default_rng(0).permuted(np.concatenate([keys, keys[..., ::3]], -1), axis=-1)
    )


def as_predicate(shown):
    return Predicate(partial(_look_up, shown))  # Unlike a closure, it can be sent to a rank.


def _look_up(shown, *indices):
    table = torch.tensor(shown) if torch.is_tensor(indices[-1]) else shown
    own = indices[4 - shown.ndim :]
    return table[tuple(index % size for index, size in zip(own, shown.shape, strict=True))]


def as_sparse(shown):
    return Sparse(shown, torch.tensor(shown).to_sparse())


def as_sparse_zeros(shown):
    """Floats: every stored entry is a bias of 0."""
    where = torch.tensor(shown).nonzero().T
    matrix = torch.sparse_coo_tensor(
        where, torch.zeros(where.shape[1]), shown.shape, check_invariants=True
    )
    return Sparse(np.where(shown, 0, -np.inf), matrix)


def as_floats(hidden):
    def spell(shown):
        """A row made only of one finite value would hide nothing, so it holds -inf."""
        fill = np.where(shown.any(-1, keepdims=True), hidden, -np.inf)
        return Dense(np.where(shown, 0, fill).astype(np.float32))

    return spell


ARRAYS = {
    "bool": Dense,
    "integer": lambda shown: Dense(shown.astype(np.int64)),
    "-inf": as_floats(-np.inf),
    "finfo.min": as_floats(np.finfo(np.float32).min),
    "-1e9": as_floats(-1e9),
    "-1e4": as_floats(-1e4),
}
SPELLINGS = ARRAYS | {
    "indices": as_indices,
    "sparse": as_sparse,
    "sparse floats": as_sparse_zeros,
    "predicate": as_predicate,
}
