"""Whether `pack` would leave out so much of a source that the rest is no longer the dataset that was meant."""

from collections import Counter
from collections.abc import Collection, Mapping

from vitrail.errors import counted
from vitrail.pipeline.pack import inputs
from vitrail.pipeline.pack.contents import SourceContents
from vitrail.pipeline.pack.labelling import FOLDERS, Labelling
from vitrail.pipeline.sources import kinds
from vitrail.pipeline.sources.account import Account, describe_loss, some
from vitrail.pipeline.sources.class_names import spelling_key
from vitrail.pipeline.sources.classes import Value
from vitrail.pipeline.sources.label_files import SideLabels
from vitrail.pipeline.sources.labels import values_of


def excuse_rows_of_other_splits(side: SideLabels, root: str) -> None:
    """Mark the rows whose images lie in a split beside `root` as not lost.

    One label file often serves `train/` and `val/`, of which only one is being packed.
    """
    if not side.lost_rows():
        return
    for folder in inputs.sibling_splits(root):
        if folder != root:
            for listed in inputs.walk(folder, Account()):
                for path in filter(kinds.is_image, listed):
                    side.excuse(path)


def describe_losses(
    contents: SourceContents,
    labelling: Labelling,
    kept: Mapping[str, int],
    lost: Counter[str],
    labels: Mapping[str, Collection[Value]],
) -> str | None:
    """Return a sentence on the first loss that is too great: of a file in a series, a class, or 5% of the images.

    `kept` and `lost` count each split's images, and `labels` has the labels of those that are kept.
    """
    if contents.missing:
        names = [url.rpartition("/")[2] for url in contents.missing]
        return f"{counted(len(names), 'numbered file')} would be left out, being missing: {some(names)}."
    lost, lost_classes = Counter(lost), set()
    present = {split: {spelling_key(str(label)) for label in values} for split, values in labels.items()}
    for origin, count in contents.unusable.items():
        place = labelling.places[origin]
        split = labelling.spelling_of(place.split)
        lost[split] += 0 if place.skip else count
        if place.name and spelling_key(place.name) not in present.get(split, ()):
            lost_classes.add(f"{split}/{place.name}" if split else place.name)
    anywhere = set[str]().union(*present.values())
    label_files = [] if labelling.labels_from == FOLDERS else list(labelling.files.values())
    for side in label_files:
        for row in side.lost_rows():
            lost_classes |= {str(label) for label in values_of(row.label) if spelling_key(str(label)) not in anywhere}
            if row.split:
                lost[labelling.spelling_of(row.split)] += 1
    if overall := describe_loss(contents.account.lost, sum(kept.values())):
        return overall
    if lost_classes:
        return f"Every image of {counted(len(lost_classes), 'class')} would be left out: {some(sorted(lost_classes))}."
    losses = (describe_loss(lost[split], kept[split], f"the split {split or 'other'!r}") for split in sorted(kept))
    return next(filter(None, losses), None)
