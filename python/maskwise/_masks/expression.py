"""The nodes of an expression, and all that can be done with them without naming a leaf."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .._base.arrays import Array

Result = TypeVar("Result")
ExpressionT = TypeVar("ExpressionT", bound="Expression")


class Kind(NamedTuple):
    """A row in the table of leaves. Stored flat codes rely on its counts, which never change."""

    arrays: tuple[str, ...] = ()
    """What errors call them."""
    axes: str = ""
    """What each array broadcasts to: ``b`` is the batch, ``h`` the heads, ``.`` another axis."""
    numbers: int = 0
    text: Callable[..., str] | None = None
    """Gives its ``repr`` from its numbers, if they say more than its name."""
    is_opaque: bool = False
    """It holds an object in place of an array. Only the CPU plans it, and no graph can hold it."""
    blank: int = 0
    """0 or -1: an entry that is valid everywhere, and so can stand in for unknown ones."""


KINDS: dict[str, Kind] = {}  # leaves.py fills it in.

OPERATORS: dict[str, Callable[..., Any]] = {
    "&": operator.and_,
    "|": operator.or_,
    "~": operator.invert,
}


class Node(NamedTuple):
    """A leaf with its arguments, or an operator."""

    name: str
    numbers: tuple[int, ...] = ()
    arrays: tuple[Array, ...] = ()


Nodes: TypeAlias = tuple[Node, ...]
"""Each operator follows its operands. So nothing recurses, however deep the expression is."""


class Expression:
    __slots__ = ("_nodes",)

    def __init__(self, _nodes: Nodes) -> None:
        self._nodes = _nodes

    def __repr__(self) -> str:
        def text(leaf: Node) -> str:
            own = KINDS[leaf.name].text
            return f"{leaf.name}(...)" if own is None else own(*leaf.numbers)

        whole = fold(
            self, text, {"&": "({} & {})".format, "|": "({} | {})".format, "~": "~{}".format}
        )
        return whole[1:-1] if whole.startswith("(") else whole


def fold(
    expression: Expression,
    on_leaf: Callable[[Node], Result],
    operators: Mapping[str, Callable[..., Result]] = OPERATORS,
) -> Result:
    """Visits the leaves from left to right, and joins their results."""
    stack: list[Result] = []
    for node in expression._nodes:
        if node.name not in operators:
            stack.append(on_leaf(node))
        elif node.name == "~":
            stack[-1] = operators["~"](stack[-1])
        else:
            second = stack.pop()
            stack[-1] = operators[node.name](stack[-1], second)
    return stack[0]


def arrays_of(expression: Expression) -> tuple[Array | None, ...]:
    """From left to right, with None for each that is left out."""
    nodes = expression._nodes
    return nodes[0].arrays if len(nodes) == 1 else tuple([x for node in nodes for x in node.arrays])


def axes_of(expression: Expression) -> list[str]:
    """For each of its arrays."""
    return [KINDS[node.name].axes for node in expression._nodes for _ in node.arrays]


def names_in(expression: Expression) -> set[str]:
    return {node.name for node in expression._nodes}


def is_opaque(expression: Expression) -> bool:
    return any(KINDS[x.name].is_opaque for x in expression._nodes if x.name in KINDS)


def is_same(expression: Expression, without_arrays: Expression) -> bool:
    return expression._nodes == without_arrays._nodes


def needs_gradient(expression: Expression) -> bool:
    return any(getattr(array, "requires_grad", False) for array in arrays_of(expression))


def map_nodes(expression: ExpressionT, change: Callable[[Node], Node]) -> ExpressionT:
    return type(expression)(tuple(map(change, expression._nodes)))


def with_arrays(expression: ExpressionT, arrays: Iterable[Array | None]) -> ExpressionT:
    """The same expression over other arrays, in the order of `arrays_of`."""
    rest = iter(arrays)
    return map_nodes(expression, lambda x: Node(x.name, x.numbers, _take(rest, len(x.arrays))))


def map_arrays(expression: ExpressionT, change: Callable[[Array], Array]) -> ExpressionT:
    return with_arrays(
        expression, [None if x is None else change(x) for x in arrays_of(expression)]
    )


def split_biases(
    mask: ExpressionT, is_learned: Callable[[Array], bool], refusal: str
) -> tuple[ExpressionT | None, list[Array]]:
    """Returns the mask without its learned arrays, and those.

    A float array that ``&`` joins to the whole means what a bias does, and so can get a gradient.
    One under another operator is an error, whose text is `refusal` with that operator put in.
    """

    def on_leaf(leaf: Node) -> tuple[Nodes, list[Array]]:
        learned = list(filter(is_learned, leaf.arrays))
        if learned and leaf.name != "dense":
            raise ValueError(
                f"mask holds a {leaf.name} array that requires a gradient, which only a strided "
                "array can get. Pass its to_dense(), or detach it."
            )
        return () if learned else (leaf,), learned

    def join(symbol: str, *operands: tuple[Nodes, list[Array]]) -> tuple[Nodes, list[Array]]:
        learned = [array for _, found in operands for array in found]
        if learned and symbol != "&":
            raise ValueError(refusal.format(symbol))
        kept: Nodes = sum((nodes for nodes, _ in operands), ())
        return (*kept, Node(symbol)) if all(nodes for nodes, _ in operands) else kept, learned

    rest, learned = fold(mask, on_leaf, {symbol: partial(join, symbol) for symbol in OPERATORS})
    return type(mask)(rest) if rest else None, learned


def write_flat(expression: Expression) -> tuple[str, tuple[int, ...], tuple[Array | None, ...]]:
    """The flat code that operators, XLA and pickles take: all names, all numbers and all arrays."""
    nodes = expression._nodes
    numbers = tuple([number for node in nodes for number in node.numbers])
    return " ".join([node.name for node in nodes]), numbers, arrays_of(expression)


def read_flat(steps: str, numbers: Sequence[int], arrays: Sequence[Array | None]) -> Nodes:
    own_numbers, own_arrays = iter(numbers), iter(arrays)
    nodes = []
    for name in steps.split():
        kind = Kind() if name in OPERATORS else KINDS.get(name)
        if kind is None:
            raise ValueError(f"mask holds a {name!r}, which only a later maskwise knows.")
        nodes.append(
            Node(name, _take(own_numbers, kind.numbers), _take(own_arrays, len(kind.arrays)))
        )
    return tuple(nodes)


def _take(values: Iterator[Result], count: int) -> tuple[Result, ...]:
    return tuple([next(values) for _ in range(count)])
