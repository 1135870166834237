"""What a benchmark case is made of: its inputs, and the goals that it is held to."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, TypeAlias

from .distributed_cases import PlacementCase, RanksCase
from .encoder_cases import EncoderCase
from .patterns import UNMASKED, Pattern
from .training_cases import TrainingCase

MIB = 2**20


class Pass(Enum):
    FORWARD = "forward"
    BOTH = "both"


class Contender(Enum):
    OURS = "maskwise"
    STRUCTURED = "ours, structured"
    UNMASKED = "ours, unmasked"
    NO_DROPOUT = "ours, no dropout"
    SDPA = "SDPA"
    SDPA_4D = "SDPA, 4-D view"
    SDPA_LOOP = "SDPA per document"
    SDPA_FLASH = "SDPA, flash"
    SDPA_CUDNN = "SDPA, cuDNN"
    FLEX = "FlexAttention"


@dataclass(frozen=True)
class Faster:
    """The peer's time over ours is at least this. None shows the ratio, with no target."""

    peer: Contender
    forward: float | None = None
    both: float | None = None


@dataclass(frozen=True)
class Within:
    """Our time over that of another of our spellings is at most this."""

    peer: Contender
    forward: float | None = None
    both: float | None = None


@dataclass(frozen=True)
class Overhead:
    """Forward takes at most this many seconds more than the peer's."""

    peer: Contender
    seconds: float


@dataclass(frozen=True)
class PeakShare:
    """Forward's useful FLOP/s are at least this share of the FMA peak."""

    share: float


@dataclass(frozen=True)
class Scaling:
    """The speed-up over one thread is at least this share of the FMA probe's."""

    share: float


@dataclass(frozen=True)
class ExtraMemory:
    """Forward needs at most this many bytes beyond its inputs, mask and output."""

    size: int


Goal: TypeAlias = Faster | Within | Overhead | PeakShare | Scaling | ExtraMemory


@dataclass(frozen=True)
class AttentionCase:
    name: str
    shape: tuple[int, int, int, int]
    """Batch, heads, keys and head size."""
    goals: tuple[Goal, ...]
    pattern: Pattern = UNMASKED
    spelling: Literal["structure", "bool", "float"] = "structure"
    """How the mask is given to maskwise."""
    passes: tuple[Pass, ...] = (Pass.FORWARD, Pass.BOTH)
    dropout: float = 0.0
    queries: int | None = None
    key_heads: int | None = None
    one_3d_input: bool = False
    """Whether ``q``, ``k`` and ``v`` are one tensor, with no axis for heads."""
    memory_order: tuple[int, ...] = (0, 1, 2, 3)
    """Of the axes, outermost first: (0, 2, 1, 3) is the layout ``bshd``."""
    device: str = "cpu"
    dtype: str | None = None
    """That of its targets, if it takes no other."""
    summary: str = ""


@dataclass(frozen=True)
class PlanCase:
    """Planning alone, for windowed documents."""

    name: str
    tokens: int
    seconds: float
    size: int
    growth: float
    """The most that time and memory may grow from a tenth of the tokens."""
    summary: str = ""


@dataclass(frozen=True)
class SweepCase:
    """Attention cases that are drawn at random."""

    name: str
    seed: int
    count: int
    tokens: int
    """The longest length."""
    summary: str = ""


@dataclass(frozen=True)
class JaxCase:
    """An attention case from JAX."""

    attention: AttentionCase
    within: float
    """The most that our time may be, over ours from PyTorch."""
    faster: float
    """The least that the time of ``jax.nn.dot_product_attention`` over ours may be."""

    @property
    def summary(self) -> str:
        return f"as {self.attention.name}, jitted in JAX"

    @property
    def name(self) -> str:
        return "jax-" + self.attention.name.removeprefix("ragged-")

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.attention.shape


Case: TypeAlias = (
    AttentionCase
    | SweepCase
    | PlanCase
    | JaxCase
    | TrainingCase
    | EncoderCase
    | RanksCase
    | PlacementCase
)
