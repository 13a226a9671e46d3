"""What travels with a network's weights: its architecture, its preprocessing and its class names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vitrail.model.families import checked
from vitrail.model.families.architecture import Architecture

CENTER_FRACTION = 0.875  # of the short side, which the `center` resize keeps


@dataclass(frozen=True)
class Card:
    architecture: Architecture
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)  # of pixels in [0, 1]
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    resize: str = "squash"  # squash | center: how an image is brought to the resolution for evaluation
    class_names: tuple[str, ...] | None = None
    loss: str = "softmax"  # softmax | sigmoid: how logits become probabilities
    crop_share: float | None = None  # of the image's side, which `resize` keeps; None is that mode's usual share
    interpolation: str = "bilinear"

    @property
    def cropping(self) -> tuple[str, float | None, str]:
        """The arguments of the `Crop` that evaluation uses."""
        return self.resize, self.crop_share, self.interpolation

    def to_dict(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture.to_dict(),
            "preprocessing": {"mean": list(self.mean), "std": list(self.std), "resize": self.resize},
            "class_names": None if self.class_names is None else list(self.class_names),
            "loss": self.loss,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Card":
        preprocessing, names = stored["preprocessing"], stored["class_names"]
        return cls(
            checked(Architecture.from_dict(stored["architecture"])),
            channels(preprocessing["mean"]),
            channels(preprocessing["std"]),
            preprocessing["resize"],
            None if names is None else tuple(names),
            stored.get("loss", "softmax"),
        )


def channels(values: Any) -> tuple[float, float, float]:
    """One number for each of red, green and blue."""
    red, green, blue = [values] * 3 if isinstance(values, int | float) else values
    return float(red), float(green), float(blue)
