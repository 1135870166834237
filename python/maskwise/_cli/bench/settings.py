"""The choices that hold for a whole run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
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
