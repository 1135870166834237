"""Draws a run's speed-ups over SDPA, and time against the density of a random mask."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .cases import BOTH, CASES, FORWARD, OURS, RANDOM_SHAPE, SDPA, Problem
from .patterns import Random
from .table import Row, Settings, duration
from .timing import fastest
from .workload import Workload

BARS = {FORWARD: ("forward", "#2a6fb0", -0.2), BOTH: ("and backward", "#e08a1e", 0.2)}
PERCENTS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 7, 10, 14, 20, 25, 30, 40, 50, 70, 100)
TITLES = {FORWARD: "Forward", BOTH: "Forward and backward"}
MARKERS = {"sparse": "o", "tiled+sparse": "D", "tiled": "s"}


def plot_speedups(path: Path, rows: Sequence[Row], machine: str) -> None:
    ratios = {
        (row.case, row.stage): row.figure.value
        for row in rows
        if row.figure and row.against == SDPA and row.figure.form.endswith("x")
        if row.case in CASES
    }
    names = list(dict.fromkeys(name for name, _ in ratios))
    figure = Figure(figsize=(8.5, 1.3 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for which, (label, colour, shift) in BARS.items():
        places = [index for index, name in enumerate(names) if (name, which) in ratios]
        values = [ratios[names[index], which] for index in places]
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


def plot_density(path: Path, settings: Settings, machine: str) -> None:
    readings: dict[str, list[dict[str, float]]] = {which: [] for which in TITLES}
    kernels = []
    for percent in PERCENTS:
        problem = Problem(RANDOM_SHAPE, Random(percent / 100), "bool")
        workload = Workload(f"{percent}%", problem, settings.dtype)
        kernels.append(workload.kernel())
        line = f"{workload.name:>5}"
        for which, series in readings.items():
            series.append(times := fastest(workload.timers(which, [SDPA]), settings.seconds))
            line += f"   {which} {duration(times[OURS]):>9} (SDPA {duration(times[SDPA]):>9})"
        print(f"{line}   {kernels[-1]}", flush=True)

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle(f"One random [L, L] mask, (B, H, L, D) = {RANDOM_SHAPE}\n{machine}", size=10)
    for axes, (which, series) in zip(figure.subplots(1, 2), readings.items(), strict=True):
        ours, theirs = ([times[x] * 1e3 for times in series] for x in (OURS, SDPA))
        axes.loglog(PERCENTS, theirs, color="tab:gray", label="SDPA")
        axes.loglog(PERCENTS, ours, color="tab:blue")
        for kernel in dict.fromkeys(kernels):
            points = [(PERCENTS[n], ours[n]) for n, name in enumerate(kernels) if name == kernel]
            style = {"marker": MARKERS[kernel.split()[-1]], "label": f"maskwise, {kernel}"}
            axes.scatter(*zip(*points, strict=True), color="tab:blue", **style)
        axes.set(title=TITLES[which], xlabel="Visible pairs", ylabel="Time (ms)")
        axes.xaxis.set_major_formatter("{x:g}%")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(which="both", alpha=0.2)
        axes.legend(loc="center left", fontsize="small")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")
