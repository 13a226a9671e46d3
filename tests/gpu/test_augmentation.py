import dataclasses

import numpy as np
import pytest
import torch

from tests.pipeline.pictures import EVERYTHING, batch_of, spec_of, with_arrays
from vitrail.pipeline.loading.prefetch import to_device
from vitrail.pipeline.transforms import randaugment

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("magnitude", [3, 10])
def test_each_operation_gives_the_cpus_pixels(magnitude, device="cuda"):
    images = torch.from_numpy(batch_of(6, side=224).images).permute(0, 3, 1, 2).contiguous()
    images[0], images[1] = 90, torch.randint(256, images.shape[1:], generator=torch.Generator().manual_seed(0))
    for operation, amount in filter(None, randaugment.choices(magnitude)):
        assert torch.equal(operation(images.to(device), amount).cpu(), operation(images, amount)), operation.__name__


def test_the_later_transforms_give_the_cpus_pixels(device="cuda"):
    settings = dataclasses.replace(EVERYTHING, three_augment=True, color_jitter=0.3, erasing=0.5, cutmix=1)
    [ours], [expected] = (to_device([batch_of(33, side=96)], spec_of(settings), 10, each) for each in (device, "cpu"))
    torch.testing.assert_close(ours.images.cpu(), expected.images, atol=1e-6, rtol=0)
    torch.testing.assert_close(ours.targets.cpu(), expected.targets, atol=1e-6, rtol=0)


@pytest.mark.parametrize("count", [0, 1, 33])
def test_batches_equal_the_cpus_while_the_device_lags_behind_the_copies(count, device="cuda"):
    first = batch_of(count, side=96)
    batches = [
        with_arrays(dataclasses.replace(first, step=step), image=tuple(np.array_split(first.images + 9 * step, 2)))
        for step in range(1, 13)
    ]
    load, results = torch.ones(4096, 4096, device=device), []
    for inputs in to_device(batches, spec_of(EVERYTHING), 10, device):
        results.append(inputs)
        for _ in range(10):  # a buffer that is reused too early is then overwritten before it is read
            load @ load
    for ours, expected in zip(results, to_device(batches, spec_of(EVERYTHING), 10, "cpu"), strict=True):
        for name in ("images", "targets", "weights"):
            torch.testing.assert_close(getattr(ours, name).cpu(), getattr(expected, name), atol=1e-6, rtol=0)
