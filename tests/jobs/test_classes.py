"""`head: keep`, `class_weights`, and a loss of the user's own."""

import sys

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from tests.jobs.samples import curve, digits_job, finetune, save, task_of
from vitrail.errors import UserError
from vitrail.model.objectives.classification.loss import ClassificationLoss

LOSSES = """
import torch

def own(logits, targets):
    return -(targets * logits.log_softmax(1)).sum(1)

def mean(logits, targets):
    return own(logits, targets).mean()

def relative(logits, targets):
    return own(logits, targets) / own(logits, targets).sum()
"""


def test_a_kept_head_goes_on_from_where_it_was(local_run, digits, tmp_path):
    job = digits_job(digits, tmp_path, steps=60, loss="sigmoid", head_bias=-2)
    job["stages"]["kept"] = finetune(head="keep", optimizer={"lr": 0})
    job["stages"]["new"] = finetune(optimizer={"lr": 0})
    pre, kept, new = (stage["metrics"] for stage in local_run(job)["stages"].values())
    assert kept == pytest.approx(pre) and new["test/top1"] < 0.2 < pre["test/top1"]


def test_a_head_cannot_be_kept_for_other_classes(digits, photos, tmp_path):
    job = digits_job(digits, tmp_path)
    job["datasets"]["other"] = str(photos)
    job["stages"]["kept"] = finetune(head="keep", train="other", eval=[])
    with pytest.raises(UserError, match="`head: keep` cannot be used"):
        task_of(job, tmp_path)
    with pytest.raises(UserError, match="needs `from` to name weights"):
        task_of(digits_job(digits, tmp_path, head="keep"), tmp_path)


def test_balanced_weights_are_scikit_learns_for_the_slice_that_trains(digits, tmp_path):
    job = digits_job(digits, tmp_path, class_weights="balanced")
    job["datasets"]["train"] = {"shards": job["datasets"]["train"], "limit": 60}
    task = task_of(job, tmp_path)
    [dataset] = task.training.sampler.datasets
    labels = dataset.labels(dataset.ids(np.arange(60)))[:, 0]
    expected = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    assert np.array(task.loss_fn.class_weights)[np.unique(labels)] == pytest.approx(expected) and expected.std() > 0.1


def test_class_weights_scale_an_images_loss():
    logits, labels = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3
    targets, weights = functional.one_hot(labels).float(), torch.tensor([1.0, 2, 5])
    plain = ClassificationLoss().losses(logits, targets)
    torch.testing.assert_close(
        ClassificationLoss(class_weights=(1, 2, 5)).losses(logits, targets), plain * weights[labels]
    )
    by_hand = -(weights * targets * functional.logsigmoid(logits) + (1 - targets) * functional.logsigmoid(-logits))
    torch.testing.assert_close(ClassificationLoss("sigmoid", 0, (1, 2, 5)).losses(logits, targets), by_hand.sum(1))


def test_weights_change_training_and_not_the_scores(local_run, digits, tmp_path):
    job = digits_job(digits, tmp_path, steps=2, optimizer={"lr": 0}, sweep={"class_weights": [None, [3] * 10]})
    plain, tripled = local_run(job)["stages"]["pre"]["trials"]
    assert curve(tripled["folder"])[1] == pytest.approx(3 * curve(plain["folder"])[1])
    assert tripled["metrics"] == plain["metrics"]


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """Saves a job beside a module of losses."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "my_losses.py").write_text(LOSSES)
    yield lambda job: save(job, tmp_path / "job.yaml")
    sys.modules.pop("my_losses", None)


def test_a_users_loss_trains_and_an_edit_to_it_is_noticed(local_run, digits, tmp_path, beside):
    file = beside(digits_job(digits, tmp_path / "out", steps=4, sweep={"loss": ["softmax", "my_losses:own"]}))
    ours, theirs = local_run(file)["stages"]["pre"]["trials"]
    assert curve(theirs["folder"]) == pytest.approx(curve(ours["folder"]))
    assert theirs["metrics"] == pytest.approx(ours["metrics"], abs=1e-5)
    (tmp_path / "my_losses.py").write_text(LOSSES.replace("return -(", "return -2 * ("))
    assert [trial["reused"] for trial in local_run(file)["stages"]["pre"]["trials"]] == [True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "my_losses:mean"}, r"one loss for each of 3 images, not \[\]"),
        ({"loss": "my_losses:relative"}, "depend on the other images"),
        ({"loss": "my_losses:missing"}, "Cannot import the loss"),
        ({"loss": "sigmod"}, "Did you mean `sigmoid`"),
        ({"class_weights": [1, 2]}, "has 2 numbers for 10 classes"),
        ({"class_weights": [1, -2]}, "should be `balanced`, or a list"),
    ],
)
def test_a_mistake_is_named(digits, tmp_path, beside, settings, message):
    with pytest.raises(UserError, match=message):
        task_of(beside(digits_job(digits, tmp_path / "out", **settings)), tmp_path)
