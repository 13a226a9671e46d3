"""Decides which of a source's images train, and which are held out."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from vitrail.errors import UserError
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.survey import Reading, Split, Survey, find, reading
from vitrail.pipeline.sampling import groups
from vitrail.pipeline.sampling.slices import KEY
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.splits import split_of

_FEWEST_FOLDERS = 4  # where folders are not classes, fewer than this are the parts of a download, not subjects


@dataclass(frozen=True)
class Splits:
    """The names of the source's splits in each role. With no `val`, a slice of `train` is held out by `slice_by`."""

    train: str
    val: str | None
    test: str | None
    slice_by: str = KEY
    lone_classes: Sequence[int] = ()  # those with too little to be on both sides of that slice


def survey_and_split(source: str, options: PackOptions, without: Collection[str]) -> tuple[Survey, Splits]:
    """Return what the source holds, and how a job should divide it."""
    files = find(source, options, without)
    with tempfile.TemporaryDirectory() as folder, reading(source, files, options, folder, spools=False) as read:
        survey = read.survey
        train, val, test = _roles(survey)
        if val is not None or not survey.classes or survey.splits[train].samples > groups.MOST_SAMPLES:
            return survey, Splits(train, val, test)
        slice_by, groups_by_class = _grouping(Counter(_folders(read, train)), survey.class_names)
    lone = sorted(label for label, count in groups_by_class.items() if count == 1)
    return survey, Splits(train, None, test, slice_by, lone)


def split_for_targets(survey: Survey, rows_by_split: dict[str, int]) -> tuple[Survey, Splits]:
    """Return the survey of unlabelled images with a label file's splits, unless it has its own, and their roles."""
    if len(survey.splits) == 1 and len(rows_by_split) > 1:
        survey = replace(survey, splits={name: Split(rows, [], False) for name, rows in rows_by_split.items()})
    return survey, Splits(*_roles(survey))


def _roles(survey: Survey) -> tuple[str, str | None, str | None]:
    """Return the splits for training, validation and testing. Of several with one role, the largest has it."""
    labelled = [name for name, split in survey.splits.items() if any(split.class_counts)] or list(survey.splits)
    labelled.sort(key=lambda name: -survey.splits[name].samples)

    def largest_named(*words: str | None) -> str | None:
        return next((name for name in labelled if split_of(name) in words), None)

    val, test = largest_named("val", "valid", "validation", "dev"), largest_named("test", "testing", "eval")
    if (train := largest_named("train", "training")) is not None:
        return train, val, test
    if (train := largest_named("trainval")) is not None:
        return train, None, test  # it holds the validation images too
    unknown = [name for name in labelled if split_of(name) is None]
    if len(unknown) > 1:
        raise UserError(
            f"The folders {some(unknown)} are read as splits, and none is named train. Say what they are with "
            "--layout: '*/{class}' if they are all to train on, or '{class}/*' if they are the classes."
        )
    if unknown:
        return unknown[0], val, test
    if val is not None:
        return val, None, test
    raise UserError(
        f"The only labelled images are in the split {test!r}, and a test split is never trained on. If these are "
        "your training images, rename it."
    )


def _folders(read: Reading, split: str) -> Iterator[tuple[str, int]]:
    """Yield the folder and the class of each of a split's images, once for each of its labels."""
    for origin, entry in read.plan.entries():
        assigned = read.assign(origin, entry)
        if not assigned or assigned[0] != split:
            continue
        labels = assigned[1]
        if labels is None:
            continue
        folder = (entry.file or entry.path).rpartition("/")[0]
        for label in labels if isinstance(labels, tuple) else [labels]:
            yield folder, label


def _grouping(images: Counter[tuple[str, int]], class_names: Sequence[str] | None) -> tuple[str, Counter[int]]:
    """Return the `slice_by` for images that are counted by folder and class, and each class's number of groups.

    The images of one subfolder are often of one patient, scene or video, so they stay together where most classes
    have enough subfolders to be on both sides.
    """
    subfolder_of = {
        (folder, label): groups.below_class_folder(folder, class_names[label] if class_names else str(label))
        for folder, label in images
    }
    fewest = 1
    if None in subfolder_of.values():  # the classes are not folders
        subfolder_of, fewest = {(folder, label): folder for folder, label in images}, _FEWEST_FOLDERS
    image_counts, group_counts = Counter[int](), Counter[int]()
    subfolders = defaultdict[int, set[str]](set)
    for (folder, label), count in images.items():
        image_counts[label] += count
        if subfolder := subfolder_of[folder, label]:
            subfolders[label].add(subfolder)
        else:
            group_counts[label] += count  # an image outside any subfolder is a group of its own
    group_counts.update({label: len(names) for label, names in subfolders.items()})
    divisible = sum(count > 1 for count in group_counts.values())
    if len(set().union(*subfolders.values())) >= fewest and 2 * divisible >= len(group_counts):
        return groups.SUBFOLDER, group_counts
    return groups.CONTENT, image_counts
