"""Plans: a mask's work, done once for one shape."""

from __future__ import annotations

import functools
import secrets
import weakref
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import Array, is_jax, is_tensor, to_numpy
from ._lowering import NO_MASK, Lowered, lower
from ._masks import Mask, as_mask
from ._options import read_layout, row_shape
from ._threads import processor_for

_by_token: dict[int, _core.Plan] = {}


class Plan:
    """A mask compiled by `plan`. It owns its data, and refuses shapes it was not built for."""

    def __init__(self, _native: _core.Plan, _shape: tuple[int, int, int, int]) -> None:
        self._native = _native
        self._shape = _shape
        # A compiled graph takes this array in the plan's place, and keeps the plan alive by holding
        # it. The number is random, so that a saved graph finds no other plan in another process.
        number = secrets.randbits(63)
        self._token: Array = np.array([number], np.int64)
        _by_token[number] = _native
        weakref.finalize(self._token, _by_token.pop, number)

    def to_dense(self) -> NDArray[np.bool_]:
        """Which pairs are visible, as for `Mask.to_dense`."""
        return self._native.to_dense()

    def __repr__(self) -> str:
        return "<Plan for batch {}, {} heads, {} queries, {} keys>".format(*self._shape)

    def __copy__(self) -> Plan:
        return self

    def __deepcopy__(self, memo: object) -> Plan:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Plan can't be pickled. Send its Mask, and plan where that arrives.")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("it is a Plan, which is finished. Combine the masks first, and then plan.")


def plan(mask: Mask | Array | None, q: Array, k: Array, *, layout: str = "bhsd") -> Plan:
    """Does the mask's work once, for reuse across layers and steps.

    Only the shapes of ``q`` and ``k`` are read. The plan serves every call with the same batch
    size, query heads and lengths, whatever its layout, dtype and head size.
    """
    if is_tensor(q):
        import maskwise.torch._attend as adapter

        return adapter.plan(mask, q, k, layout)
    if is_jax(q) or is_jax(k):
        from .jax._plans import plan as plan_arrays

        return plan_arrays(mask, q, k, layout)
    return make_plan(mask, q, k, layout, q)


def make_plan(mask: Mask | Array | None, q: Array, k: Array, layout: str, like: Array) -> Plan:
    """Predicates get indices of the framework of `like`."""
    code = read_layout(layout)
    q_shape, k_shape = (
        x.shape if is_tensor(x) else to_numpy(x, name).shape for x, name in ((q, "q"), (k, "k"))
    )
    shape = (*row_shape(q_shape, code), row_shape(k_shape, code, "k")[2])
    if isinstance(mask, Plan):
        if mask._shape != shape:
            raise ValueError(f"mask is {mask}, but these inputs need a plan for {shape}.")
        return mask
    if mask is not None:
        mask = as_mask(mask)
        _refuse_gradients(mask)
    native, _held = NO_MASK if mask is None else lower(mask, like)
    return Plan(_core.plan(native, shape, processor_for(q)), shape)


def find_plan(token: Array) -> _core.Plan:
    native = _by_token.get(int(token[0]))
    if native is None:
        raise ValueError(
            "This graph was traced with a Plan that no longer exists, or that another process "
            "made. Keep the Plan alive, or trace with its Mask, which can be saved."
        )
    return native


def lower_argument(mask: Mask | Plan | Array | None, like: Array) -> Lowered:
    """Lowers anything that `attention` takes as its mask."""
    if mask is None:
        return NO_MASK
    if isinstance(mask, Mask):
        return lower(mask, like) if mask._arrays else _lower_windows(mask._steps, mask._numbers)
    return (mask._native, None) if isinstance(mask, Plan) else lower(as_mask(mask), like)


@functools.lru_cache(maxsize=64)
def _lower_windows(steps: str, numbers: tuple[int, ...]) -> Lowered:
    """A mask without arrays is a plain value."""
    return lower(Mask(steps, numbers, ()), None)


def _refuse_gradients(mask: Mask) -> None:
    if any(getattr(array, "requires_grad", False) for array in mask._arrays):
        raise ValueError(
            "plan: mask holds a float array that requires a gradient, which a plan's copy can't "
            "pass on. Give it to attention as bias, or detach it."
        )
