"""Plans the mask for the whole sequence, on the host, before any call's shape is known."""

from dataclasses import dataclass

from torch import Tensor

from .. import _core
from .._base.arrays import Array
from .._base.options import read_count
from .._calls.plan import Plan, refuse_gradients
from .._masks import Mask, as_mask, map_arrays, window
from .._masks.alone import plan_alone


@dataclass(frozen=True)
class Whole:
    plan: _core.Plan
    length: int
    batch: int
    """The batch rows that the plan tells apart."""
    stated: tuple[int | None, int | None]
    """The batch size and heads that calls must have. None stands for any that the mask allows."""

    def check_call(self, batch: int, heads: int) -> None:
        sizes = zip(("batch size", "head count"), (batch, heads), self.stated, strict=True)
        for name, size, stated in sizes:
            if stated not in (None, size):
                raise ValueError(
                    f"attention: q has {name} {size}, but this ContextParallel was made for "
                    f"{stated}. Make another for these inputs."
                )


def plan_whole(
    mask: Mask | Plan | Array | None, length: int, batch: int | None, heads: int | None
) -> Whole:
    length = read_count(length, "ContextParallel: length")
    if isinstance(mask, Plan):
        planned = mask._shape
        wanted = (batch or planned[0], heads or planned[1], length, length)
        if planned != wanted:
            raise ValueError(f"ContextParallel: mask is {mask}; expected a plan for {wanted}.")
        return Whole(mask._native, length, planned[0], planned[:2])

    mask = window(None, None) if mask is None else as_mask(mask)
    refuse_gradients(mask, "ContextParallel")
    on_host = map_arrays(mask, lambda x: x.cpu() if isinstance(x, Tensor) else x)
    plan, shape = plan_alone(on_host, length, length, batch, heads, "ContextParallel")
    return Whole(plan, length, shape[0], (batch, heads))
