"""Draws what the kernels do with several masks, into a folder: docs/images has the result."""

import sys
from pathlib import Path

import numpy as np

import maskwise as mw

rng = np.random.default_rng(0)
MASKS = {
    "causal": mw.causal(),
    "window": mw.window(100, 100),
    "prefix": mw.causal() | mw.prefix(300),
    "padding": mw.padding([700], [700]),
    "documents": mw.documents(np.arange(1024) // 128 % 3),
    "ragged": mw.ragged([0, 300, 340, 760, 1024]) & mw.causal(),
    "sinks": mw.window(127, 0) | (mw.prefix(32) & mw.causal()),
    "tree": mw.tree([255 if i in (512, 768) else i - 1 for i in range(1024)]),
    "grid": mw.neighborhood((16, 64), (5, 17)),
    "blocks": mw.dense(rng.random((16, 16)) < 0.3, block_size=64),
    "selected": mw.window(48, 48) | mw.select(rng.integers(0, 1024, (1024, 2))),
    "predicate": mw.predicate(lambda b, h, i, j: (i // 64 + j // 64) % 4 == 0),
}

folder = Path(sys.argv[1] if sys.argv[1:] else ".")
x = np.zeros((1, 1, 1024, 64), np.float32)
for name, mask in MASKS.items():
    explanation = mw.explain(x, x, x, mask)
    explanation.plot(folder / f"{name}.png")
    print(f"{mask}\n{explanation}\n")
