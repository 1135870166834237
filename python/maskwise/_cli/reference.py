"""Attention and its gradients in plain float64 math, as the answer that kernels must match."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


def attention_with_gradients(
    q: Floats, k: Floats, v: Floats, upstream: Floats, visible: NDArray[np.bool_]
) -> list[Floats]:
    """The output, and then the gradients of ``q``, ``k`` and ``v``."""
    scale = q.shape[-1] ** -0.5
    scores = q @ k.swapaxes(-1, -2) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * visible
    totals = weights.sum(-1, keepdims=True)
    weights /= np.where(totals > 0, totals, 1)
    out = weights @ v
    row_terms = (upstream * out).sum(-1, keepdims=True)
    score_gradients = weights * (upstream @ v.swapaxes(-1, -2) - row_terms) * scale
    return [
        out,
        score_gradients @ k,
        score_gradients.swapaxes(-1, -2) @ q,
        weights.swapaxes(-1, -2) @ upstream,
    ]
