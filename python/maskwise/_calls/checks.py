"""Runs the library's checks on arrays that hold no values, or before results are allocated."""

from collections.abc import Callable, Sequence

from .. import _core
from .._base.arrays import Array, Descriptor, describe_blank, describe_inputs, describe_on_host
from .._base.options import Options, Shape
from .._base.threads import OWN_THREADS
from .._masks import Mask
from .._masks.expression import KINDS, nodes_with_arrays
from .._masks.sparse import with_entries

# A call with so many elements is checked before its results are allocated, since broadcast inputs
# can ask for any amount of memory. Beside such a call, checking twice costs nothing.
LARGE = 2**20


def check_inputs(inputs: Sequence[Array | None], options: Options) -> None:
    """Reads the shapes and dtypes of q, k, v, bias and sinks."""
    _core.check(describe_inputs(inputs, describe_blank), options)


def check_mask(mask: Mask, shape: Shape, is_at_hand: Callable[[Array], bool]) -> None:
    """Checks all shapes, and the indices that are at hand. Predicates are not asked."""
    mask = with_entries(mask)
    held: list[Descriptor | _core.Mask | None] = []
    for node, arrays in nodes_with_arrays(mask):
        kind = KINDS[node.name]
        is_read = node.name != "dense" and all(map(is_at_hand, arrays))
        for array in arrays:
            if array is None or callable(array):
                held.append(None if array is None else _core.Mask())
            elif is_read:
                held.append(describe_on_host(array, "mask"))
            else:
                held.append(describe_blank(array, "mask", kind.blank))
    _core.plan(_core.mask(mask._nodes, held), shape, OWN_THREADS)
