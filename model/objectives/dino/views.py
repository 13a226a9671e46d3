"""The views of an image that DINO compares: two global crops, and some small local ones."""

import dataclasses
from typing import Any

from vitrail.pipeline.batch import BatchSpec, View
from vitrail.pipeline.transforms.settings import Blur, ColorJitter

GLOBAL_VIEWS, LOCAL_VIEWS = ("global_1", "global_2"), "local"

_GLOBAL_AREA = (0.32, 1.0)
_JITTER = ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1, chance=0.8)
_GREY = 0.2
_SOLARISE = {"global_2": 0.2}
# The papers give 1, 0.1 and 0.5. The code of DINOv2 and DINOv3 inverts those, so these are what their weights saw.
_BLUR = {"global_1": 0.0, "global_2": 0.9, "local": 0.5}
_BLUR_SIDE = 224  # the width of a blur is for images of this size, and is scaled for smaller ones


def multi_crop(image: View, local_crops: int, local_side: int, local_area: tuple[float, float]) -> BatchSpec:
    """Return the views. `image` has the stage's `augment`, and a key that is set there holds for every view."""
    global_crop = image.crop
    if image.crop.is_random and not image.transforms.crop_area:
        global_crop = dataclasses.replace(image.crop, area=_GLOBAL_AREA)
    views = {name: View(image.size, global_crop) for name in GLOBAL_VIEWS}
    if local_crops:
        local_crop = dataclasses.replace(image.crop, mode="inception", area=local_area)
        views[LOCAL_VIEWS] = View((local_side, local_side), local_crop, count=local_crops)
    return BatchSpec({name: _with_transforms(view, name, image) for name, view in views.items()})


def _with_transforms(view: View, name: str, image: View) -> View:
    scale = min(1, image.size[0] / _BLUR_SIDE)
    blur = Blur(_BLUR[name], sigma=(Blur.sigma[0] * scale, Blur.sigma[1] * scale))
    usual = {"color_jitter": _JITTER, "grey": _GREY, "blur": blur, "solarise": _SOLARISE.get(name, 0)}
    unset: dict[str, Any] = {key: value for key, value in usual.items() if getattr(image.transforms, key) is None}
    return dataclasses.replace(view, transforms=dataclasses.replace(image.transforms, **unset))
