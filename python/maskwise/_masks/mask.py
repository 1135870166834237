"""The values that users hold: a Mask, which an array is too, and a Bias."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from .._base.arrays import Array, as_traceable, is_jax, is_plain_tensor, is_tensor, to_numpy
from .._base.options import Sizes, read_sizes
from .alone import plan_alone
from .block_masks import is_block_mask, lengths_of, listed_blocks, predicate_of
from .expression import DENSE, Expression, Node, has_floats, names_in
from .sparse import is_sparse

_AND, _OR, _NOT = Node("&"), Node("|"), Node("~")
_TENSOR_OPERATORS = {
    **dict.fromkeys(("__and__", "__rand__", "and_", "bitwise_and"), _AND),
    **dict.fromkeys(("__or__", "__ror__", "or_", "bitwise_or"), _OR),
}


class Bias(Expression):
    """A formula that is added to the scores. It goes in ``bias``, where an array would."""

    __slots__ = ()


class Mask(Expression):
    """Says which keys each query sees. Combine masks with ``&``, ``|`` and ``~``.

    A mask refers to the arrays it was given, and reads them anew in every call.
    """

    __slots__ = ()
    __module__ = "maskwise._masks"  # As in 0.1.0's pickles, for torch.load's list of safe names.
    __array_ufunc__ = None  # Makes `array & mask` come here.

    def to_dense(
        self,
        query_length: int,
        key_length: int,
        *,
        batch: int | None = None,
        heads: int | None = None,
    ) -> NDArray[np.bool_]:
        """Which pairs are visible, as ``[B, H, Lq, Lk]`` with size 1 where B or H doesn't matter.

        ``batch`` and ``heads`` are needed only for a `predicate` that reads ``b`` or ``h``.
        """
        return plan_alone(self, query_length, key_length, batch, heads, "to_dense")[0].to_dense()

    def __and__(self, other: Mask | Array) -> Mask:
        return _join(self, as_mask(other), _AND)

    def __rand__(self, other: Array) -> Mask:
        return _join(as_mask(other), self, _AND)

    def __or__(self, other: Mask | Array) -> Mask:
        return _join(self, as_mask(other), _OR)

    def __ror__(self, other: Array) -> Mask:
        return _join(as_mask(other), self, _OR)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """torch.compile comes here for ``mask & tensor``, and never to the methods above."""
        symbol = _TENSOR_OPERATORS.get(function.__name__)
        if symbol is None or kwargs:
            return NotImplemented
        return _join(as_mask(args[0]), as_mask(args[1]), symbol)

    def __invert__(self) -> Mask:
        nodes = self._nodes
        return Mask(nodes[:-1] if nodes[-1].name == "~" else (*nodes, _NOT), self._arrays)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Mask has no truth value. Combine masks with &, | and ~, not and/or/not.")


def dense(array: Array, block_size: Sizes = 1) -> Mask:
    """A mask given pair by pair, in an array that broadcasts to ``[B, H, Lq, Lk]``.

    Bool and integer entries show a pair unless they are zero. Float entries are added to the
    scores, and hide a pair where they are ``-inf``, or lie 8,192 or more below the largest entry
    among the row's otherwise visible keys.

    In a sparse tensor of PyTorch or a sparse matrix of SciPy, entries that are not stored are
    hidden, and the stored ones are read as above.

    With ``block_size``, which is one number or those of queries and keys, each bool or integer
    entry stands for a block. The last blocks may be short.

    FlexAttention's ``BlockMask`` shows its full blocks, and in its partial ones what its
    ``mask_mod`` does.
    """
    if type(block_size) is not int or block_size != 1:
        if is_block_mask(array):
            raise TypeError("block_size is given beside a BlockMask, which has its own.")
        return in_blocks(dense(array), block_size)
    if is_plain_tensor(array):
        return Mask(DENSE, (array,))
    if is_block_mask(array):
        return _from_block_mask(array)
    if type(array).__name__ == "CausalBias":  # A tensor whose entries mean nothing.
        raise TypeError("mask is PyTorch's CausalBias; expected causal(), with its alignment.")
    if is_sparse(array):
        return Mask((Node("sparse", (), 1),), (array,))
    array = as_traceable(array)
    if not (is_tensor(array) or is_jax(array)):
        converted = to_numpy(array, "mask")
        if converted.dtype.kind in "OUS":
            advice = " Wrap a function in predicate()." if callable(array) else ""
            kind = type(array).__name__
            raise TypeError(f"mask is a {kind}; expected a Mask or an array.{advice}")
        array = converted
    return Mask(DENSE, (array,))


def _from_block_mask(given: Any) -> Mask:
    def blocks(counts: Array, indices: Array) -> Mask:
        listed = Mask((Node("select", (), 1),), (listed_blocks(counts, indices),))
        return in_blocks(listed, given.BLOCK_SIZE)

    mask = blocks(given.kv_num_blocks, given.kv_indices)
    if (predicate := predicate_of(given)) is not None:
        mask &= Mask((Node("predicate", (), 1),), (predicate,))
    if given.full_kv_indices is not None:
        mask |= blocks(given.full_kv_num_blocks, given.full_kv_indices)
    # This one entry hides nothing, and has the planner refuse other lengths.
    return mask & dense(given.kv_indices.new_ones((), dtype=bool).expand(lengths_of(given) or ()))


def as_mask(value: Mask | Array) -> Mask:
    return value if isinstance(value, Mask) else dense(value)


def in_blocks(mask: Mask, block_size: Sizes) -> Mask:
    """Takes one leaf."""
    sizes, name = read_sizes(block_size, 2, "block_size"), mask._nodes[0].name
    if sizes == (1, 1):
        return mask
    if name == "sparse" or has_floats(mask):
        kind = "sparse" if name == "sparse" else f"of dtype {mask._arrays[0].dtype}"
        raise TypeError(f"mask is {kind}; with a block_size, expected a plain array of booleans.")
    return Mask((Node(f"{name}_blocks", sizes, 1),), mask._arrays)


def with_bias(mask: Mask | None, bias: Bias) -> tuple[Mask, Array]:
    """The library plans a formula with the mask, in whose sequences it counts positions.

    A table takes the place of the bias array, and so gets a gradient as that does.
    """
    formula, table = Mask(bias._nodes, bias._arrays), None
    if bias._nodes[0].name == "relative_bias":
        formula = Mask((Node("distances", bias._nodes[0].numbers),), ())
        table = bias._arrays[0][..., None, :]
    return formula if mask is None else _join(mask, formula, _AND), table


def takes_table(mask: object) -> bool:
    """Whether the bias array beside it is a table by distance, ``[..., 1, 2R + 1]``."""
    return isinstance(mask, Mask) and "distances" in names_in(mask)


def _join(a: Expression, b: Expression, operator: Node) -> Mask:
    return Mask(a._nodes + b._nodes + (operator,), a._arrays + b._arrays)
