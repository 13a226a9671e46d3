"""The job file's description of a new network."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vitrail.job_keys import Count, Off, Positive, Within

Number = Annotated[float, Within()]
Resolution = Annotated[int, Within(ge=1, le=4096)]


@dataclass(frozen=True)
class ModelSettings:
    """The keys under a pretraining stage's `model`. None leaves a setting as the name has it."""

    name: str | None = None
    width: Count | None = None
    depth: Count | None = None
    heads: Count | None = None
    mlp: Count | None = None
    pool: Literal["token", "mean"] | None = None
    positions: Literal["learned", "sincos"] | None = None
    class_position: bool | None = None
    layer_scale: Annotated[Positive | None, Off] = None
    pre_logits: bool | None = None
    stages: tuple[Count, ...] | None = None
    stem_width: Count | None = None
    factory: str | None = None
    args: dict[str, Any] | None = None
    mean: tuple[Number, Number, Number] | None = None  # of pixels in [0, 1]
    std: tuple[Positive, Positive, Positive] | None = None
