"""Mask expressions. They only record their arguments: what they mean is the C++ planner's job."""

from .expression import arrays_of, map_arrays
from .leaves import (
    alibi,
    causal,
    documents,
    neighborhood,
    padding,
    predicate,
    prefix,
    ragged,
    relative_bias,
    select,
    tree,
    window,
)
from .lowering import NO_MASK, lower
from .mask import Bias, Mask, as_mask, dense
