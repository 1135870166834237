"""One sequence over many ranks of torch.distributed."""

from .._base.frameworks import require

require("maskwise.distributed", "torch", "torch")
del require

from ._context import ContextParallel

__all__ = ["ContextParallel"]
