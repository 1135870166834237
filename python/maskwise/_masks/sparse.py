"""Reads PyTorch's sparse tensors and SciPy's sparse matrices as lists of entries."""

import sys
from collections.abc import Sequence

import numpy as np

from .._base.arrays import Array, is_tensor
from .expression import Node


def is_sparse(value: object) -> bool:
    if is_tensor(value):
        torch = sys.modules["torch"]
        return getattr(value, "layout", None) in (
            torch.sparse_coo,
            torch.sparse_csr,
            torch.sparse_csc,
            torch.sparse_bsr,
            torch.sparse_bsc,
        )
    scipy_sparse = sys.modules.get("scipy.sparse")
    return scipy_sparse is not None and bool(scipy_sparse.issparse(value))


def with_entries(node: Node) -> Node:
    """Gives a sparse leaf its shape as numbers, and its coordinates and values as arrays."""
    if node.name != "sparse":
        return node
    (array,) = node.arrays
    if is_tensor(array):
        if array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                "mask is a sparse tensor that requires a gradient, which maskwise doesn't compute "
                "for sparse tensors. Detach it, or pass a dense one as bias."
            )
        if array.dense_dim() > 0:
            raise ValueError(
                f"mask is a sparse tensor with {array.dense_dim()} dense axes; expected none. "
                "Make it with .to_sparse()."
            )
        entries = array.detach().to_sparse_coo()
        coordinates, values = entries._indices(), entries._values()
    else:
        coordinates, values = _scipy_entries(array)
    return Node(node.name, tuple(array.shape), (*coordinates, values))


def _scipy_entries(matrix: Array) -> tuple[Sequence[Array], Array]:
    if matrix.format != "dia":
        entries = matrix.tocoo()
        return (entries.row, entries.col) if entries.ndim == 2 else entries.coords, entries.data
    # Its own conversion drops zeros, which in a float mask are visible pairs.
    rows = np.arange(matrix.data.shape[1]) - matrix.offsets[:, None]
    columns = np.broadcast_to(np.arange(matrix.data.shape[1]), rows.shape)
    inside = (rows >= 0) & (rows < matrix.shape[0]) & (columns < matrix.shape[1])
    return (rows[inside], columns[inside]), matrix.data[inside]
