"""Drop-in replacements for the attention of JAX and Flax."""

from . import _setup  # noqa: F401  It comes first, to say what is missing.
from ._flax import flax_attention
from ._nn import dot_product_attention

__all__ = ["dot_product_attention", "flax_attention"]
