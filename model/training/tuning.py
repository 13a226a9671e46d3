"""Which parts of trained weights a stage goes on training. Plain values, which need no torch."""

from dataclasses import dataclass
from typing import Annotated

from vitrail.job_keys import Count, Off, Positive, Within, short_for


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters: a layer gives Wx + (alpha / rank) BAx, and only A and B are trained."""

    rank: Annotated[int, Within(ge=1, le=4096)]
    alpha: Positive | None = None  # None: the rank

    @property
    def scale(self) -> float:
        """The factor on BA."""
        return (self.alpha or self.rank) / self.rank


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The keys of a training stage that say which parts of its weights learn. The head always does."""

    lora: Annotated[Lora | None, short_for("rank"), Off] = None
    train_blocks: Annotated[Count | None, Off] = None  # the last so many, and what follows them
    train_batch_norm: bool = False  # whether its running statistics follow the new data

    @property
    def freezes(self) -> bool:
        """Whether some of the weights stay as they were loaded."""
        return bool(self.lora or self.train_blocks)
