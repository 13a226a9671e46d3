"""Places for `slice_by: content` and `subfolder`: related images share one, and every class is spread out.

Each image gets a place in [0, 1), and a slice keeps the places within its bounds. Users' stored results follow from
these places, so they never change.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.rng import key, scramble
from vitrail.pipeline.sources.class_names import folded

CONTENT, SUBFOLDER = "content", "subfolder"
MOST_SAMPLES = 2**24  # groups are found in memory
_MOST_MERGED = 8  # subfolders that share images

# Each class has a group at each of these places, as far as its groups go. So it is in a slice around the middle (the
# training set), then in one that ends at 1, then in one that starts at 0.
_PINNED_PLACES = (0.5, float(np.nextafter(1, 0)), 0.0)


def group_places(index: Index, by: str) -> NDArray[np.float64]:
    """Return the place of each of the index's samples."""
    if index.samples > MOST_SAMPLES:
        raise UserError(f"`{by}` takes up to {MOST_SAMPLES:,} images, and there are {index.samples:,}. Use `key`.")
    ids = np.arange(index.samples)
    labels, contents = index.labels(ids), index.fingerprints(ids)
    hashes = contents
    if by == SUBFOLDER:
        folders = _subfolders(index, labels)
        folder_hashes = {folder: key("subfolder", folder) for folder in set(folders) if folder}
        # An image that is in no subfolder is grouped by its content.
        hashes = np.array(
            [folder_hashes.get(folder, content) for folder, content in zip(folders, contents, strict=True)], np.uint64
        )
        hashes = _merge_groups(hashes, contents)
    group_hashes, group_of = np.unique(hashes, return_inverse=True)
    places = (scramble(group_hashes + key("group")) >> np.uint64(11)) * 2.0**-53
    return _spread_classes(places, group_of, labels if index.classes else np.zeros_like(labels))[group_of]


def below_class_folder(folder: str, class_name: str) -> str | None:
    """Return the part of a folder's path that follows the class's name: "" if none does, None if it lacks the name."""
    parts = [*folder.split("/"), ""]
    return next((below for part, below in itertools.pairwise(parts) if folded(part) == folded(class_name)), None)


def _subfolders(index: Index, labels: NDArray[np.int32]) -> list[str]:
    """Return the name of each image's folder below its class's folder, or "" if it lies right in that.

    Where the classes are not folders, an image's subfolder is the one that holds it.
    """
    table = index.names(np.arange(index.samples))
    names = zip(table["file"].to_pylist(), table["key"].to_pylist(), strict=True)
    folders = [(file or name).rpartition("/")[0] for file, name in names]
    pairs = list(zip(folders, labels[:, 0].tolist(), strict=True))
    subfolder_of = {}
    for folder, label in set(pairs):
        class_name = index.class_names[label] if index.class_names and label >= 0 else str(label)
        if (subfolder := below_class_folder(folder, class_name)) is None:
            return folders
        subfolder_of[folder, label] = subfolder
    return [subfolder_of[pair] for pair in pairs]


def _merge_groups(hashes: NDArray[np.uint64], contents: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Give groups that have an image in common the lowest of their hashes.

    A placeholder image in every folder would merge them all. So where many are linked, only the copies move.
    """
    copies_moved = _lowest_among_equals(hashes, contents)
    merged = copies_moved
    while True:
        wider = _lowest_among_equals(_lowest_among_equals(merged, hashes), contents)
        if np.array_equal(merged, wider):
            break
        merged = wider
    _, firsts = np.unique(hashes, return_index=True)
    merged_hashes, folders = np.unique(merged[firsts], return_counts=True)
    return np.where(np.isin(merged, merged_hashes[folders > _MOST_MERGED]), copies_moved, merged)


def _lowest_among_equals(values: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Replace each value by the lowest of those that have its key."""
    distinct, which = np.unique(keys, return_inverse=True)
    lowest = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, which, values)
    return lowest[which]


def _spread_classes(
    places: NDArray[np.float64], group_of: NDArray[np.intp], labels: NDArray[np.int32]
) -> NDArray[np.float64]:
    """Move each class's nearest group to each pinned place. In a large class, that changes no group's side."""
    samples, columns = np.nonzero(labels >= 0)
    distinct_pairs = np.unique(labels[samples, columns] * np.int64(len(places)) + group_of[samples])
    classes, groups = np.divmod(distinct_pairs, len(places))
    class_starts = np.flatnonzero(np.diff(classes)) + 1
    groups_by_class = sorted(np.split(groups, class_starts), key=len)  # rare classes choose first
    pins = np.full(len(places), np.nan)
    for pin in _PINNED_PLACES:
        for class_groups in groups_by_class:
            free = class_groups[np.isnan(pins[class_groups])]
            if len(free) and pin not in pins[class_groups]:
                pins[free[np.abs(places[free] - pin).argmin()]] = pin
    return np.where(np.isnan(pins), places, pins)
