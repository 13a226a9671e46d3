"""The job file's description of a new network."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vitrail.job_keys import After, Before, Count, Off, Positive, Within
from vitrail.pipeline.decoding.crop import as_resolution

Number = Annotated[float, Within()]
_Side = Annotated[int, Within(ge=1, le=4096)]
_BothSides = Before(lambda value: value if isinstance(value, list | tuple) else [value, value])
ResolutionSetting = Annotated[tuple[_Side, _Side], _BothSides, After(as_resolution)]  # a square stays one number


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
