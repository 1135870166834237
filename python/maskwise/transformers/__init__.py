"""Attention for Hugging Face Transformers. Importing this registers the name ``"maskwise"``."""

from . import _requirements  # noqa: F401  # First, so that its message is the one shown.
from ._collator import PackingCollator
from ._enable import enable, register
from ._fused import fuse, unfuse

__all__ = ["PackingCollator", "enable", "fuse", "unfuse"]

register()
del register
