import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from vitrail.pipeline.decoding.crop import CROP_DRAWS, crop_box
from vitrail.pipeline.rng import uniform


def inception_boxes(width, height, count):
    draws = uniform(0, "crop", 1, range(count), CROP_DRAWS).tolist()
    return np.array([crop_box(width, height, 224, "inception", row) for row in draws])


@pytest.mark.parametrize("size", [(500, 375), (300, 900)])
def test_inception_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image = torch.empty(3, size[1], size[0])
    theirs = [RandomResizedCrop.get_params(image, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    left, top, right, bottom = inception_boxes(*size, 5000).T
    for ours, column in zip((top, left, bottom - top, right - left), np.transpose(theirs), strict=True):
        assert stats.ks_2samp(ours, column).statistic < 0.07


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (2, 3), (32, 32)])
def test_a_crop_is_never_empty_and_never_outside_the_image(size):
    boxes = np.vstack([inception_boxes(*size, 300), crop_box(*size, 224, "center")])
    assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] < boxes[:, 2:]).all() and (boxes[:, 2:] <= size).all()


def test_an_unknown_mode_is_not_taken_for_a_known_one():
    with pytest.raises(ValueError, match="centre"):
        crop_box(10, 10, 8, "centre")
