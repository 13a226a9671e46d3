import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from vitrail.pipeline.decoding.crop import CROP_DRAWS, Crop
from vitrail.pipeline.decoding.decode import decode
from vitrail.pipeline.rng import uniform


def inception_boxes(width, height, count):
    draws = uniform(0, "crop", 1, range(count), CROP_DRAWS).tolist()
    return np.array([Crop("inception").box(width, height, (224, 224), row) for row in draws])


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
    boxes = np.vstack([inception_boxes(*size, 300), Crop("center").box(*size, (224, 224))])
    assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] < boxes[:, 2:]).all() and (boxes[:, 2:] <= size).all()


def test_an_unknown_mode_is_not_taken_for_a_known_one():
    with pytest.raises(ValueError, match="centre"):
        Crop("centre").box(10, 10, (8, 8))


def test_a_random_crop_keeps_to_its_area():
    draws = np.random.default_rng(0).random((300, CROP_DRAWS))
    boxes = np.array([Crop("inception", area=(0.5, 0.7)).box(400, 400, (224, 224), row) for row in draws])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) / 400**2
    assert (areas.min(), areas.max()) == pytest.approx((0.5, 0.7), abs=0.01)


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_a_share_and_an_interpolation_give_timms_pixels(mode, interpolation):
    from timm.data import create_transform

    image, file = Image.fromarray(np.random.default_rng(0).integers(64, 192, (90, 130, 3), np.uint8)), io.BytesIO()
    image.save(file, "PNG")
    ours = np.empty((16, 16, 3), np.uint8)
    decode(file.getvalue(), ours, Crop(mode, 0.7, interpolation))
    theirs = create_transform(16, crop_pct=0.7, crop_mode=mode, interpolation=interpolation, normalize=False)(image)
    np.testing.assert_allclose(ours, theirs.permute(1, 2, 0), atol=1)
