"""What is done to a batch on the device. Settings only, so that reading a job does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vitrail.job_keys import DERIVED, Before, Off, Positive, Share, Within, keys
from vitrail.pipeline.decoding.crop import Crop

TRANSFORM = "transform"  # marks a key that, when it is on, is given to `apply` in the module of its name


@dataclass(frozen=True)
class RandAugment:
    ops: Annotated[int, Within(ge=0, le=16)] = 2
    magnitude: Annotated[float, Within(ge=0, le=30)] = 10  # as in big_vision and timm: 10 turns by 30 degrees


@dataclass(frozen=True)
class Augmentation:
    """Transforms are done in this order. The defaults are evaluation's: normalise only."""

    seed: Annotated[int, DERIVED] = 0
    crop: Annotated[Literal["inception", "none"], Before(lambda value: value or "none")] = "inception"  # by the decoder
    crop_area: tuple[Share, Share] | None = None  # this and the next are the stage's to choose, if they are None
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] | None = None
    repeats: Annotated[int, Within(ge=1, le=64)] = 1  # by the sampler
    flip: Annotated[bool, TRANSFORM] = False
    three_augment: Annotated[bool, TRANSFORM] = False
    randaugment: Annotated[RandAugment | None, Off, Before(lambda on: {} if on is True else on), TRANSFORM] = None
    color_jitter: Annotated[Positive | None, Off, TRANSFORM] = None
    erasing: Annotated[Share | None, Off, TRANSFORM] = None
    cutmix: Annotated[Positive | None, Off, TRANSFORM] = None
    mixup: Annotated[Positive | None, Off, TRANSFORM] = None
    mean: Annotated[tuple[float, float, float], DERIVED] = (0.5, 0.5, 0.5)
    std: Annotated[tuple[float, float, float], DERIVED] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.crop_area and not 0 < self.crop_area[0] <= self.crop_area[1]:
            raise ValueError(f"crop_area is {list(self.crop_area)}: it needs 0 < least <= most")
        if self.crop == "none" and self.crop_area not in (None, Crop.area):
            raise ValueError("crop_area sizes a random crop, and `crop: none` takes none. Remove one of the two")

    @property
    def is_random(self) -> bool:
        """Whether any transform is on. The crop is not one of them."""
        transforms = (getattr(self, field.name) for _, field, marks in keys(self) if TRANSFORM in marks)
        return any(transforms)

    def identity(self) -> dict[str, Any]:
        """Return the keys that every identity holds. The others join it when they are on."""
        randaugment = vars(self.randaugment or RandAugment(0, 0))
        return {"crop": self.crop, "flip": self.flip, "randaugment": randaugment, "mixup": self.mixup or 0}


TRAINING_AUGMENTATION = Augmentation(flip=True)  # a stage's, where its job gives none
