"""Drop-in replacements for PyTorch's attention."""

from .._base.frameworks import require

require("maskwise", "torch", "torch")
del require

from ._flex import flex_attention
from ._patch import patch_sdpa
from ._sdpa import scaled_dot_product_attention
from ._varlen import varlen_attn

__all__ = ["flex_attention", "patch_sdpa", "scaled_dot_product_attention", "varlen_attn"]
