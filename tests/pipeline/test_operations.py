import math

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as vision

from tests.pipeline.pictures import scene
from vitrail.pipeline.transforms import randaugment as operations


def affine(image, translate=(0, 0), shear=(0.0, 0.0)):
    degrees = [math.degrees(math.atan(slope)) for slope in shear]
    return vision.affine(image, 0.0, list(translate), 1.0, degrees, fill=[operations.FILL], center=[0, 0])


FACTORS = (0.1, 0.73, 1.0, 1.9, 3.7)
# name: torchvision's form, the amounts to try, and how far a value may be from torchvision's
ORACLES = {
    "shear_x": (lambda image, slope: affine(image, shear=(slope, 0.0)), (-0.3, 0.0, 0.21), 0),
    "shear_y": (lambda image, slope: affine(image, shear=(0.0, slope)), (-0.3, 0.0, 0.21), 0),
    "translate_x": (lambda image, share: affine(image, (int(share * image.shape[2]), 0)), (-0.45, 0.2, 1.35), 0),
    "translate_y": (lambda image, share: affine(image, (0, int(share * image.shape[1]))), (-0.45, 0.2, 1.35), 0),
    "rotate": (lambda image, degrees: vision.rotate(image, degrees, fill=[operations.FILL]), (-27.0, 0.0, 9.0), 0),
    "brightness": (vision.adjust_brightness, FACTORS, 0),
    "color": (vision.adjust_saturation, FACTORS, 1),
    "contrast": (vision.adjust_contrast, FACTORS, 1),
    "sharpness": (vision.adjust_sharpness, FACTORS, 1),
    "posterize": (vision.posterize, (1, 4, 7, 8), 0),
    "solarize": (vision.solarize, (0, 76.8, 128, 255), 0),
    "autocontrast": (lambda image, _: vision.autocontrast(image), (0,), 1),
    "equalize": (lambda image, _: vision.equalize(image), (0,), 0),
}


def varied_images(height, width):
    smooth = np.asarray(scene(width, height))
    noise = np.random.default_rng(0).integers(0, 256, smooth.shape, np.uint8)
    flat, two_tones = np.full_like(smooth, 90), (smooth > 128).astype(np.uint8) * 200
    return torch.from_numpy(np.stack([smooth, noise, smooth // 8, flat, two_tones])).permute(0, 3, 1, 2).contiguous()


@pytest.mark.parametrize("size", [(64, 64), (37, 50), (2, 2)])
@pytest.mark.parametrize("name", ORACLES)
def test_a_batched_operation_is_torchvisions_on_each_image(name, size):
    oracle, amounts, tolerance = ORACLES[name]
    images = varied_images(*size)
    for amount in amounts:
        ours = getattr(operations, name)(images, amount)
        theirs = torch.stack([oracle(image, amount) for image in varied_images(*size)])
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    assert torch.equal(images, varied_images(*size))
