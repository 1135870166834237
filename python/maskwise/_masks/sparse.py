"""Reads PyTorch's sparse tensors and SciPy's sparse matrices as lists of entries."""

import sys

import numpy as np

from .._base.arrays import Array, is_tensor
from .expression import ExpressionT, Node, nodes_with_arrays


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


def with_entries(mask: ExpressionT) -> ExpressionT:
    """Gives each sparse leaf its shape as numbers, and its coordinates and values as arrays."""
    nodes: list[Node] = []
    arrays: list[Array] = []
    for node, own in nodes_with_arrays(mask):
        if node.name == "sparse":
            shape, own = tuple(own[0].shape), _entries(own[0])
            node = Node(node.name, shape, len(own))
        nodes.append(node)
        arrays += own
    return type(mask)(tuple(nodes), tuple(arrays))


def _entries(array: Array) -> tuple[Array, ...]:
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
        return *entries._indices(), entries._values()
    if array.format != "dia":
        entries = array.tocoo()
        return *((entries.row, entries.col) if entries.ndim == 2 else entries.coords), entries.data
    # SciPy's own conversion drops zeros, which in a float mask are visible pairs.
    rows = np.arange(array.data.shape[1]) - array.offsets[:, None]
    columns = np.broadcast_to(np.arange(array.data.shape[1]), rows.shape)
    inside = (rows >= 0) & (rows < array.shape[0]) & (columns < array.shape[1])
    return rows[inside], columns[inside], array.data[inside]
