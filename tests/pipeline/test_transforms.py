"""CutMix, erasing, 3-Augment and the changes of colour and sharpness, against torchvision."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as vision

from tests.pipeline.pictures import batch_of, part_of
from tests.pipeline.test_augment import Calls, inputs_of
from tests.pipeline.test_operations import varied_images
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.transforms import blur, color_jitter, cutmix, erasing
from vitrail.pipeline.transforms.augment import augment
from vitrail.pipeline.transforms.settings import Augmentation

ALL = Augmentation(seed=3, flip=True, three_augment=True, color_jitter=0.3, erasing=0.5, cutmix=1, mixup=0.8)
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1, "chance": 0.8}
OF_DINO = Augmentation(seed=3, color_jitter=JITTER, grey=0.2, blur=0.5, solarise=0.2)


def pixels_of(batch, **settings):
    return inputs_of(batch, Augmentation(mean=(0, 0, 0), std=(1 / 255,) * 3, **settings)).images.byte()


def measures(boxes):
    left, top, right, bottom = np.asarray(boxes).T
    return left, top, right - left, bottom - top, (right - left) * (bottom - top)


def assert_alike(ours, theirs):
    for one, other in zip(measures(ours), measures(theirs), strict=True):
        assert stats.ks_2samp(one, other).statistic < 0.05


def flat_batch(count):
    """Image i has the value i everywhere, and the label i."""
    batch = batch_of(count, side=20, classes=count)
    batch.images[:] = np.arange(count)[:, None, None, None]
    return batch


def test_cutmix_weighs_labels_by_the_pasted_area_but_leaves_a_bad_or_absent_partner_out():
    batch = flat_batch(101)
    batch.weights[2] = 0
    settings = Augmentation(cutmix=1, mean=(0, 0, 0), std=(1 / 255,) * 3)
    images, targets = augment(batch, torch.tensor(batch.images), settings, 101)
    areas = torch.stack([image.long().flatten().bincount(minlength=101) / image.numel() for image in images])
    torch.testing.assert_close(targets, areas)
    assert targets.diagonal()[[2, 3, 100]].tolist() == [1, 1, 1] and (targets.diagonal() < 1).sum() > 90


def test_cutmix_pastes_what_torchvision_does_for_the_same_box():
    batch = batch_of(8)
    plain, boxes = pixels_of(batch), cutmix.boxes(1, 32, 32, uniform(0, "cutmix", 1, batch.slots, 5))
    for i, ours in enumerate(pixels_of(batch, cutmix=1)):
        parameters = {"box": boxes[i].tolist(), "labels": None, "batch_size": 2}
        assert torch.equal(ours, v2.CutMix().transform(plain[[i, i ^ 1]], parameters)[0])


@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_cutmix_draws_boxes_as_torchvision_does(alpha):
    torch.manual_seed(0)
    oracle, image = v2.CutMix(alpha=alpha), [torch.empty(1, 3, 40, 64)]
    theirs = [oracle.make_params(image)["box"] for _ in range(3000)]
    assert_alike(cutmix.boxes(alpha, 40, 64, uniform(0, "", 1, range(20_000), 5)), theirs)


def test_with_both_on_a_pair_takes_cutmix_or_mixup_evenly():
    batch = batch_of(400, side=8)
    both, cut, blended = (
        inputs_of(batch, Augmentation(**settings))
        for settings in ({"cutmix": 8, "mixup": 8}, {"cutmix": 8}, {"mixup": 8})
    )

    def same_pairs(other):
        images, targets = (both.images == other.images), (both.targets == other.targets)
        return images.view(200, -1).all(1) & targets.view(200, -1).all(1)

    assert (same_pairs(cut) ^ same_pairs(blended)).all()
    assert 80 < same_pairs(cut).sum() < 120


def test_erasing_is_torchvisions_on_normalised_images():
    batch, plain = batch_of(200, side=16), Augmentation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    draws, before = uniform(0, "erasing", 1, batch.slots, 23), inputs_of(batch, plain).images
    after = inputs_of(batch, dataclasses.replace(plain, erasing=0.25)).images
    for i, (left, top, right, bottom) in enumerate(erasing.boxes(16, 16, draws[:, 1:])):
        erased = vision.erase(before[i], top, left, bottom - top, right - left, torch.zeros(()))
        torch.testing.assert_close(after[i], erased if draws[i, 0] < 0.25 else before[i], atol=0.5 / 255 / 0.22, rtol=0)
    assert 35 < (after != before).flatten(1).any(1).sum() < 65


def test_erasing_draws_boxes_as_torchvision_does():
    torch.manual_seed(0)
    oracle, image = v2.RandomErasing(), [torch.empty(3, 40, 64)]
    drawn = (oracle.make_params(image) for _ in range(3000))
    theirs = [(box["j"], box["i"], box["j"] + box["w"], box["i"] + box["h"]) for box in drawn]
    assert_alike(erasing.boxes(40, 64, uniform(0, "", 1, range(20_000), 22)), theirs)


@pytest.mark.parametrize("strength", [0.3, 1.5])
def test_colour_jitter_is_torchvisions_for_the_same_factors_and_order(strength):
    batch, oracle = batch_of(40), v2.ColorJitter(strength, strength, strength)
    draws, (low, high) = uniform(0, "color_jitter", 1, batch.slots, 6), oracle.brightness
    names, theirs = ("brightness_factor", "contrast_factor", "saturation_factor"), []
    for image, row in zip(pixels_of(batch), draws, strict=True):
        factors = dict(zip(names, low + (high - low) * row[:3], strict=True))
        theirs.append(oracle.transform(image, factors | {"fn_idx": row[3:].argsort(), "hue_factor": None}))
    errors = (pixels_of(batch, color_jitter=strength).float() - torch.stack(theirs)).abs()
    assert errors.max() <= np.ceil(high**2) and errors.mean() < 0.01  # a rare level, widened by the next two factors


@pytest.mark.parametrize("share", [-0.5, -0.1, 0, 0.03, 0.4])
def test_a_shift_of_hue_is_torchvisions(share):
    images = varied_images(37, 50)
    torch.testing.assert_close(color_jitter.shift_hue(images, share), vision.adjust_hue(images, share), atol=1, rtol=0)


def test_jitter_with_hue_is_torchvisions_on_the_share_of_images_that_is_chosen():
    batch, oracle = batch_of(60), v2.ColorJitter(0.4, 0.4, 0.2, 0.1)
    chosen = uniform(0, "color_jitter chance", 1, batch.slots, 1)[:, 0] < 0.8
    names, theirs = ("brightness", "contrast", "saturation", "hue"), pixels_of(batch)
    for i, row in enumerate(uniform(0, "color_jitter", 1, batch.slots, 8)):
        factors = {f"{name}_factor": np.interp(row[j], (0, 1), getattr(oracle, name)) for j, name in enumerate(names)}
        if chosen[i]:
            theirs[i] = oracle.transform(theirs[i], factors | {"fn_idx": row[4:].argsort()})
    errors = (pixels_of(batch, color_jitter=JITTER).float() - theirs).abs()
    assert 40 < chosen.sum() < 56 and not errors[~chosen].any()
    assert errors.max() <= 3 and errors.mean() < 0.5


@pytest.mark.parametrize("key", ["grey", "solarise", "blur"])
def test_grey_solarising_and_blur_are_torchvisions_on_their_share_of_the_images(key):
    batch = batch_of(30)
    batch.images[:] += np.random.default_rng(0).integers(0, 9, batch.images.shape, np.uint8)
    chances, amounts = uniform(0, key, 1, batch.slots, 2).T
    for i, (ours, image) in enumerate(zip(pixels_of(batch, **{key: 0.5}), pixels_of(batch), strict=True)):
        changed = {
            "grey": vision.rgb_to_grayscale(image, 3),
            "solarise": vision.solarize(image, 128),
            "blur": vision.gaussian_blur(image, 9, 0.1 + 1.9 * amounts[i]),
        }
        torch.testing.assert_close(ours, changed[key] if chances[i] < 0.5 else image, atol=1, rtol=0)


def test_three_augment_gives_each_image_one_of_torchvisions_three():
    batch = batch_of(30)
    batch.images[:] += np.random.default_rng(0).integers(0, 9, batch.images.shape, np.uint8)
    which, amounts = uniform(0, "three_augment", 1, batch.slots, 2).T
    assert set((3 * which).astype(int)) == {0, 1, 2}
    for i, (ours, image) in enumerate(zip(pixels_of(batch, three_augment=True), pixels_of(batch), strict=True)):
        blurred = vision.gaussian_blur(image, 13, 0.1 + 1.9 * amounts[i])
        three = vision.rgb_to_grayscale(image, 3), vision.solarize(image, 128), blurred
        torch.testing.assert_close(ours, three[int(3 * which[i])], atol=1, rtol=0)


def test_the_blur_is_torchvisions_on_sharp_and_oblong_images():
    images, sigmas = varied_images(37, 50), [0.1, 2, 0.7, 2, 1.3]
    theirs = torch.stack([vision.gaussian_blur(image, 13, sigma) for image, sigma in zip(images, sigmas, strict=True)])
    errors = (blur.blur(images, np.array(sigmas), 6).float() - theirs).abs()
    assert errors.max() <= 1 and errors.mean() < 0.001


@pytest.mark.parametrize("settings", [ALL, OF_DINO])
@pytest.mark.parametrize("side", [1, 7, 67])
def test_a_slice_is_to_the_bit_that_part_of_the_whole_batch(side, settings):
    batch = batch_of(61, side)
    batch.weights[[4, 31]] = 0
    whole = inputs_of(batch, settings)
    for borders in ([0, 20, 20, 42, 60, 61], [*range(0, 61, 2), 61]):
        parts = [inputs_of(part_of(batch, *ends), settings) for ends in itertools.pairwise(borders)]
        assert torch.equal(torch.cat([part.images for part in parts]), whole.images)
        assert torch.equal(torch.cat([part.targets for part in parts]), whole.targets)


@pytest.mark.parametrize("settings", [ALL, OF_DINO])
def test_on_the_meta_device_nothing_is_read_back_and_there_is_no_loop_over_images(settings):
    counts = []
    for count in (40, 80):
        with Calls() as calls:
            assert inputs_of(batch_of(count, side=8), settings, "meta").images.is_meta
        assert {"cpu", "meta"} not in calls.devices
        counts.append(len(calls.devices))
    assert counts[0] == counts[1]
