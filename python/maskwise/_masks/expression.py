"""The nodes of an expression, and all that can be done with them without naming a leaf."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse, islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .. import _pickles
from .._base.arrays import Array
from .pytrees import register_pytree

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
    is_read_by_host: bool = False
    """The CPU reads its arrays wherever they lie, which a CUDA graph can't replay."""


OPERATORS = ("&", "|", "~")
KINDS = dict.fromkeys(OPERATORS, Kind())  # leaves.py adds the leaves.


class Node(NamedTuple):
    """A leaf or an operator."""

    name: str
    numbers: tuple[int, ...] = ()
    arity: int = 0
    """How many of the expression's arrays are this node's."""


Nodes: TypeAlias = tuple[Node, ...]
Arrays: TypeAlias = tuple[Array, ...]

DENSE = (Node("dense", (), 1),)  # What an array means where a mask is expected.


class Expression:
    """Frozen nodes, which compilers take as constants, and their arrays, which they may trace.

    Each operator follows its operands, so that nothing recurses, however deep the expression is.
    An array that is left out is None.
    """

    __slots__ = ("_arrays", "_nodes")
    _nodes: Nodes
    _arrays: Arrays

    def __init__(self, *parts: Any) -> None:
        """Takes those two, or a flat code, as 0.1.0's pickles give ``maskwise._masks.Mask``."""
        self._nodes, self._arrays = parts if len(parts) == 2 else _read_flat(*parts)
        register_pytree(type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.reduce(type(self).__name__, *write_flat(self))

    def __repr__(self) -> str:
        def text(leaf: Node, _arrays: Arrays) -> str:
            own = KINDS[leaf.name].text
            return f"{leaf.name}(...)" if own is None else own(*leaf.numbers)

        whole = fold(self, text, lambda sign, a, b=None: f"({a} {sign} {b})" if b else sign + a)
        return whole[1:-1] if whole.startswith("(") else whole


def write_flat(expression: Expression) -> tuple[str, tuple[int, ...], Arrays]:
    """The flat code that operators, XLA and pickles take: all names, all numbers and all arrays."""
    numbers = tuple([number for node in expression._nodes for number in node.numbers])
    return " ".join([node.name for node in expression._nodes]), numbers, expression._arrays


def _read_flat(steps: str, numbers: Sequence[int], arrays: Sequence[Array]) -> tuple[Nodes, Arrays]:
    nodes, rest = [], iter(numbers)
    for name in steps.split():
        if name not in KINDS:
            raise ValueError(f"mask holds a {name!r}, which only a later maskwise knows.")
        kind = KINDS[name]
        nodes.append(Node(name, tuple(islice(rest, kind.numbers)), len(kind.arrays)))
    return tuple(nodes), tuple(arrays)


def nodes_with_arrays(expression: Expression) -> Iterator[tuple[Node, Arrays]]:
    rest = iter(expression._arrays)
    return ((node, tuple(islice(rest, node.arity))) for node in expression._nodes)


def fold(
    expression: Expression, on_leaf: Callable[[Node, Arrays], Result], join: Callable[..., Result]
) -> Result:
    """Visits the leaves from left to right. `join` gets an operator, and its operands' results."""
    stack: list[Result] = []
    for node, arrays in nodes_with_arrays(expression):
        if node.name in OPERATORS:
            count = 1 if node.name == "~" else 2
            stack[-count:] = [join(node.name, *stack[-count:])]
        else:
            stack.append(on_leaf(node, arrays))
    return stack[0]


def arrays_of(expression: Expression) -> Arrays:
    return expression._arrays


def axes_of(expression: Expression) -> list[str]:
    """For each of its arrays."""
    return [KINDS[node.name].axes for node in expression._nodes for _ in range(node.arity)]


def names_in(expression: Expression) -> set[str]:
    return {node.name for node in expression._nodes}


def is_same(expression: Expression, without_arrays: Expression) -> bool:
    return expression._nodes == without_arrays._nodes


def is_opaque(expression: Expression) -> bool:
    return any(KINDS[node.name].is_opaque for node in expression._nodes)


def is_read_by_host(steps: str) -> bool:
    """Takes the names of a flat code."""
    return any(name in KINDS and KINDS[name].is_read_by_host for name in steps.split())


def has_floats(expression: Expression) -> bool:
    """Whether it may add to the scores, as well as hide them."""
    return any("float" in str(getattr(array, "dtype", "")) for array in expression._arrays)


def needs_gradient(expression: Expression) -> bool:
    for array in expression._arrays:
        if array is not None and getattr(array, "requires_grad", False):
            return True
    return False


def with_arrays(expression: ExpressionT, arrays: Iterable[Array]) -> ExpressionT:
    return type(expression)(expression._nodes, tuple(arrays))


def map_arrays(expression: ExpressionT, change: Callable[[Array], Array]) -> ExpressionT:
    return with_arrays(expression, [None if x is None else change(x) for x in expression._arrays])


def split_biases(
    mask: ExpressionT, is_learned: Callable[[Array], bool], refusal: str
) -> tuple[ExpressionT | None, Arrays]:
    """Returns the mask without its learned arrays, and those.

    A float array that ``&`` joins to the whole means what a bias does, and so can get a gradient.
    One under another operator is an error, whose text is `refusal` with that operator put in.
    """

    def on_leaf(leaf: Node, arrays: Arrays) -> tuple[Nodes, Arrays]:
        learned = tuple(filter(is_learned, arrays))
        if learned and leaf.name == "alibi":
            raise ValueError(
                "alibi: slopes requires a gradient, but gets none. Detach it, or learn the table "
                "of a relative_bias."
            )
        if learned and "distances" in names_in(mask):
            raise ValueError(
                "mask holds a float array that requires a gradient, which beside relative_bias "
                "only the table can get. Detach it, or add both up in one bias array."
            )
        if learned and leaf.name != "dense":
            raise ValueError(
                f"mask holds a {leaf.name} array that requires a gradient, which only a strided "
                "array can get. Pass its to_dense(), or detach it."
            )
        return () if learned else (leaf,), learned

    def join(sign: str, *operands: tuple[Nodes, Arrays]) -> tuple[Nodes, Arrays]:
        kept, learned = (sum(parts, ()) for parts in zip(*operands, strict=True))
        if learned and sign != "&":
            raise ValueError(refusal.format(sign))
        return (*kept, Node(sign)) if all(nodes for nodes, _ in operands) else kept, learned

    rest, learned = fold(mask, on_leaf, join)
    return type(mask)(rest, tuple(filterfalse(is_learned, mask._arrays))) if rest else None, learned
