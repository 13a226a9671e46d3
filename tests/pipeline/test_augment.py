import dataclasses
import io
import itertools
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pipeline.pictures import EVERYTHING, batch_of, part_of, saved, scene, spec_of, with_arrays
from vitrail.errors import RunError, UserError
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import CROP_DRAWS, decode
from vitrail.pipeline.loading.prefetch import to_device
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.transforms import mixup, randaugment
from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.picture import picture
from vitrail.pipeline.transforms.settings import Augmentation, RandAugment


def inputs_of(batch, augmentation, device="cpu"):
    (inputs,) = to_device([batch], spec_of(augmentation), 10, device)
    return inputs


def distinct(images):
    return len(images.flatten(1).unique(dim=0))


def test_evaluation_only_normalises():
    batch, mean, std = batch_of(5), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    inputs = inputs_of(batch, Augmentation(mean=mean, std=std))
    expected = ((batch.images / 255 - mean) / std).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(inputs.images, expected, atol=1e-6)
    assert torch.equal(inputs.targets, torch.eye(10)[:5])
    assert inputs.images.dtype == inputs.weights.dtype == torch.float32


def test_targets_take_several_labels_a_repeated_one_or_none():
    labels = np.array([[0, 7, -1], [3, 3, -1], [-1, -1, -1]], np.int32)
    targets = inputs_of(with_arrays(batch_of(3), labels=(labels,)), Augmentation()).targets
    assert targets.nonzero().tolist() == [[0, 0], [0, 7], [1, 3]]
    assert targets.sum() == 3


def test_a_label_past_the_classes_is_named():
    with pytest.raises(UserError, match="label 10 does not fit a model of 10 classes"):
        inputs_of(batch_of(11, classes=11), Augmentation())


def test_about_half_of_the_images_are_flipped():
    batch = batch_of(200, side=8)
    plain, drawn = inputs_of(batch, Augmentation()).images, inputs_of(batch, Augmentation(flip=True)).images
    flipped = (drawn == plain.flip(3)).flatten(1).all(1)
    assert torch.equal(drawn[~flipped], plain[~flipped])
    assert 80 < flipped.sum() < 120


def test_large_images_are_flipped_as_small_ones_are():
    def flipped(side):
        batch = batch_of(12, side=side)
        plain, drawn = inputs_of(batch, Augmentation()).images, inputs_of(batch, Augmentation(flip=True)).images
        chosen = (drawn != plain).flatten(1).any(1)
        assert torch.equal(drawn[chosen], plain[chosen].flip(3))
        return chosen.tolist()

    assert flipped(128) == flipped(8) and any(flipped(8))


def test_each_image_gets_the_operations_that_its_draws_pick_in_turn():
    batch, choices = batch_of(100, step=5), randaugment.choices(6)
    raw = Augmentation(seed=2, randaugment=RandAugment(3, 6), mean=(0, 0, 0), std=(1 / 255,) * 3)
    picks = (uniform(2, "randaugment", 5, batch.slots, 3) * len(choices)).astype(int)
    assert len(np.unique(picks)) == len(choices)
    for ours, pixels, row in zip(inputs_of(batch, raw).images, batch.images, picks, strict=True):
        image = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()
        for operation, amount in filter(None, (choices[pick] for pick in row)):
            image = operation(image, amount)
        assert torch.equal(ours, image[0].float())


def test_magnitude_zero_leaves_only_the_operations_that_have_none():
    images = torch.arange(768).to(torch.uint8).view(1, 3, 16, 16)
    for operation, amount in filter(None, randaugment.choices(0)):
        assert operation.__name__ in ("autocontrast", "equalize") or torch.equal(operation(images, amount), images)


@pytest.mark.parametrize(("side", "magnitude"), [(1, 10), (7, 30), (30, 7), (161, 10)])
def test_a_slice_is_to_the_bit_that_part_of_the_whole_batch(side, magnitude):
    settings = dataclasses.replace(EVERYTHING, randaugment=RandAugment(2, magnitude), std=(0.229, 0.224, 0.225))
    batch = batch_of(61, side)
    batch.weights[[4, 31]] = 0
    whole = inputs_of(batch, settings)
    for borders in ([0, 30, 61], [0, 20, 20, 42, 60, 61], [*range(0, 61, 2), 61]):
        parts = [inputs_of(part_of(batch, *ends), settings) for ends in itertools.pairwise(borders)]
        assert torch.equal(torch.cat([part.images for part in parts]), whole.images)
        assert torch.equal(torch.cat([part.targets for part in parts]), whole.targets)


def test_64_copies_of_an_image_give_64_augmentations():
    batch, data = batch_of(64), saved(scene(160, 120))
    for out, draws in zip(batch.images, uniform(0, "crop", 1, batch.slots, CROP_DRAWS), strict=True):
        decode(data, out, Crop("inception"), draws)
    assert distinct(inputs_of(batch, Augmentation(flip=True)).images) == 64
    batch.images[:] = batch.images[0]
    assert distinct(inputs_of(batch, dataclasses.replace(EVERYTHING, mixup=0)).images) > 50  # the choices are finite


