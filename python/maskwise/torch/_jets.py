"""Arithmetic on tensors together with their derivatives along some directions.

A jet along n directions is a list of 2**n parts. Part number `part` is the tensor differentiated
once along each direction whose bit is set in it, so the first is the tensor itself, and the last
its mixed derivative along all. None is zero.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

Jet: TypeAlias = list[Tensor | None]
Terms: TypeAlias = Iterator[tuple[Tensor, Tensor]]


def linear(function: Callable[[Tensor], Tensor], jet: Jet) -> Jet:
    return [None if x is None else function(x) for x in jet]


def terms(a: Jet, b: Jet, part: int) -> Terms:
    """The factors in one part of a product: its directions, shared out in every way."""
    for own, x in enumerate(a):
        if own & part == own and x is not None and (y := b[part - own]) is not None:
            yield x, y


def chain_terms(inner: Jet, slope: Jet, part: int) -> Terms:
    """Those of f(inner), where `slope` is f'(inner), of which only earlier parts are read."""
    lowest = part & -part
    return terms([x if own & lowest else None for own, x in enumerate(inner)], slope, part)


def times(factors: Terms, total: Tensor | None = None, sign: int = 1) -> Tensor | None:
    """Adds the elementwise products to `total`, in place."""
    for x, y in factors:
        if total is not None:
            total.addcmul_(x, y, value=sign)
        else:
            total = x * y if sign > 0 else (x * y).neg_()
    return total


def product(factors: Terms) -> Tensor | None:
    """The sum of the products of batches of matrices."""
    total = None
    for x, y in factors:
        total = torch.bmm(x, y) if total is None else total.baddbmm_(x, y)
    return total


def tanh(x: Jet) -> tuple[Jet, Jet]:
    """Returns the slope too."""
    assert x[0] is not None
    first = x[0].tanh()
    y: Jet = [first]
    slope: Jet = [1 - first.square()]
    for part in range(1, len(x)):
        y.append(times(chain_terms(x, slope, part)))
        slope.append(times(terms(y, y, part), sign=-1))
    return y, slope
