"""One sequence over many ranks of torch.distributed."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("maskwise.distributed needs PyTorch. Run: pip install 'maskwise[torch]'")

from ._context import ContextParallel

__all__ = ["ContextParallel"]
