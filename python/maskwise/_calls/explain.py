"""Says what a call to attention would do, without doing it."""

from __future__ import annotations

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING

from .. import _core
from .._base.arrays import Array, describe_inputs, is_jax
from .._base.options import Shape, read_options, read_seed
from .._base.threads import processor_for
from .._masks import Mask
from .plan import Plan, lower_argument, read_mask

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it to read the mask's structure, and why that kernel runs."""

    kernel: str
    """The device, the instruction set and the path, such as ``"cpu avx2 tiled"``."""
    visible: float
    """The share of all query-key pairs that the mask shows."""
    computed: float
    """The share that the kernels work on."""
    _description: str = field(repr=False)
    _shape: Shape = field(repr=False)
    _pictures: list[_core._Picture] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._description

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draws which pairs are skipped and how the rest are computed; saves to ``path`` if given.

        Where batch rows or heads differ, it draws the first four. It needs matplotlib.
        """
        try:
            from .plot import plot
        except ModuleNotFoundError as error:
            raise ImportError("plot needs matplotlib. Run: pip install 'maskwise[plot]'") from error
        shares = f"{100 * self.visible:.3g}% visible, {100 * self.computed:.3g}% computed"
        return plot(f"{self.kernel}: {shares}", self._shape, self._pictures, path)


def explain(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Plan | Array | None = None,
    *,
    bias: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    layout: str = "bhsd",
    return_lse: bool = False,
) -> Explanation:
    """Takes the arguments of `attention`, and says which kernel would run, on how many pairs."""
    options = read_options(layout, scale, softcap, dropout)
    if seed is not None and not is_jax(seed):
        read_seed(seed)
    mask, bias = read_mask(mask, bias)
    inputs = describe_inputs((q, k, v, bias, sinks))
    native, _held = lower_argument(mask, q)
    return Explanation(*_core.explain(inputs, native, options, processor_for(q)))
