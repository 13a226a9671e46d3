"""What is done to a batch on the device. Settings only, so that reading a job does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vitrail.job_keys import DERIVED, Amount, Before, Off, Positive, Share, Within, keys
from vitrail.pipeline.decoding.crop import Crop

TRANSFORM = "transform"  # marks a key that, when it is on, is given to `apply` in the module of its name


@dataclass(frozen=True)
class RandAugment:
    """How many operations each image gets, and how strong they are."""

    ops: Annotated[int, Within(ge=0, le=16)] = 2
    magnitude: Annotated[float, Within(ge=0, le=30)] = 10  # as in big_vision and timm: 10 turns by 30 degrees


@dataclass(frozen=True)
class ColorJitter:
    """torchvision's amounts. The first three are factors within 1 +- so much, and `hue` is a share of the circle."""

    brightness: Amount = 0
    contrast: Amount = 0
    saturation: Amount = 0
    hue: Annotated[float, Within(ge=0, le=0.5)] = 0
    chance: Share = 1  # that an image is changed at all

    def __bool__(self) -> bool:
        return bool(self.chance and (self.brightness or self.contrast or self.saturation or self.hue))

    @staticmethod
    def expand(given: Any) -> Any:
        """A bare number is short for the first three amounts."""
        if isinstance(given, dict | None):
            return given
        return dict.fromkeys(("brightness", "contrast", "saturation"), _zero_if_off(given))

    def identity(self) -> Any:
        """Return its shortest form in a job file."""
        return self.brightness if self == ColorJitter(*3 * [self.brightness]) else vars(self)


@dataclass(frozen=True)
class Blur:
    """A Gaussian blur of some of the images."""

    chance: Share = 0.5
    sigma: tuple[Positive, Positive] = (0.1, 2.0)  # the least and the most, in pixels

    def __bool__(self) -> bool:
        return bool(self.chance)

    @staticmethod
    def expand(given: Any) -> Any:
        """A bare number is short for the chance."""
        return given if isinstance(given, dict | None) else {"chance": _zero_if_off(given)}


def _zero_if_off(value: Any) -> Any:
    return 0 if value is False or value in ("off", "none") else value


@dataclass(frozen=True)
class Augmentation:
    """Transforms are done in this order. The defaults are evaluation's: normalise only.

    `color_jitter`, `grey`, `blur` and `solarise` are None where an objective may choose them, and 0 where they are off.
    """

    seed: Annotated[int, DERIVED] = 0
    crop: Annotated[Literal["inception", "none"], Before(lambda value: value or "none")] = "inception"  # by the decoder
    crop_area: tuple[Share, Share] | None = None  # this and the next are the stage's to choose, if they are None
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] | None = None
    repeats: Annotated[int, Within(ge=1, le=64)] = 1  # by the sampler
    flip: Annotated[bool | None, TRANSFORM] = False  # None in a job that leaves it to the objective
    three_augment: Annotated[bool, TRANSFORM] = False
    randaugment: Annotated[RandAugment | None, Off, Before(lambda on: {} if on is True else on), TRANSFORM] = None
    color_jitter: Annotated[ColorJitter | None, Before(ColorJitter.expand), TRANSFORM] = None
    grey: Annotated[Share | None, Before(_zero_if_off), TRANSFORM] = None
    blur: Annotated[Blur | None, Before(Blur.expand), TRANSFORM] = None
    solarise: Annotated[Share | None, Before(_zero_if_off), TRANSFORM] = None
    erasing: Annotated[Share | None, Off, TRANSFORM] = None
    cutmix: Annotated[Positive | None, Off, TRANSFORM] = None
    mixup: Annotated[Positive | None, Off, TRANSFORM] = None
    mean: Annotated[tuple[float, float, float], DERIVED] = (0.5, 0.5, 0.5)
    std: Annotated[tuple[float, float, float], DERIVED] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        for key, section in (("color_jitter", ColorJitter), ("blur", Blur)):  # Python code may use the short forms too
            if not isinstance(given := getattr(self, key), section | None):
                object.__setattr__(self, key, section(**section.expand(given)))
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
        """Return the keys that every identity holds, and those that an objective may choose, where they are on."""
        randaugment = vars(self.randaugment or RandAugment(0, 0))
        always = {"crop": self.crop, "flip": self.flip, "randaugment": randaugment, "mixup": self.mixup or 0}
        chosen = {
            "color_jitter": self.color_jitter and self.color_jitter.identity(),
            "grey": self.grey,
            "blur": self.blur and vars(self.blur),
            "solarise": self.solarise,
        }
        return always | {key: value for key, value in chosen.items() if value}


TRAINING_AUGMENTATION = Augmentation(flip=True)  # a stage's, where its job gives none
