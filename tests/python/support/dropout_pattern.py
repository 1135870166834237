"""The pairs that dropout keeps, recomputed in NumPy from the hash in src/base/dropout.h."""

import numpy as np


def kept_pairs(seed, probability, shape):
    """A bool array of shape [B, H, Lq, Lk]."""
    batch, head, query, key = np.indices(shape, dtype=np.uint64, sparse=True)
    row = _mix(_mix(_mix(_mix(np.array([seed % 2**64], np.uint64)) + batch) + head) + query)
    offset, multiplier = row.astype(np.uint32), (row >> 32).astype(np.uint32) | 1
    pair = (offset ^ _hash_key(key.astype(np.uint32))) * multiplier
    pair = (pair ^ (pair >> 16)) * np.uint32(0x85EBCA6B)
    return pair.view(np.int32) > np.int32(int(probability * 0xFFFFFFFF) - 2**31)


def _mix(x):
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _hash_key(key):
    key = key * np.uint32(0x9E3779B1)
    key = (key ^ (key >> 16)) * np.uint32(0x85EBCA6B)
    key = (key ^ (key >> 13)) * np.uint32(0xC2B2AE35)
    return key ^ (key >> 16)
