"""What an objective asks of the pipeline, and what the readers then hand to a worker for one step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError, nearest
from vitrail.pipeline.decoding.crop import Crop, Resolution, Size, as_size
from vitrail.pipeline.fields import FIELDS
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS, Tokenizer
from vitrail.pipeline.transforms.settings import Augmentation

IMAGE = "image"  # the view of a stage that has just one
LABELS, VALUES, SIZES = "labels", "values", "sizes"
_RESERVED = (*FIELDS, TOKENS, TOKEN_MASK, SIZES, "targets", "weights", "ids")


@dataclass(frozen=True)
class View:
    """One way to turn an image into a network's input. The readers cut the crop, and the device does the transforms."""

    size: Size  # height and width
    crop: Crop
    transforms: Augmentation = Augmentation()
    count: int = 1  # independent draws of it for each image

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample's pixels, as they are decoded: [H, W, 3], or [count, H, W, 3] for several."""
        return (*self.size, 3) if self.count == 1 else (self.count, *self.size, 3)

    def identity(self) -> dict[str, Any]:
        """Return its part in a stage's identity."""
        return {"shape": self.shape, "crop_area": self.crop.area} | self.transforms.identity()


@dataclass(frozen=True)
class BatchSpec:
    """The contents of a batch: the views and fields of each sample. All views come from one read and one decode."""

    views: Mapping[str, View]
    fields: tuple[str, ...] = ()  # keys of FIELDS
    tokenizer: Tokenizer | None = None  # with one, a batch has `tokens` and `token_mask` of a caption of each sample
    measures: bool = False  # whether a batch has `sizes`: int32 [n, 2], the height and width of each whole image

    def __post_init__(self) -> None:
        if not self.views:
            raise UserError("A batch needs at least one view.")
        for name, view in self.views.items():
            _check_view(name, view)
            if self.crops > 1 and (view.transforms.mixup or view.transforms.cutmix):
                raise UserError("mixup and cutmix are for a batch with one view of each image. Leave them out.")
        for name in self.fields:
            if name not in FIELDS:
                raise UserError(f"A batch has no field `{name}`. {nearest(name, FIELDS)}")

    @property
    def crops(self) -> int:
        """The number of crops that are cut from each sample."""
        return sum(view.count for view in self.views.values())

    @property
    def pixel_bytes(self) -> int:
        """The size of one sample's decoded views, which is also their number of values."""
        return sum(math.prod(view.shape) for view in self.views.values())

    @property
    def first_view(self) -> View:
        """The view that pictures show."""
        return next(iter(self.views.values()))

    @property
    def is_random(self) -> bool:
        """Whether an image may reach the network in more than one form."""
        return any(view.crop.is_random or view.transforms.is_random for view in self.views.values())


def one_view(resolution: Resolution, crop: Crop, transforms: Augmentation | None = None) -> BatchSpec:
    """Return the spec of a plain batch: one image of each sample, with its labels."""
    return BatchSpec({IMAGE: View(as_size(resolution), crop, transforms or Augmentation())}, (LABELS,))


def draw_purpose(purpose: str, view: str) -> str:
    """Return the purpose that keys a view's random draws, so that no two views share theirs."""
    return purpose if view == IMAGE else f"{purpose}/{view}"


def _check_view(name: str, view: View) -> None:
    if name in _RESERVED:
        raise UserError(f"A view cannot be named `{name}`, since a batch has other things under that name.")
    if not isinstance(view, View):
        raise UserError(f"The view `{name}` must be a View, not {type(view).__name__}.")
    is_pair = isinstance(view.size, tuple) and len(view.size) == 2
    if not (is_pair and all(isinstance(side, int) and side > 0 for side in view.size)):
        raise UserError(f"The size of the view `{name}` must be (height, width) in pixels, not {view.size!r}.")
    if not isinstance(view.count, int) or view.count < 1:
        raise UserError(f"The count of the view `{name}` must be a whole number of at least 1, not {view.count!r}.")


@dataclass(frozen=True)
class Batch:
    """One worker's slice of a step's global batch: n = len(slots) samples, decoded and cropped."""

    step: int  # from 1
    slots: range  # places in the global batch; starts at an even slot, and may be empty
    ids: NDArray[np.int64]  # [n]: the sample's number in its index, or -1 for padding
    weights: NDArray[np.float32]  # [n]: 1, or 0 for a bad sample and for padding
    # Each view and field by name, as pieces that make [n, ...] end to end. They stay where each reader put its share.
    arrays: Mapping[str, tuple[NDArray[Any], ...]]
    bad: tuple[str, ...] = ()  # for each bad sample, its shard, key and fault

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return a view or a field as one array, [n, ...]."""
        pieces = self.arrays[name]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    @property
    def images(self) -> NDArray[np.uint8]:
        """The plain view, [n, H, W, 3]."""
        return self[IMAGE]

    @property
    def labels(self) -> NDArray[np.int32]:
        """The labels, [n, most labels on a sample], padded with -1. There are no columns if they were not asked for."""
        return self[LABELS] if LABELS in self.arrays else np.zeros((len(self.slots), 0), np.int32)
