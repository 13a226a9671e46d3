"""The keys under `augment`, from a job file to the sampler and the stage's identity."""

import pytest

from tests.jobs.samples import digits_job, trial_of
from vitrail.errors import UserError
from vitrail.jobs.driver.identity import differences, identify


def trial_with(digits, **augment):
    return trial_of(digits_job(digits, "/unused", augment=augment))


def identity_with(digits, **augment):
    trial = trial_with(digits, **augment)
    return identify(trial.settings, trial.task)


def test_crop_area_bounds_the_crops(digits):
    crop = trial_with(digits, crop_area=[0.5, 0.6]).task.training.sampler.spec.first_view.crop
    for draw in (0, 0.5, 0.999):
        left, top, right, bottom = crop.box(1000, 1000, (8, 8), [draw] * 22)
        assert (right - left) * (bottom - top) / 1e6 == pytest.approx(0.5 + 0.1 * draw, abs=0.002)


@pytest.mark.parametrize(
    ("key", "default", "other"),
    [
        ("crop_area", [0.05, 1], [0.5, 1]),
        ("cutmix", "off", 1),
        ("erasing", 0, 0.25),
        ("color_jitter", False, 0.3),
        ("three_augment", False, True),
        ("repeats", 1, 3),
    ],
)
def test_a_key_is_in_the_identity_only_off_its_default(digits, key, default, other):
    plain = identity_with(digits)
    assert identity_with(digits, **{key: default}) == plain
    assert differences(plain, identity_with(digits, **{key: other}))[f"augment.{key}"] == (None, other)


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ({"crop_area": [0.5, 1], "crop": "none"}, "Remove one of the two"),
        ({"crop_area": [0.9, 0.5]}, "0 < least <= most"),
        ({"crop_area": [8, 100]}, "less than or equal to 1"),
        ({"repeats": 17}, "needs a batch_size of at least 34"),
    ],
)
def test_settings_that_cannot_work_are_refused(digits, augment, message):
    with pytest.raises(UserError, match=message):
        trial_with(digits, **augment)
