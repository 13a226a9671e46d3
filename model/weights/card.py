"""The card that is stored with a network's weights: its architecture, its preprocessing and its class names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vitrail.model.families import FAMILIES, checked
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.text_side import TextSide

INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_USUAL_SHARES = {"center": 0.875, "squash": 1.0}
_OPTIONAL_KEYS = ("crop_share", "interpolation", "bit_depth")  # stored only when off their defaults


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` has fitted."""

    temperature: float | None = None  # a record only: the head has been divided by it
    thresholds: tuple[float, ...] = ()  # for each class of a sigmoid head, the probability above which it is predicted
    fitted_on: str | None = None  # the digest of the thresholds' dataset, whose own F1 they would inflate


@dataclass(frozen=True)
class Card:
    """Everything but the tensors that it takes to run a trained network on an image and to read its outputs."""

    architecture: Architecture
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)  # of pixels in [0, 1]
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    resize: str = "squash"  # squash | center: how an image is brought to the resolution for evaluation
    class_names: tuple[str, ...] | None = None
    loss: str = "softmax"  # softmax | sigmoid: how logits become probabilities; regression: they are the result
    crop_share: float | None = None  # of the image's side, which `resize` keeps; None is that mode's usual share
    interpolation: str = "bilinear"
    bit_depth: int | None = None  # the bits that the deep images of its training really used
    # The settings of the objective whose own modules, such as a decoder, are stored with the network.
    objective: Mapping[str, Any] = field(default_factory=dict, hash=False)
    text: TextSide | None = None  # only in a task that runs the text tower: `text_side_of` reads it
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if self.interpolation not in INTERPOLATIONS.values() or not 0 < (self.crop_share or 1) <= 1:
            raise ValueError(f"the crop {self.crop_share!r} with {self.interpolation!r} interpolation")
        if self.crop_share == _USUAL_SHARES[self.resize]:
            object.__setattr__(self, "crop_share", None)

    @property
    def share(self) -> float:
        """The share of the image's side that evaluation keeps: `crop_share`, or the usual one for `resize`."""
        return self.crop_share or _USUAL_SHARES[self.resize]

    @property
    def cropping(self) -> tuple[str, float | None, str]:
        """The arguments of the `Crop` that evaluation uses."""
        return self.resize, self.crop_share, self.interpolation

    @property
    def regresses(self) -> bool:
        """Whether its outputs are numbers in their own units. `class_names` then names the targets."""
        return self.architecture.classes > 0 and self.loss == "regression"

    @property
    def thresholds(self) -> tuple[float, ...]:
        """Each class's fitted threshold, or none."""
        has_them = self.calibration and len(self.calibration.thresholds) == self.architecture.classes
        return self.calibration.thresholds if self.calibration and has_them else ()

    def per_channel(self, values: tuple[float, float, float]) -> tuple[float, ...]:
        """Return `mean` or `std` as the network's library writes it, which for a grey network is one number."""
        return values[:1] if self.architecture.grey else values

    def to_dict(self) -> dict[str, Any]:
        """Return the card as it is stored in `model.json`."""
        optional = {key: getattr(self, key) for key in _OPTIONAL_KEYS if getattr(self, key) != getattr(Card, key)}
        return {
            "architecture": self.architecture.to_dict(),
            "preprocessing": {"mean": list(self.mean), "std": list(self.std), "resize": self.resize, **optional},
            "class_names": None if self.class_names is None else list(self.class_names),
            "loss": self.loss,
            **({"objective": dict(self.objective)} if self.objective else {}),
            **({"text": self.text.to_dict()} if self.text else {}),
            **({"calibration": dataclasses.asdict(self.calibration)} if self.calibration else {}),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Card":
        """Return the card that `to_dict` stored, with its architecture checked."""
        preprocessing, names = stored["preprocessing"], stored["class_names"]
        calibration = None
        if fitted := stored.get("calibration"):
            calibration = Calibration(**fitted | {"thresholds": tuple(fitted["thresholds"])})
        return cls(
            checked(Architecture.from_dict(stored["architecture"])),
            channels(preprocessing["mean"]),
            channels(preprocessing["std"]),
            preprocessing["resize"],
            None if names is None else tuple(names),
            stored.get("loss", "softmax"),
            objective=stored.get("objective", {}),
            calibration=calibration,
            **{key: preprocessing[key] for key in _OPTIONAL_KEYS if key in preprocessing},
        )


def new_card(a: Architecture, mean: Any = None, std: Any = None) -> Card:
    """Return the card of a new network. Pixels are in [-1, 1], unless the job or the network says otherwise."""
    stated = {} if mean and std else FAMILIES[a.family].preprocessing(a)
    card = stated_card(a, stated) if stated else Card(a)
    return dataclasses.replace(card, mean=channels(mean or card.mean), std=channels(std or card.std))


def stated_card(a: Architecture, stated: Mapping[str, Any]) -> Card:
    """Return the card for one of timm's `pretrained_cfg`, with timm's defaults.

    A crop share above 1, which would pad the image, is taken as 1.
    """
    share = stated.get("crop_pct") or 0.875
    return Card(
        a,
        channels(stated.get("mean", (0.485, 0.456, 0.406))),
        channels(stated.get("std", (0.229, 0.224, 0.225))),
        "squash" if stated.get("crop_mode") == "squash" else "center",
        crop_share=1.0 if 1 < share < 2 else share,
        interpolation=stated.get("interpolation") or "bicubic",
    )


def channels(values: Any) -> tuple[float, float, float]:
    """Return one float for each of red, green and blue, from one number or three."""
    listed = [values] if isinstance(values, int | float) else list(values)
    red, green, blue = listed * 3 if len(listed) == 1 else listed
    return float(red), float(green), float(blue)
