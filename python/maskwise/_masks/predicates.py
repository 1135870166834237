"""Evaluates a user's predicate over a region or a list, with the indices of one framework."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from .._base.arrays import Array, is_tensor

Predicate: TypeAlias = Callable[[Any, Any, Any, Any], Any]


class Evaluator(Protocol):
    def __call__(
        self, predicate: Predicate, indices: Sequence[Array], *, listed: bool = False
    ) -> Array:
        """Takes a NumPy vector of indices for each axis, and answers for all their combinations.

        If `listed`, the vectors are equally long, and the answer has an entry for each place.
        """


USAGE = "such as `lambda b, h, i, j: (j <= i) & (i - j < 8)`"
# What NumPy and PyTorch say when Python asks an array whether it is true.
_BRANCHING = ("truth value of an array", "data-dependent control flow")
# What PyTorch says when NumPy reads a tensor under vmap.
_READS_TENSOR = "Cannot access data pointer"


def evaluator_for(array: Array) -> Evaluator:
    return partial(with_tensors, device=array.device) if is_tensor(array) else with_numpy


def find_evaluator(predicate: Predicate) -> Evaluator:
    """Without inputs to go by, a predicate gets tensors if it works with them."""
    if "torch" not in sys.modules:
        return with_numpy
    try:
        with_tensors(predicate, [np.zeros(1, np.int64)] * 4)
    except Exception:  # If it fails with NumPy too, that error is raised.
        return with_numpy
    return with_tensors


def with_numpy(predicate: Predicate, indices: Sequence[Array], listed: bool = False) -> Array:
    indices = [axis.reshape(1, 1, 1, -1) for axis in indices] if listed else np.ix_(*indices)
    shape = np.broadcast(*indices).shape
    answer = np.asarray(_boolean(_call(predicate, indices)))
    if answer.ndim not in (0, 4) or any(
        size not in (1, wanted) for size, wanted in zip(answer.shape, shape, strict=False)
    ):
        raise ValueError(
            f"predicate: fn returned shape {answer.shape} for indices that broadcast to {shape}. "
            f"Expected one answer for each pair, from elementwise operations {USAGE}; "
            "index tables as table[b, i]."
        )
    return np.broadcast_to(answer, shape)


def with_tensors(
    predicate: Predicate, indices: Sequence[Array], device: Any = "cpu", listed: bool = False
) -> Array:
    """As in FlexAttention, the predicate sees scalars, and `torch.vmap` makes it work on many."""
    torch = sys.modules["torch"]

    def for_one_pair(*pair: Array) -> Array:
        answer = _call(predicate, pair)
        if isinstance(answer, bool | np.bool_):
            return torch.tensor(bool(answer), device="cpu")
        return one_boolean(answer, torch.Tensor)

    mapped = torch.vmap(for_one_pair) if listed else for_one_pair
    for axis in () if listed else reversed(range(4)):
        mapped = torch.vmap(mapped, tuple(0 if other == axis else None for other in range(4)))
    with torch.no_grad(), _gathering(torch)():
        return mapped(*(torch.from_numpy(axis).to(device) for axis in indices))


@cache
def _gathering(torch: Any) -> Any:
    """A mode for ``table[i]``, where PyTorch 2.10 asks a mapped scalar for its one number."""

    def is_integer(index: Any) -> bool:
        return type(index) is int or (
            is_tensor(index) and index.dtype in (torch.int32, torch.int64)
        )

    def run(_mode: Any, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            index = args[1] if type(args[1]) is tuple else args[1:]
            if any(map(is_tensor, index)) and all(map(is_integer, index)):
                return torch.ops.aten.index(args[0], list(map(torch.as_tensor, index)))
        return function(*args, **kwargs or {})

    return type("Gathering", (torch.overrides.TorchFunctionMode,), {"__torch_function__": run})


def _call(predicate: Predicate, indices: Sequence[Array]) -> Any:
    try:
        return predicate(*indices)
    except (ValueError, RuntimeError) as error:
        if _READS_TENSOR in str(error):
            raise TypeError(
                "predicate: fn hands its indices to NumPy, but they are tensors, as the inputs "
                "are. Make the tables that it reads tensors too, with torch.as_tensor()."
            ) from error
        if not any(phrase in str(error) for phrase in _BRANCHING):
            raise
        raise TypeError(
            "predicate: fn branches on its indices, but it gets many at once. In place of if, and, "
            f"or and not, use &, | and ~, {USAGE}."
        ) from error


def one_boolean(answer: Array, kinds: Any) -> Array:
    if np.ndim(_boolean(answer, isinstance(answer, kinds))) > 0:
        raise ValueError(
            f"predicate: fn returned shape {tuple(answer.shape)} for one pair. Expected one "
            f"answer, from elementwise operations {USAGE}."
        )
    return answer


def _boolean(answer: Array, is_usable: bool = True) -> Array:
    if not (is_usable and (hasattr(answer, "dtype") or isinstance(answer, bool))):
        what = "None" if answer is None else f"a {type(answer).__name__}"
    elif (dtype := str(getattr(answer, "dtype", "bool"))) not in ("bool", "torch.bool"):
        what = f"{'a tensor' if is_tensor(answer) else 'an array'} of {dtype}"
    else:
        return answer
    raise TypeError(
        f"predicate: fn returned {what}; expected booleans. Return a comparison, {USAGE}. "
        "Numbers to add to the scores go in bias."
    )
