"""The table of results."""

from dataclasses import dataclass

from .goals import MIB

_LAYOUT = "{:<21}{:<8}{:<18}{:>10}{:>11}{:>10}{:>11} {:<7}{:>11}  {}"

HEADER = _LAYOUT.format(
    "case", "pass", "against", "ours", "theirs", "result", "target", "", "GFLOP/s", "kernel"
)
LEGEND = """\
Times are the best of interleaved runs, and ours include reading the mask. A result is their time
over ours; against "ours, ..." it is the cost: our time over that spelling's. GFLOP/s count visible
pairs only, with their share of the FMA peak."""


@dataclass(frozen=True)
class Figure:
    """A result, and the bound that it should keep to."""

    value: float
    form: str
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


@dataclass(frozen=True)
class Row:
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
        names = (self.case, self.stage, self.against)
        cells = (*names, self.ours, self.theirs, *judgement, self.speed, self.kernel)
        return _LAYOUT.format(*cells).rstrip()


RATIO = "{:.2f}x"
SHARE = "{:.0%}"
MEBIBYTES = "{:.1f} MiB"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def mebibytes(size: int) -> str:
    return MEBIBYTES.format(size / MIB)
