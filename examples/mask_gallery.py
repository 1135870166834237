"""Draws what the kernels do with several masks, into a folder: docs/images has the result."""

import sys
from pathlib import Path

import numpy as np

import maskwise as mw

LENGTH = 1024

generator = np.random.default_rng(0)
MASKS = {
    "documents": mw.ragged([0, 300, 340, 760, LENGTH]) & mw.causal(),
    "sinks": mw.window(127, 0) | (mw.prefix(32) & mw.causal()),
    "prefix": mw.causal() | mw.prefix(300),
    "selected": mw.window(48, 48) | mw.select(generator.integers(0, LENGTH, (LENGTH, 2))),
}

folder = Path(sys.argv[1] if sys.argv[1:] else ".")
x = np.zeros((1, 1, LENGTH, 64), np.float32)
for name, mask in MASKS.items():
    explanation = mw.explain(x, x, x, mask)
    explanation.plot(folder / f"{name}.png")
    print(f"{mask}\n{explanation}\n")
