"""A run's settings, and the table of its results."""

from typing import NamedTuple

MIB = 2**20
RATIO, SHARE, MEBIBYTES = "{:.2f}x", "{:.0%}", "{:.1f} MiB"

_LAYOUT = "{:<21}{:<8}{:<18}{:>10}{:>11}{:>10}{:>11} {:<7}{:>11}  {}"
_TITLES = ("case", "pass", "against", "ours", "theirs", "result", "target", "", "GFLOP/s", "kernel")
HEADER = f"""\
Times are the best of interleaved runs, and ours include reading the mask. A result is their time
over ours; against "ours, ..." it is the cost: our time over that spelling's. GFLOP/s count visible
pairs only, with their share of the FMA peak.

{_LAYOUT.format(*_TITLES)}"""


class Settings(NamedTuple):
    dtype: str
    threads: int
    seconds: float
    """How long to go on timing each pass of each case."""
    flex: bool = False
    held_to_avx2: bool = False

    @property
    def has_full_targets(self) -> bool:
        """Otherwise the one target is to beat SDPA."""
        return self.dtype == "float32" and not self.held_to_avx2


class Figure(NamedTuple):
    """A result, and the bound that it should keep to."""

    value: float
    form: str = RATIO
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return ">=" + self.form.format(self.at_least)
        return "" if self.at_most is None else "<=" + self.form.format(self.at_most)


class Row(NamedTuple):
    case: str
    stage: str
    against: str
    figure: Figure | None
    """None if it can't be measured on this machine."""
    ours: str = ""
    theirs: str = ""
    speed: str = ""
    kernel: str = ""

    def __str__(self) -> str:
        judgement = ("no reading", "", "")
        if figure := self.figure:
            verdict = {True: "met", False: "MISSED", None: ""}[figure.is_met]
            judgement = (figure.form.format(figure.value), figure.target, verdict)
        cells = (*self[:3], self.ours, self.theirs, *judgement, self.speed, self.kernel)
        return _LAYOUT.format(*cells).rstrip()


def race(case: str, stage: str, peer: str, ours: float, theirs: float, target: float | None) -> Row:
    is_cost = peer.startswith("ours")
    figure = (
        Figure(ours / theirs, at_most=target) if is_cost else Figure(theirs / ours, RATIO, target)
    )
    return Row(case, stage, peer, figure, duration(ours), duration(theirs))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def mebibytes(size: int) -> str:
    return MEBIBYTES.format(size / MIB)
