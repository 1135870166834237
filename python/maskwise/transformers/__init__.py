"""Attention for Hugging Face Transformers. Importing this registers the name ``"maskwise"``."""

from .._base.frameworks import require

require("maskwise.transformers", "transformers", "torch", "transformers")

from ._collator import PackingCollator
from ._enable import enable, register
from ._fused import fuse, is_fused, last_route, unfuse
from ._sharing import share_prefixes, token_counts

__all__ = [
    "PackingCollator",
    "enable",
    "fuse",
    "is_fused",
    "last_route",
    "share_prefixes",
    "token_counts",
    "unfuse",
]

register()
del register, require
