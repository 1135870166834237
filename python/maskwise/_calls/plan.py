"""Plans: a mask's work, done once for one shape."""

from __future__ import annotations

import secrets
import weakref
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.arrays import Array, is_tensor, to_numpy
from .._base.options import Shape, read_layout, scores_shape
from .._base.threads import processor_for
from .._masks import NO_MASK, Bias, Mask, as_mask, dense, lower
from .._masks.expression import has_floats, needs_gradient
from .._masks.mask import with_bias

_by_ticket: dict[int, tuple[_core.Plan, object]] = {}  # Each with the arrays that it points into.


class Plan:
    """A mask compiled by `plan`. It owns its data, and refuses shapes it was not built for."""

    _has_floats = False  # Whether `plan` was given any, which `to_dense` would lose.

    def __init__(self, _native: _core.Plan, _shape: Shape, _held: object = None) -> None:
        self._native = _native
        self._shape = _shape
        # A compiled graph takes this array in the plan's place, and keeps the plan alive by holding
        # it. The number is random, so that a saved graph finds no other plan in another process.
        number = secrets.randbits(63)
        self._ticket: Array = np.array([number], np.int64)
        _by_ticket[number] = _native, _held
        weakref.finalize(self._ticket, _by_ticket.pop, number)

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


def make_plan(mask: Mask | Array | None, q: Array, k: Array, layout: str, like: Array) -> Plan:
    """Predicates get indices of the framework of `like`."""
    code = read_layout(layout)
    q_shape, k_shape = (
        x.shape if is_tensor(x) else to_numpy(x, name).shape for x, name in ((q, "q"), (k, "k"))
    )
    shape = scores_shape(q_shape, k_shape, code)
    if isinstance(mask, Plan):
        check_shape(mask, shape)
        return mask
    if mask is not None:
        mask = as_mask(mask)
        refuse_gradients(mask, "plan")
    native, _held = NO_MASK if mask is None else lower(mask, like)
    made = Plan(_core.plan(native, shape, processor_for(q)), shape)
    made._has_floats = mask is not None and has_floats(mask)
    return made


def check_shape(plan: Plan, shape: Shape) -> None:
    if plan._shape != shape:
        raise ValueError(f"mask is {plan}, but these inputs need a plan for {shape}.")


def find_plan(ticket: Array) -> _core.Plan:
    native, _held = _by_ticket.get(int(ticket[0]), (None, None))
    if native is None:
        raise ValueError(
            "This graph was traced with a Plan that no longer exists, or that another process "
            "made. Keep the Plan alive, or trace with its Mask, which can be saved."
        )
    return native


def lower_argument(mask: Mask | Plan | None, like: Array) -> tuple[_core.Mask | _core.Plan, object]:
    """As `lower`, for anything that an adapter takes as its mask."""
    if mask is None:
        return NO_MASK
    return lower(mask, like) if isinstance(mask, Mask) else (mask._native, None)


def refuse_gradients(mask: Mask, caller: str) -> None:
    if needs_gradient(mask):
        raise ValueError(
            f"{caller}: mask holds a float array that requires a gradient, which a plan's copy "
            "can't pass on. Give it to attention as bias, or detach it."
        )


def read_mask(mask: Mask | Plan | Array | None, bias: Array) -> tuple[Mask | Plan | None, Array]:
    """Returns the mask as adapters take it, and the bias that is left: an array or None."""
    if mask is not None and not isinstance(mask, (Mask, Plan)):
        mask = dense(mask)
    if type(bias) is not Bias:
        return mask, bias
    if isinstance(mask, Plan):
        raise TypeError(
            f"bias is {bias}, which is planned with the mask; expected a Mask, not a Plan."
        )
    return with_bias(mask, bias)
