"""The fused, padding-free encoder."""

from ._switch import fuse, is_fused, last_route, unfuse

__all__ = ["fuse", "is_fused", "last_route", "unfuse"]
