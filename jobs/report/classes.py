"""An evaluation's breakdown as a page shows it: scores by class, confusions and the most confident mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass

from vitrail.jobs.output.breakdown import Breakdown

MOST_IN_MATRIX = 24  # classes; past that the worst pairs are listed
MOST_ROWS = 24  # in sight
MOST_FOLDED = 2000
MOST_NAMED = 20

_TITLES = {"top1": "Top-1", "f1": "F1"}


@dataclass(frozen=True)
class ClassRow:
    """One class's row in the table of scores."""

    name: str
    images: int
    predicted: int
    scores: Sequence[float | None]  # the first is the one that rows are sorted by


@dataclass(frozen=True)
class Pair:
    """One cell of the confusion matrix: the images of class `label` that were predicted as `guess`."""

    label: str
    guess: str
    images: int
    share: float  # of the label's images
    is_right: bool


@dataclass(frozen=True)
class ClassScores:
    """The values that the templates need to show one evaluation class by class."""

    title: str
    scores: str
    breakdown: Breakdown
    columns: Sequence[str]
    rows: Sequence[ClassRow]  # of the classes present, the worst first
    absent: int  # classes that were predicted and have no image
    matrix: Sequence[Sequence[Pair]]  # empty where there are too many classes, or several labels on an image
    pairs: Sequence[Pair]


def view(title: str, scores: str, breakdown: Breakdown) -> ClassScores:
    """Arrange a breakdown for the page: the worst classes first, and a confusion matrix or the worst pairs."""
    by_class = breakdown.by_class
    images, predicted = by_class["images"], by_class["predicted"]
    columns = [name for name in by_class if name not in ("images", "predicted")]
    if breakdown.multi_label:
        columns.sort(key=lambda name: name != "average_precision")
    else:
        columns.remove("recall")  # it is top-1
    worst_first = sorted(breakdown.present, key=lambda number: (by_class[columns[0]][number], -images[number]))
    counts = {(label, guess): count for label, guess, count in breakdown.confusions}

    def pair(label: int, guess: int) -> Pair:
        count = round(by_class["top1"][label] * images[label]) if label == guess else counts.get((label, guess), 0)
        return Pair(breakdown.name(label), breakdown.name(guess), count, count / images[label], label == guess)

    involved = [number for number in range(len(images)) if images[number] or predicted[number]]
    has_matrix = len(involved) <= MOST_IN_MATRIX and not breakdown.multi_label
    matrix, pairs = [], []
    if has_matrix:
        matrix = [[pair(label, guess) for guess in involved] for label in breakdown.present]
    else:
        most_pairs = min(MOST_ROWS, max(10, len(worst_first)))
        pairs = [pair(label, guess) for label, guess in list(counts)[:most_pairs]]
    return ClassScores(
        title,
        scores,
        breakdown,
        [_TITLES.get(name, name.replace("_", " ").capitalize()) for name in columns],
        [
            ClassRow(breakdown.name(n), images[n], predicted[n], [by_class[name][n] for name in columns])
            for n in worst_first
        ],
        len(involved) - len(worst_first),
        matrix,
        pairs,
    )
