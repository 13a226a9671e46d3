"""Stores pictures of an objective's progress, such as reconstructions, as `pictures/<view>s-<step>.png`."""

from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.output import privacy
from vitrail.jobs.task import Task, Training
from vitrail.jobs.worker import patch_pictures
from vitrail.model.objectives.base import Tensors
from vitrail.model.training.step import Learner
from vitrail.pipeline.preview import contact_sheet
from vitrail.pipeline.transforms.picture import as_pixels

IMAGES = 12
_ACROSS = 3  # images in a row, each with all its views
_FIRST = 1000


def is_due(training: Training, step: int) -> bool:
    """Return whether to draw this step: the last, or 1,000, 2,000, 4,000 and so on, so that any run leaves few."""
    is_doubling = step % _FIRST == 0 and (step // _FIRST).bit_count() == 1
    objective = training.objective
    has_pictures = bool(objective.picture_captions) or objective.watches_features
    return has_pictures and (is_doubling or step == training.optimization.steps)


def draw(task: Task, training: Training, learner: Learner, step: int, batch: Tensors) -> None:
    """Store this step's pictures. Every worker must call this."""
    if training.objective.picture_captions:
        views = learner.picture(step, batch, IMAGES)
        if learner.replica.world.is_main:
            _write(task.folder, training, step, views)
    if training.objective.watches_features:
        with learner.final_weights():
            patch_pictures.write(task, training, learner.replica, step)


def _write(folder: str, training: Training, step: int, views: Tensor) -> None:
    """Store a contact sheet of `views`, [images, views, 3, H, W], for no more readers than its images have."""
    captions = training.objective.picture_captions
    pixels = as_pixels(views.flatten(0, 1), training.sampler.spec.first_view.transforms)
    sheet = contact_sheet(pixels, captions * len(views), _ACROSS * len(captions))
    location = storage.join(folder, privacy.PICTURES, f"{captions[-1]}s-{step:07d}.png")
    storage.write(location, sheet, privacy.readers_of(training.sampler.datasets, location))


def write_batch(folder: str, training: Training, png: bytes) -> None:
    """Store the picture of the first batch, for no more readers than its images have."""
    location = storage.join(folder, privacy.BATCH_PICTURE)
    storage.write(location, png, privacy.readers_of(training.sampler.datasets, location))
