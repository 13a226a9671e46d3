"""The classes of a source whose folders name them."""

from collections import Counter
from collections.abc import Mapping

from vitrail.errors import UserError
from vitrail.pipeline.pack import folder_names
from vitrail.pipeline.pack.contents import SourceContents
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.class_names import merge_spellings, spelling_key
from vitrail.pipeline.sources.classes import Classes, Value, compare_splits, describe_merged, match_spellings
from vitrail.pipeline.sources.labels import MAX_CLASSES
from vitrail.pipeline.sources.splits import role_of


def folder_classes(
    counts: Mapping[str, Counter[Value]], contents: SourceContents, root: str, siblings: Mapping[str, set[str]]
) -> Classes:
    """Return the classes, given each split's images by folder name. `siblings` are the splits beside `root`."""
    names = {str(name) for split_names in counts.values() for name in split_names}
    doubts = []
    if listed := contents.class_names:
        if classes := _as_listed(names, contents):
            return classes
        doubts.append(
            f"The folders name the classes, and not {contents.class_names_file}, which has {some(listed, most=3)}."
        )
    spellings = set(map(spelling_key, names))
    sibling_names = {
        split: set(filter(folder_names.may_be_class, split_names))
        for split, split_names in siblings.items()
        if spellings.intersection(map(spelling_key, split_names))
    }
    # Folders are not weighed by their images, so that splits which are packed apart come to the same spellings.
    by_split = {split: Counter(map(str, split_names.keys())) for split, split_names in counts.items()}
    own_split = root.rpartition("/")[2]
    if own_split in sibling_names:
        by_split = {split: Counter(split_names) for split, split_names in (sibling_names | {own_split: names}).items()}
        trained = {
            split: Counter[Value](split_names)
            for split, split_names in sibling_names.items()
            if role_of(split) == "train"
        }
        counts = trained | {own_split: sum(counts.values(), Counter[Value]())}
    merged = merge_spellings(by_split)
    renamed: dict[Value, str] = dict(merged.items())
    remedy = "If they are classes of their own, list all classes in a classnames.txt beside the data."
    doubts += describe_merged(merged) + compare_splits(counts, renamed, contents.where, remedy)
    names = set[str]().union(*by_split.values()) - merged.keys()
    if len(names) > MAX_CLASSES:
        raise UserError(f"{contents.where} is past the limit of {MAX_CLASSES:,} classes.")
    if len(names) == 1:
        doubts.append(
            f"There is only one class, {some(list(names))}. --labels, --label and --layout say where classes are."
        )
    numbers = tuple(map(str, range(len(names))))
    return Classes(numbers if names == set(numbers) else tuple(sorted(names)), renamed, doubts)


def _as_listed(names: set[str], contents: SourceContents) -> Classes | None:
    """Return the classes of `classnames.txt` if the folders have its names, or its line numbers from 0."""
    listed = tuple(contents.class_names or ())
    matched = match_spellings(names, listed)
    if matched.keys() == names:
        return Classes(listed, {name: listed_name for name, listed_name in matched.items() if name != listed_name})
    if all(name.isascii() and name.isdecimal() and len(name) < 10 and int(name) < len(listed) for name in names):
        return Classes(listed, lines={name: int(name) for name in names})
    if len(matched) > len(names) / 2:
        raise UserError(
            f"{contents.where} has the folders {some(sorted(names - matched.keys()))}, which are not in "
            f"{contents.class_names_file}. Rename them, or add them to it."
        )
    return None
