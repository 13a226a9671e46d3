"""Every metric against scikit-learn, on one worker and on three."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn import metrics as oracle
from torch.utils._python_dispatch import TorchDispatchMode

from tests.jobs import local
from vitrail.model.evaluation import mistakes
from vitrail.model.evaluation.metrics import Outputs, Problem, Tally, average_precision
from vitrail.model.objectives.classification.loss import ClassificationLoss

CLASSES, IMAGES = 9, 101
CASES = [
    (loss, multi_label, tied, second_pass)
    for loss in ("softmax", "sigmoid")
    for multi_label in (False, True)
    for tied in (False, True)
    for second_pass in (False, True)
]


def drawn(multi_label, tied):
    """Unbalanced classes, of which 7 is predicted but absent, 8 is neither, and 6 is present but never predicted."""
    random = np.random.default_rng(2 * multi_label + tied)
    labels = random.choice(7, (IMAGES, 3 if multi_label else 1), p=np.arange(7, 0, -1) / 28).astype(np.int32)
    labels[:, 1:][labels[:, 1:] <= np.maximum.accumulate(labels, 1)[:, :-1]] = -1
    labels[0, 0], labels[0, 1:] = 6, -1
    if multi_label:
        labels[1::10] = -1
    targets = (labels[:, :, None] == np.arange(CLASSES)).any(1)
    logits = (random.normal(-1, 1.5, targets.shape) + 2 * targets).astype(np.float32)
    logits[:, [6, 8]] -= 20
    if tied:  # whole numbers, zeros of both signs, and equal rows
        logits = np.round(logits / 2)[random.integers(30, size=IMAGES)]
    return logits, labels, targets, random.random(IMAGES) > 0.1


def measure(world, loss, multi_label, tied, second_pass):
    logits, labels, targets, decoded = drawn(multi_label, tied)
    own = np.arange(IMAGES)[world.rank :: world.size]
    problem = Problem(
        ClassificationLoss(loss), CLASSES, multi_label, average_precision.MOST_KEPT if second_pass else IMAGES
    )
    passes = []

    def batches():
        for ids in np.array_split(own, 4):
            passes.append(1 / 4)
            columns = (torch.tensor(each[ids]).float() for each in (logits, targets, decoded))
            yield ids, Outputs(*columns, most_labels=labels.shape[1])

    tally, wrong = Tally(problem), mistakes.Mistakes(problem)
    for ids, outputs in batches():
        tally.update(outputs)
        wrong.update(outputs, ids, labels[ids])
    scores = tally.result(world, (outputs for _, outputs in batches()))
    assert sum(passes) == 1 + (second_pass and "map" in scores)
    return scores, *wrong.result(world)


def measure_all(world):
    if world.size > 1:
        mistakes._MOST_WAITING = 10  # in a process of its own
    return {case: measure(world, *case) for case in CASES}


@pytest.fixture(scope="module", params=[1, 3])
def measured(request):
    if request.param > 1:
        return local.together(request.param, measure_all)
    with local.alone() as world:
        return measure_all(world)


def expected(loss, multi_label, tied):
    logits, _, targets, decoded = drawn(multi_label, tied)
    labelled, guesses = decoded & targets.any(1), logits.argmax(1)
    hits, present = targets[np.arange(IMAGES), guesses], targets[decoded].any(0)
    found = {"top1": hits[labelled].mean(), "count": labelled.sum()}
    thresholded = multi_label and loss == "sigmoid"
    counted = decoded if thresholded else labelled
    if multi_label:
        found["balanced_top1"] = np.mean([hits[decoded & column].mean() for column in targets.T[present]])
        predicted = (logits > 0 if thresholded else np.eye(CLASSES, dtype=bool)[guesses])[counted]
        either = np.flatnonzero(present | predicted.any(0))
        found["macro_f1"] = oracle.f1_score(targets[counted], predicted, labels=either, average="macro")
    else:
        pairs = targets.argmax(1)[labelled], guesses[labelled]
        with warnings.catch_warnings(action="ignore"):  # of the class that is predicted but absent
            found["balanced_top1"] = oracle.balanced_accuracy_score(*pairs)
        found["macro_f1"] = oracle.f1_score(*pairs, average="macro")
    if multi_label or loss == "sigmoid":
        scores = torch.tensor(logits).log_softmax(1).numpy() if loss == "softmax" else logits
        found["map"] = oracle.average_precision_score(targets[counted][:, present], scores[counted][:, present])
    return found


def test_the_metrics_equal_scikit_learns(measured):
    for case, (scores, _, _) in measured.items():
        values = {name: score.value for name, score in scores.items() if name not in ("top5", "loss", "ece")}
        assert values == pytest.approx(expected(*case[:3]), abs=1e-12), case


def test_scores_by_class_equal_scikit_learns(measured):
    logits, labels, _, decoded = drawn(False, False)
    pairs = labels[decoded, 0], logits.argmax(1)[decoded]
    scores = measured["softmax", False, False, False][0]
    columns = scores["macro_f1"].by_class | scores["balanced_top1"].by_class
    wanted = oracle.precision_recall_fscore_support(*pairs, labels=range(CLASSES), zero_division=np.nan)
    np.testing.assert_allclose([columns[name] for name in ("precision", "recall", "f1", "images")], wanted)
    assert columns["images"][6] > 0 == columns["predicted"][6] and columns["predicted"][7] > 0 == columns["images"][7]


def test_confusions_and_the_most_confident_mistakes(measured):
    for (loss, multi_label, tied, _), (_, confusions, worst) in measured.items():
        logits, labels, targets, decoded = drawn(multi_label, tied)
        guesses = logits.argmax(1)
        wrong = np.flatnonzero(decoded & targets.any(1) & ~targets[np.arange(IMAGES), guesses])
        pairs = Counter((label, guesses[i]) for i in wrong for label in labels[i] if label >= 0)
        assert {(label, guess): images for label, guess, images in confusions} == pairs
        exact = torch.tensor(logits).double()
        chances = (exact.softmax(1) if loss == "softmax" else exact.sigmoid()).amax(1).numpy()
        assert [each.probability for each in worst] == pytest.approx(sorted(chances[wrong], reverse=True)[:24])
        assert all(each.id in wrong and each.guess == guesses[each.id] for each in worst)


def test_a_guess_is_right_if_it_is_among_the_labels():
    logits = torch.arange(7.0).repeat(5, 1)  # the best five are classes 6 down to 2
    targets = torch.zeros(5, 7)
    for row, labels in enumerate([[0, 6], [2], [1], [], [6]]):
        targets[row, labels] = 1
    tally = Tally(Problem(ClassificationLoss(), 7, True, 5))
    tally.update(Outputs(logits, targets, torch.tensor([1.0, 1, 1, 1, 0]), most_labels=2))
    with local.alone() as world:
        found = tally.result(world, ())
    assert [found[name].value for name in ("top1", "top5", "count")] == [1 / 3, 2 / 3, 3]


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_at_21843_classes_no_batch_is_read_back_and_nothing_is_larger_than_one():
    problem = Problem(ClassificationLoss("sigmoid"), 21_843, True, 50_000)
    tally, wrong = Tally(problem), mistakes.Mistakes(problem)
    shapes = (128, 21_843), (128, 21_843), (128,)
    outputs = Outputs(*(torch.empty(shape, device="meta") for shape in shapes), most_labels=3)  # they hold no values
    with Largest() as largest:
        for _ in range(2):
            tally.update(outputs)
            wrong.update(outputs, np.arange(128), np.zeros((128, 3), np.int32))
    assert largest.values == 128 * 21_843
