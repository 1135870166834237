"""Drop-in replacements for PyTorch's attention."""

from .._base.frameworks import require

require("maskwise", "torch", "torch")
del require

from ._patch import patch_sdpa
from ._sdpa import scaled_dot_product_attention

__all__ = ["patch_sdpa", "scaled_dot_product_attention"]
