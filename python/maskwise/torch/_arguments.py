"""Checks that the drop-ins share."""

from torch import Tensor


def check_tensors(axes: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a PyTorch tensor.")
        if tensor.dim() != axes:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {axes} axes.")


def check_heads(query: Tensor, key: Tensor, enable_gqa: bool) -> None:
    """They lie along the second axis."""
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(
            f"query has {query.shape[1]} heads and key {key.shape[1]}; expected as many. For "
            "grouped heads, pass enable_gqa=True."
        )
