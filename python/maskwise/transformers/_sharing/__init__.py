"""Computes once the tokens with which several rows begin."""

from ._switch import share_prefixes, token_counts

__all__ = ["share_prefixes", "token_counts"]
