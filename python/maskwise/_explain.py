"""Says what a call to attention would do, without doing it."""

from dataclasses import dataclass
from typing import Any

from . import _core
from ._arrays import Array, describe, describe_optional
from ._masks import Mask
from ._options import read_options
from ._plan import Plan, lower_argument
from ._threads import threads_for


@dataclass(frozen=True)
class Explanation:
    """What `explain` found."""

    kernel: str
    """The device, the instruction set and the path, such as ``"cpu avx2 tiled"``."""
    visible: float
    """The share of all query-key pairs that the mask shows."""
    computed: float
    """The share that the kernels work on."""


def explain(
    q: Array, k: Array, v: Array, mask: Mask | Plan | Array | None = None, **options: Any
) -> Explanation:
    """Takes the arguments of `attention`, and says which kernel would run, on how many pairs."""
    inputs = (
        describe(q, "q"),
        describe(k, "k"),
        describe(v, "v"),
        describe_optional(options.get("bias"), "bias"),
        describe_optional(options.get("sinks"), "sinks"),
    )
    plain = read_options(
        options.get("layout", "bhsd"),
        options.get("scale"),
        options.get("softcap"),
        options.get("dropout", 0.0),
    )
    native, _held = lower_argument(mask)
    found = _core.explain(inputs, native, plain, threads_for(q))
    return Explanation(found.kernel, found.visible, found.computed)
