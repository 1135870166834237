"""Checks that JAX and the handlers are there, and introduces them to each other."""

from .. import _core
from .._base.frameworks import require
from .._masks import Bias, Mask
from .._masks.pytrees import register_pytree

require("maskwise.jax", "jax", "jax")

import jax

if not hasattr(_core, "xla_handlers"):
    raise ImportError(
        "This maskwise was built without jaxlib's headers, and so has no JAX support. Install "
        "jaxlib, then run: pip install --force-reinstall --no-deps --no-cache-dir maskwise"
    )

for _name, _platform, _handler in _core.xla_handlers():
    jax.ffi.register_ffi_target(_name, _handler, _platform)
register_pytree(Mask)
register_pytree(Bias)
