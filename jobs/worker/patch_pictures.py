"""Draws a few training images beside the principal components of their patches: `pictures/components-<step>.png`."""

import numpy as np
import torch

from vitrail.cluster import storage
from vitrail.jobs.output import privacy
from vitrail.jobs.task import Task, Training
from vitrail.jobs.worker.context import scoring_spec
from vitrail.model.evaluation.visualise import patch_components
from vitrail.model.families.backbone import Features
from vitrail.model.training.parallel import Replica
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.preview import contact_sheet
from vitrail.pipeline.sampling.sampler import EvalSampler
from vitrail.pipeline.transforms.augment import augment

IMAGES = 8
_ACROSS = 2  # images in a row, each beside its components


def write(task: Task, training: Training, replica: Replica, step: int) -> None:
    """Draw the same images at any step. Every worker must call this, since under FSDP each holds a part."""
    dataset, spec = training.sampler.datasets[0], scoring_spec(task.card)
    count = min(IMAGES, dataset.samples)
    ids = dataset.ids(np.arange(count) * dataset.samples // count)
    [batch] = read(EvalSampler(dataset, IMAGES, spec, ids), range(1, 2), range(IMAGES))
    images, _ = augment(batch, send(batch.images, replica.world.device), spec.first_view.transforms, classes=0)
    replica.module.eval()
    with torch.no_grad(), replica.autocast(), torch.compiler.set_stance("force_eager"):
        features = Features(*replica.model(lambda: tuple(replica.backbone.forward_features(images))))
    decoded = np.flatnonzero(batch.weights).tolist()
    if not (replica.world.is_main and decoded and features.patches is not None and features.grid):
        return
    patches = features.patches[decoded].float().cpu()
    if not patches.isfinite().all():  # the checks of training say so, in better words
        return
    colours = torch.stack(list(map(patch_components, patches))).unflatten(1, features.grid).permute(0, 3, 1, 2)
    enlarged = torch.nn.functional.interpolate(colours, spec.first_view.size).mul(255).byte().permute(0, 2, 3, 1)
    tiles = [tile for pair in zip(batch.images[decoded], enlarged.numpy(), strict=True) for tile in pair]
    location = storage.join(task.folder, privacy.PICTURES, f"{privacy.COMPONENTS}{step:07d}.png")
    readers = privacy.readers_of(training.sampler.datasets, location)
    storage.write(location, contact_sheet(tiles, columns=2 * _ACROSS), readers)
