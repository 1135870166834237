"""Runs the library's checks on arrays that hold no values, or before results are allocated."""

from collections.abc import Callable, Sequence
from functools import partial

from .. import _core
from .._base.arrays import Array, describe_blank, describe_inputs, describe_on_host
from .._base.options import Options, Shape
from .._base.threads import OWN_THREADS
from .._masks import Mask
from .._masks.expression import KINDS, Node, fold
from .._masks.lowering import lower_leaf

# A call with so many elements is checked before its results are allocated, since broadcast inputs
# can ask for any amount of memory. Beside such a call, checking twice costs nothing.
LARGE = 2**20


def check_inputs(inputs: Sequence[Array | None], options: Options) -> None:
    """Reads the shapes and dtypes of q, k, v, bias and sinks."""
    _core.check(describe_inputs(inputs, describe_blank), options)


def check_mask(mask: Mask, shape: Shape, is_at_hand: Callable[[Array], bool]) -> None:
    """Checks all shapes, and the indices that are at hand. Predicates are not asked."""
    held: list[object] = []

    def on_leaf(leaf: Node) -> _core.Mask:
        if leaf.name == "predicate":
            return _core.Mask()
        if leaf.name != "dense" and all(map(is_at_hand, leaf.arrays)):
            return lower_leaf(leaf, describe_on_host, held, None)
        return lower_leaf(leaf, partial(describe_blank, entry=KINDS[leaf.name].blank), held, None)

    _core.plan(fold(mask, on_leaf), shape, OWN_THREADS)
