"""Runs the library's checks on arrays that hold no values, or before results are allocated."""

from collections.abc import Callable

from .. import _core
from .._base.arrays import (
    Array,
    Inputs,
    describe_blank,
    describe_inputs,
)
from .._base.options import Options, Shape
from .._base.threads import OWN_THREADS
from .._masks import Mask
from .._masks.expression import Node
from .._masks.lowering import lower_stand_in
from .._masks.mask import takes_table

# Broadcast inputs can ask for a result of any size. Unless q or v is empty, it has at most the
# product of their elements. Past this, a call is checked before its results are allocated too.
LARGE = 2**30


def check_inputs(inputs: Inputs, options: Options, mask: object = None) -> None:
    """Reads the shapes and dtypes alone, and of the mask only what it makes of the bias."""
    native = _core.mask((Node("distances", (0,)),), []) if takes_table(mask) else _core.Mask()
    native = getattr(mask, "_native", native)  # A Plan's.
    _core.check(describe_inputs(inputs, describe_blank), options, native)


def check_mask(mask: Mask, shape: Shape, is_at_hand: Callable[[Array], bool]) -> None:
    """Checks all shapes, and the indices that are at hand."""
    native, _held = lower_stand_in(mask, is_at_hand)
    _core.plan(native, shape, OWN_THREADS)
