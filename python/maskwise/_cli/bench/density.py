"""Plots time against the density of a random mask."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .attention_cases import RANDOM_SHAPE
from .goals import AttentionCase, Contender, Pass
from .measure import measure
from .patterns import Random
from .settings import Settings
from .table import duration
from .workload import Workload

PERCENTS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 7, 10, 14, 20, 25, 30, 40, 50, 70, 100)
TITLES = {Pass.FORWARD: "Forward", Pass.BOTH: "Forward and backward"}
COLORS = {Contender.OURS: "tab:blue", Contender.SDPA: "tab:gray"}
MARKERS = {"sparse": "o", "tiled+sparse": "D", "tiled": "s"}


def plot_density(path: Path, settings: Settings, machine: str) -> None:
    milliseconds: dict[Pass, dict[Contender, list[float]]] = {
        which: {contender: [] for contender in COLORS} for which in Pass
    }
    kernels = []
    for percent in PERCENTS:
        case = AttentionCase(f"{percent}%", RANDOM_SHAPE, (), Random(percent / 100), "bool")
        workload = Workload(case, settings.dtype)
        kernels.append(workload.kernel())
        line = f"{case.name:>5}"
        for which in Pass:
            times = measure(workload, which, [Contender.SDPA], settings.seconds)
            for contender, series in milliseconds[which].items():
                series.append(times[contender] * 1e3)
            ours, theirs = duration(times[Contender.OURS]), duration(times[Contender.SDPA])
            line += f"   {which.value} {ours:>9} (SDPA {theirs:>9})"
        print(f"{line}   {kernels[-1]}", flush=True)

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle(f"One random [L, L] mask, (B, H, L, D) = {RANDOM_SHAPE}\n{machine}", size=10)
    for index, which in enumerate(Pass):
        axes = figure.add_subplot(1, 2, index + 1, title=TITLES[which])
        _draw(axes, milliseconds[which], kernels)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def _draw(axes: Axes, milliseconds: dict[Contender, list[float]], kernels: list[str]) -> None:
    axes.loglog(PERCENTS, milliseconds[Contender.SDPA], color=COLORS[Contender.SDPA], label="SDPA")
    ours, color = milliseconds[Contender.OURS], COLORS[Contender.OURS]
    axes.loglog(PERCENTS, ours, color=color)
    for kernel in dict.fromkeys(kernels):
        points = [index for index, name in enumerate(kernels) if name == kernel]
        axes.scatter(
            [PERCENTS[index] for index in points],
            [ours[index] for index in points],
            color=color,
            marker=MARKERS[kernel.split()[-1]],
            label=f"maskwise, {kernel}",
        )
    axes.set(xlabel="Visible pairs", ylabel="Time (ms)")
    axes.xaxis.set_major_formatter("{x:g}%")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(which="both", alpha=0.2)
    axes.legend(loc="center left", fontsize="small")