def test_the_step_and_the_seed_change_the_draws_and_the_batch_is_left_alone():
    batch = batch_of(16)
    batch.images.flags.writeable = False  # as in Ray's object store
    first = inputs_of(batch, EVERYTHING).images
    assert torch.equal(inputs_of(batch, EVERYTHING).images, first)
    assert not torch.equal(inputs_of(dataclasses.replace(batch, step=2), EVERYTHING).images, first)
    assert not torch.equal(inputs_of(batch, dataclasses.replace(EVERYTHING, seed=4)).images, first)
    assert np.array_equal(batch.images, batch_of(16).images)


def test_mixup_mixes_images_and_targets_alike_but_not_with_a_bad_or_absent_partner():
    batch = batch_of(7)
    batch.weights[2] = 0
    plain, mixed = inputs_of(batch, Augmentation()), inputs_of(batch, Augmentation(mixup=2.0))
    torch.testing.assert_close(mixed.images, torch.einsum("ij,jchw->ichw", mixed.targets[:, :7], plain.images))
    torch.testing.assert_close(mixed.targets.sum(1), torch.ones(7))
    used = [row.nonzero().flatten().tolist() for row in mixed.targets]
    assert used == [[0, 1], [0, 1], [2], [3], [4, 5], [4, 5], [6]]


@pytest.mark.parametrize("alpha", [0.1, 0.2, 1.0, 8.0])
def test_mixups_shares_follow_the_beta_distribution(alpha):
    batch = dataclasses.replace(batch_of(0), slots=range(20_000), weights=np.ones(20_000, np.float32))
    _, shares = mixup.pairs(Augmenting(batch, Augmentation(), None, None), alpha)
    points = np.array([1e-4, 0.01, 0.1, 0.25, 0.4, 0.5])
    np.testing.assert_allclose((shares[:, None] <= points).mean(0), 2 * stats.beta.cdf(points, alpha, alpha), atol=0.01)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.devices.append({arg.device.type for arg in args if isinstance(arg, torch.Tensor)})
        return function(*args, **(kwargs or {}))


def test_on_the_meta_device_nothing_is_read_back_and_there_is_no_loop_over_images():
    counts = []
    for count in (400, 400, 800):  # the first fills the cache of warps
        with Calls() as calls:
            inputs = inputs_of(batch_of(count, side=8), EVERYTHING, "meta")
        assert {tensor.device.type for tensor in (inputs.images, inputs.targets, inputs.weights)} == {"meta"}
        assert inputs.images.shape == (count, 3, 8, 8)
        assert {"cpu", "meta"} not in calls.devices
        counts.append(len(calls.devices))
    assert counts[1] == counts[2]


def test_batches_come_in_order_and_then_their_sources_error():
    def failing():
        yield from (batch_of(2, step=step) for step in (1, 2, 3))
        raise RunError("the store is gone")

    inputs = to_device(failing(), spec_of(Augmentation()), 10, "cpu")
    assert [next(inputs).batch.step for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RunError, match="the store is gone"):
        next(inputs)


def test_closing_closes_the_source_and_ends_the_thread():
    def slow():
        while True:
            time.sleep(0.05)
            yield batch_of(2)

    source, threads = slow(), set(threading.enumerate())
    inputs = to_device(source, spec_of(Augmentation()), 10, "cpu")
    assert next(inputs).waited > 0
    inputs.close()
    assert next(source, None) is None
    assert set(threading.enumerate()) <= threads


def test_the_picture_shows_the_pixels_before_normalisation():
    batch, settings = batch_of(9, side=96), Augmentation(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    sheet = np.asarray(Image.open(io.BytesIO(picture(inputs_of(batch, settings), spec_of(settings), most=4))))
    assert sheet.shape == (236, 204, 3)
    assert np.array_equal(sheet[120:216, 4:100], batch.images[2])
    assert Image.open(io.BytesIO(picture(inputs_of(batch_of(0), settings), spec_of(settings)))).format == "PNG"


def test_a_batch_in_pieces_gives_what_a_whole_one_does():
    batch, settings = batch_of(7), Augmentation(flip=True, mixup=0.2)
    cut = with_arrays(batch, image=tuple(np.split(batch.images, [3, 3])))
    assert torch.equal(inputs_of(cut, settings).images, inputs_of(batch, settings).images)


def test_the_picture_is_captioned_with_class_names_in_any_script():
    settings = Augmentation()
    inputs = inputs_of(batch_of(1, side=96), settings)
    names = ("cat", "кот", "猫", "犬", "long " * 99)
    assert len({picture(inputs, spec_of(settings), [name] * 10) for name in names}) == len(names)
