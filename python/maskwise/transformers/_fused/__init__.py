"""The fused, padding-free encoder."""

from ._switch import fuse, unfuse

__all__ = ["fuse", "unfuse"]
