"""Draws a run's speed-ups over SDPA."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .cases import CASES
from .goals import Contender, Pass
from .table import Row

BARS = {Pass.FORWARD: ("forward", "#2a6fb0", -0.2), Pass.BOTH: ("and backward", "#e08a1e", 0.2)}


def plot_speedups(path: Path, rows: Sequence[Row], machine: str) -> None:
    ratios = {
        (row.case, row.stage): row.figure.value
        for row in rows
        if row.figure and row.against == Contender.SDPA.value and row.figure.form.endswith("x")
        if row.case in CASES
    }
    names = list(dict.fromkeys(name for name, _ in ratios))
    figure = Figure(figsize=(8.5, 1.3 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for which, (label, colour, shift) in BARS.items():
        places = [index for index, name in enumerate(names) if (name, which.value) in ratios]
        values = [ratios[names[index], which.value] for index in places]
        bars = axes.barh(
            [index + shift for index in places], values, 0.4, color=colour, label=label
        )
        axes.bar_label(bars, fmt="{:.1f}", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), [f"{name}: {CASES[name].summary}" for name in names])
    axes.invert_yaxis()
    axes.set_xlabel("SDPA's time over ours")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.suptitle(machine, fontsize=8)
    figure.savefig(path, dpi=110)
