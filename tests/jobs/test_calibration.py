"""`calibrate`, the expected calibration error, and `probabilities: true`."""

import dataclasses

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.optimize
import scipy.special
import torch
from sklearn.metrics import f1_score

from tests.jobs.samples import digits_job, finetune
from vitrail.model.evaluation.calibration import fit_temperature, fit_thresholds
from vitrail.model.weights.store import open_weights, save_weights


def calibration_error(probabilities, labels):
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.ceil(confidence * 15).astype(int)
    return np.abs(np.bincount(bins, is_right - confidence)).sum() / len(labels)


@pytest.mark.parametrize("scale", [0.2, 1, 6])
def test_the_temperature_is_scipys(scale):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(2000, 6))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)

    def loss(temperature):
        return -scipy.special.log_softmax(scale * logits / temperature, 1)[np.arange(2000), labels].mean()

    expected = scipy.optimize.minimize_scalar(loss, bounds=(0.01, 100), options={"xatol": 1e-8}).x
    is_label = torch.from_numpy(np.eye(6, dtype=bool)[labels])
    assert fit_temperature(torch.from_numpy(scale * logits), is_label) == pytest.approx(expected, rel=1e-4)


def test_each_threshold_gives_the_best_f1():
    random = np.random.default_rng(0)
    is_label = random.random((80, 3)) < [0.1, 0.4, 0.8]
    logits = 1.5 * is_label + random.normal(size=is_label.shape) - 3
    thresholds = fit_thresholds(torch.from_numpy(logits), torch.from_numpy(is_label))
    for truth, chances, threshold in zip(is_label.T, scipy.special.expit(logits).T, thresholds, strict=True):
        best = max(f1_score(truth, chances >= cut) for cut in chances)
        assert f1_score(truth, chances > threshold) == pytest.approx(best)


def test_it_mends_too_much_and_too_little_confidence_and_changes_no_guess(digits, tmp_path, local_run):
    job = digits_job(digits, tmp_path / "first", steps=150, log_every=50)
    trained = open_weights(local_run(job)["stages"]["pre"]["weights"])
    for scale in (5, 0.3):
        tensors = {name: tensor * (scale if name.startswith("head.") else 1) for name, tensor in trained.tensors()}
        save_weights(start := str(tmp_path / f"times-{scale}"), dataclasses.replace(trained.card), tensors)
        job["output"] = str(tmp_path / f"run-{scale}")
        job["datasets"] |= {
            name: {"shards": str(digits / "test"), "slice": part}
            for name, part in {"fit": [0, 0.5], "held": [0.5, 1]}.items()
        }
        still = {"head": "keep", "steps": 1, "optimizer": {"name": "sgd", "lr": 1e-12}, "eval": ["fit", "held"]}
        job["stages"] = {"plain": finetune(start, **still), "fitted": finetune(start, calibrate="fit", **still)}
        job["stages"]["rows"] = {"kind": "predict", "from": "fitted", "data": "held", "probabilities": True}
        stages = local_run(job)["stages"]
        before, after = stages["plain"]["metrics"], stages["fitted"]["metrics"]
        assert after["held/ece"] < 0.7 * before["held/ece"] and after["held/top1"] == before["held/top1"]
        assert (open_weights(stages["fitted"]["weights"]).card.calibration.temperature > 1) == (scale > 1)
        rows = pq.read_table(stages["rows"]["predictions"]["held"]).to_pydict()
        expected = calibration_error(np.array(rows["probabilities"]), np.array(rows["labels"])[:, 0])
        assert after["held/ece"] == pytest.approx(expected, abs=1e-5)
