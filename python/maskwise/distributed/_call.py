"""The settings of one call to attention, and a piece's view of its operands."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .._base.options import LAYOUTS, Options
from ..torch._native import Inputs
from ._schedule import Piece


@dataclass(frozen=True)
class Call:
    pieces: list[Piece]
    options: Options
    seed: int
    before_backward: Callable[[], None]

    @property
    def axis(self) -> int:
        return token_axis(self.options.layout)

    def by_rows(self, x: Tensor) -> Tensor:
        """A view with the axes `[B, H, L, D]`, of a tensor in the call's layout."""
        layout = LAYOUTS[self.options.layout]
        if layout == "thd":
            return x.transpose(0, 1).unsqueeze(0)
        return x.permute([layout.index(axis) for axis in "bhsd"])

    def operands(
        self, piece: Piece, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> Inputs:
        """`k` and `v` are the piece's. `bias` has two axes or more, and all keys or one."""
        if bias is not None:
            if bias.shape[-1] != 1:
                bias = piece.keys.take(bias, -1)
            if bias.shape[-2] != 1:
                bias = piece.rows.take(bias, -2)
        return piece.rows.take(q, self.axis), k, v, bias, None


def token_axis(layout: int) -> int:
    return LAYOUTS[layout].replace("t", "s").index("s")
