"""`vitrail.pipeline.loader` gives a user's own loop what a stage gets."""

import threading

import pytest
import torch

from tests.jobs.samples import augmented_job, first_inputs, trial_of
from tests.pipeline.archives import picture, write_tar
from vitrail.jobs import UserError
from vitrail.pipeline import loader

AUGMENT = {"randaugment": {"ops": 2, "magnitude": 10}, "mixup": 0.2, "repeats": 2}


@pytest.mark.parametrize("augment", [None, AUGMENT])
def test_it_gives_a_stages_batch(drawn, tmp_path, augment):
    stage = first_inputs(trial_of(augmented_job(drawn, tmp_path, seed=3, augment=augment or {})).task)
    ours = next(loader(drawn / "train", batch_size=22, resolution=32, steps=9, seed=3, augment=augment))
    assert ours.step == 1 and ours.images.shape == (22, 3, 32, 32)
    for name in ("images", "targets", "weights"):
        assert torch.equal(getattr(ours, name), getattr(stage, name))


def test_ranks_share_each_step_and_a_resume_changes_nothing(drawn):
    settings = {"batch_size": 10, "resolution": 16, "steps": 70, "augment": AUGMENT}
    whole = list(loader(drawn / "train", **settings))[59:]
    parts = [loader(str(drawn / "train"), first_step=60, rank=rank, world_size=6, **settings) for rank in range(6)]
    assert (len(parts[0]), parts[0].classes, parts[0].samples) == (11, 10, 600)
    for expected, *found in zip(whole, *parts, strict=True):
        assert {each.step for each in found} == {expected.step}
        assert torch.equal(torch.cat([each.images for each in found]), expected.images)


def test_unlabelled_shards_bad_images_and_an_early_end(tmp_path, caplog):
    shard = write_tar(tmp_path / "0.tar", [("a.png", picture(0)), ("b.png", "no image")])
    batches = loader(shard, batch_size=2, resolution=8, steps=10**9, label="none")
    first = next(batches)
    assert first.targets.shape == (2, 0) and sorted(first.weights.tolist()) == [0, 1] and "sample b" in caplog.text
    batches.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("vitrail-decode")]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"shards": "/absent"}, "absent"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"first_step": 0}, "first_step must be"),
        ({"first_step": 9}, "past the last step"),
        ({"rank": 2, "world_size": 2}, "must be below world_size"),
        ({"augment": {"mixpu": 1}}, "unknown key `mixpu`.*mixup"),
        ({"augment": "flip"}, "should be a mapping"),
        ({"std": (1, 0, 1)}, "std must be above 0"),
        ({"device": "gpu"}, "cannot be used"),
    ],
)
def test_a_mistake_is_named_by_the_call_itself(drawn, mistake, message):
    with pytest.raises(UserError, match=message):
        loader(**{"shards": drawn / "train", "batch_size": 4, "resolution": 8, "steps": 3} | mistake)
