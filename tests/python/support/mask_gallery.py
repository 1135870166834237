"""One mask of every kind, for the same scores. Each hides some keys from every query."""

import numpy as np

from mask_specs import (
    Blocks,
    Causal,
    Dense,
    Documents,
    Neighborhood,
    Padding,
    Predicate,
    Prefix,
    Ragged,
    Select,
    Tree,
    Window,
)
from mask_spellings import as_sparse

SHAPE = (2, 2, 70, 130)  # B, H, Lq, Lk

_rng = np.random.default_rng(0)
_i, _j = np.indices(SHAPE[2:], sparse=True)


def _random(density):
    return (_rng.random(SHAPE[2:]) < density) & (_i % 9 != 4) & (_j % 11 != 5)


def _floats(shown, hidden, values=0.0):
    return np.where(shown, values, hidden).astype(np.float32)


_holes = _rng.random((2, 1, 1, 130)) < 0.8
_scattered = Documents(_rng.integers(-1, 3, (2, 70)), _rng.integers(-1, 4, (2, 130)))
_parents = np.where(_j[0] % 7 == 3, _j[0] // 2, _j[0] - 1)

GALLERY = {
    "causal": Causal(),
    "window": Window(5, 3, "bottom_right"),
    "prefix": Prefix([7, 0]),
    "padding": Padding([101, 3], [70, 41]),
    "documents": Documents(np.repeat([0, -1, 1], [30, 5, 35]), np.repeat([0, -1, 1], [50, 9, 71])),
    "scattered documents": _scattered,
    "causal scattered documents": _scattered & Causal(),
    "ragged": Ragged([0, 20, 20, 65], [0, 60, 70, 128], [17, 0, 45], [55, 10, 50]),
    "window in a tree": Tree(_parents) & (Window(9, 0) | Prefix(2)),
    "sink tokens": Window(9, 0) | (Prefix(4) & Causal()),
    "negation": ~Window(None, 3),
    "key holes": Dense(_holes),
    "key holes in a window": Dense(_holes) & Window(20, 20),
    "dense bool": Dense(_random(0.8)),
    "sparse bool": Dense(_random(0.02)),
    "both densities": Dense(_random(np.where(_i < 32, 0.8, 0.02))),
    "indices": Select(np.where(_i % 9 != 4, _rng.integers(-9, 60, (70, 6)) * 2, -1)),
    "sparse tensor": as_sparse(_random(0.1)),
    "predicate": Predicate(lambda b, h, i, j: ((i + j) % 3 == 0) & (i != 9) & (j < 120)),
    "integers": Dense(_random(0.5).astype(np.int32)),
    "-inf": Dense(_floats(_random(0.7), -np.inf)),
    "-1e4": Dense(_floats(_holes, -1e4)),
    "finfo.min": Dense(_floats(_holes, np.finfo(np.float32).min)),
    "bias with holes": Dense(_floats(_random(0.7), -np.inf, _rng.standard_normal(SHAPE[2:]))),
    "neighborhood": Neighborhood((3, 4, 5), (2, 2, 3), (1, 2, 1), start=4),
    "blocks": Blocks(Dense((_rng.random((2, 9, 26)) < 0.4) & (np.arange(26) != 3)), (8, 5)),
    "listed blocks": Blocks(Select(_rng.integers(-1, 9, (70, 3))), (1, 16)),
}

PATHS = ("tiled", "sparse", "tiled+sparse")


def mask_for_path(path, shape):
    """Far from where the kernels break even: a row sees nine keys in ten, or two far apart.

    Lk should be even and in the hundreds, and Lq a multiple of 32, so that each kind of row fills
    whole strips.
    """
    rng, (queries, keys) = np.random.default_rng(0), shape[2:]
    crowded = rng.random(shape) < 0.9
    lonely = (np.arange(keys) - rng.integers(0, keys, (*shape[:3], 1))) % (keys // 2) == 0
    crowded_rows = {"tiled": queries, "sparse": 0, "tiled+sparse": queries // 2}[path]
    return Dense(np.where(np.arange(queries)[:, None] < crowded_rows, crowded, lonely))
