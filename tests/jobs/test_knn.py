"""kNN, against scikit-learn and against itself on more workers."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from tests.jobs import local
from tests.jobs.samples import digits_job, trial_of
from vitrail.errors import UserError
from vitrail.jobs.output import journal, scores
from vitrail.model import create, load
from vitrail.model.evaluation import knn
from vitrail.model.training.settings import Execution
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.sampling.sampler import EvalSampler

ALONE = SimpleNamespace(rank=0, size=1)


def oracle(features, labels, k=20, temperature=0.07):
    def weights(distances):
        return np.exp((1 - distances) / temperature)

    return KNeighborsClassifier(k, weights=weights, metric="cosine").fit(features.astype(float), labels)


def neighbours(world, features, labels, queries, k):
    """Workers take turns at runs of 50 samples, as they do at a dataset's."""
    bank = knn.Bank(world, labels.shape[1])
    for ids in np.array_split(np.arange(len(features)), range(50, len(features), 50))[world.rank :: world.size]:
        bank.add(torch.tensor(features[ids]), ids, labels[ids])
    return bank.nearest(torch.tensor(np.roll(queries, world.rank, 0)), k)


@pytest.mark.parametrize(("k", "temperature"), [(1, 0.07), (20, 0.07), (200, 1)])
def test_the_vote_is_scikit_learns(monkeypatch, k, temperature):
    monkeypatch.setattr(knn, "BLOCK", 128)
    x, y = load_digits(return_X_y=True)
    guesses = knn.vote(neighbours(ALONE, x[:1400], y[:1400, None], x[1400:], k), 10, temperature)
    np.testing.assert_array_equal(guesses, oracle(x[:1400], y[:1400], k, temperature).predict(x[1400:]))


def test_a_neighbour_votes_once_for_each_of_its_labels_and_a_draw_goes_to_the_lowest_class():
    x, labels = np.ones((3, 4)), np.array([[3, 3], [1, 2], [2, -1]])
    assert [knn.vote(neighbours(ALONE, x, labels, x[:1], k), 4, 1e-4)[0] for k in (1, 2, 3)] == [3, 1, 2]


def ties_and_a_task(world, arguments, task):
    local.run(task, world)
    return neighbours(world, *arguments)


def test_a_stage_and_a_probe_give_scikit_learns_score_on_any_number_of_workers(digits, tmp_path, local_run):
    probe = {"train": "train", "eval": ["test"], "k": 7}
    job = digits_job(digits, tmp_path, probes={"near": probe | {"every": 6}})
    job["stages"]["near"] = {"kind": "knn", "from": "pre"} | probe
    stages = local_run(job)["stages"]
    task, network = local_run.tasks[-1], load(stages["pre"]["weights"])

    def features_and_labels(dataset):
        [batch] = read(
            EvalSampler(dataset, dataset.samples, one_view(8, Crop("squash"))), range(1, 2), range(dataset.samples)
        )
        with torch.no_grad():
            features = network.features(torch.tensor(batch.images).permute(0, 3, 1, 2) / 127.5 - 1)
        return features.numpy(), batch.labels[:, 0]

    [vote] = task.scorings
    expected = oracle(*features_and_labels(vote.support), k=7).score(*features_and_labels(*vote.queries))
    assert stages["near"]["metrics"] == {"test/top1": expected, "test/seen": 0}
    assert stages["pre"]["metrics"]["test/knn_top1"] == expected != stages["pre"]["metrics"]["test/top1"]
    assert list(journal.history(stages["pre"]["folder"])["test/knn_top1"]) == [6, 12]

    # Five vectors, 24 times each: every cut falls among equals, and the third worker's share is smaller than k.
    random = np.random.default_rng(0)
    distinct, which = random.normal(size=(5, 33)).astype(np.float32), random.permutation(120) % 5
    arguments = distinct[which], random.integers(0, 9, (120, 1)), distinct, 30
    task = dataclasses.replace(task, folder=str(tmp_path / "three"), execution=Execution(parallel="fsdp"))
    found = local.together(3, ties_and_a_task, arguments, task)
    np.testing.assert_array_equal(found, neighbours(ALONE, *arguments))
    np.testing.assert_array_equal(found[:, :24, 1], [np.flatnonzero(which == each) for each in range(5)])
    assert scores.stored(task)[0] == {"test/top1": expected, "test/seen": 0}


@pytest.mark.parametrize(
    ("probes", "message"),
    [
        ({"a": {"kind": "kn"}}, "probes.a: kind cannot be `kn`.*knn"),
        ({"a": {"kind": "knn", "shots": 5}}, "probes.a: unknown key `shots`"),
        ({"a": {"k": 0}}, "probes.a.k: should be greater"),
        ({"a": {"k": 398, "train": "test"}}, "test has only 397 images"),
        ({"a": {"k": 3}, "b": {"temperature": 1}}, "two of its probes give test/knn_top1"),
    ],
)
def test_a_probe_that_cannot_work_is_refused(digits, probes, message):
    probes = {name: {"train": "train", "eval": "test"} | probe for name, probe in probes.items()}
    with pytest.raises(UserError, match=message):
        trial_of(digits_job(digits, "/unused", probes=probes))


@pytest.mark.parametrize("kind", ["knn", "fewshot"])
def test_a_probe_fitted_to_unlabelled_images_is_refused(digits, kind):
    job = digits_job(digits, "/unused", probes={"a": {"kind": kind, "train": "bare", "eval": "test"}})
    job["datasets"]["bare"] = {"shards": job["datasets"]["test"], "label": "none"}
    with pytest.raises(UserError, match="bare has no labels"):
        trial_of(job)


@pytest.mark.parametrize("kind", ["knn", "fewshot"])
def test_features_that_are_not_finite_get_no_score(digits, tmp_path, local_run, kind):
    network = create("ViT-Ti/4", resolution=8, classes=0, width=8, depth=1, heads=1, mlp=8)
    tensors = {name: tensor * np.nan for name, tensor in network.state_dict().items()}
    save_weights(str(tmp_path / "nan"), Card(network.architecture), tensors)
    stage = {"kind": kind, "from": str(tmp_path / "nan"), "train": "test", "eval": ["test"]}
    with pytest.raises(UserError, match=r"The features of \d+ images of test are not finite"):
        local_run(digits_job(digits, tmp_path / "out") | {"stages": {"probe": stage}})
