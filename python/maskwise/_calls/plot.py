"""Draws an explanation with matplotlib."""

from os import PathLike

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from .. import _core
from .._base.options import Shape

# For each value of the C++ enumeration Treatment: its colour where hidden, and where visible.
_HIDDEN = ("#ffffff", "#ffffff", "#fbd9a5", "#1f5fa8")
_VISIBLE = ("#ffffff", "#0b7a4b", "#d95f02", "#1f5fa8")
_LEGEND = {
    "skipped": _HIDDEN[0],
    "full tiles": _VISIBLE[3],
    "partial tiles: visible": _VISIBLE[2],
    "partial tiles: hidden": _HIDDEN[2],
    "sparse rows": _VISIBLE[1],
}


def plot(
    title: str, shape: Shape, pictures: "list[_core._Picture]", path: str | PathLike[str] | None
) -> Figure:
    _, _, queries, keys = shape
    size = (max(3.3 * len(pictures), 5.4), 5.6 if len(pictures) < 2 else 4.3)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    figure.suptitle(title, size=11)
    for index, (batch, head, treatment, visible) in enumerate(pictures):
        axes = figure.add_subplot(1, len(pictures), index + 1, xlabel="key")
        extent = (-0.5, keys - 0.5, queries - 0.5, -0.5)
        axes.imshow(paint(treatment, visible), extent=extent, aspect="auto")
        axes.set_box_aspect(min(max(queries / keys, 0.2), 1.5))
        axes.locator_params(integer=True, nbins=5, min_n_ticks=1)
        if index == 0:
            axes.set_ylabel("query")
        if len(pictures) > 1:
            axes.set_title(f"batch row {batch}, head {head}", size=10)
    patches = [Patch(fc=color, ec="gray", label=name) for name, color in _LEGEND.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, fontsize=9, frameon=False)
    if path is not None:
        figure.savefig(path)
    return figure


def paint(treatment: NDArray[np.uint8], visible: NDArray[np.uint8]) -> NDArray[np.float64]:
    # The root keeps a lone visible key in a wide cell from fading out.
    strength = np.sqrt(visible / 255)[..., None]
    hidden, shown = to_rgba_array(_HIDDEN)[treatment], to_rgba_array(_VISIBLE)[treatment]
    colors: NDArray[np.float64] = np.clip(hidden + strength * (shown - hidden), 0, 1)
    return colors
