"""Which folders are splits and which are classes: as `--layout` says, or else as their names and shapes suggest."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from vitrail.errors import UserError
from vitrail.pipeline.pack import folder_names
from vitrail.pipeline.pack.folder_names import is_placeholder
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.class_names import is_no_name
from vitrail.pipeline.sources.splits import is_split_name, role_of, split_of

_NO_SPLIT = "in none of the splits. --layout says which folders are what"
_COPY = "in a folder that holds the classes once more. Move it away, or pack it alone"
_NOT_A_CLASS = "in a folder whose name is no class. If it is one, give --layout '{class}'"
_UNLABELLED = "in a folder of images that have no labels"


class Skip(NamedTuple):
    """Why images are left out."""

    reason: str
    lost: bool = True  # False where that is evidently what the user wants


class Place(NamedTuple):
    """The split and class that a folder gives its images, or the reason why they are left out."""

    split: str  # "" if there are none
    name: str | None  # the class
    skip: Skip | None = None


Places = dict[str, Place]  # by folder


class TwoReadings(UserError):
    """The folders can be read in two ways, and neither is the likelier."""


class Pattern:
    """A layout such as `{split}/*/{class}`."""

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = re.split(r"(\{[^{}]*\}|\*+)", text.replace("\\", "/").removeprefix("./").strip("/"))
        known = {"{split}": "(?P<split>[^/]+)", "{class}": "(?P<name>[^/]+)", "*": "[^/]*"}
        marks = [piece for piece in pieces[1::2] if piece != "*"]
        if not known.keys() >= set(marks) or len(set(marks)) < len(marks) or pieces.count("*") > 8 or not text:
            raise UserError(
                f"The layout {text!r} cannot be read. It has a part for each level of folders, with {{split}} and "
                "{class} once at most, and up to 8 of * for any name: '{split}/*/{class}'."
            )
        self.has_classes = "{class}" in marks
        self._regex = re.compile("".join(known.get(piece) or re.escape(piece) for piece in pieces) + r"(/|\Z)")

    def place(self, folder: str) -> Place:
        """Return the split and class of a folder under this layout."""
        path = "/".join(_parts(folder))
        if not path or not (match := self._regex.match(path)):
            return Place("", None, Skip(f"outside the layout {self.text}", lost=False))
        return Place(match.groupdict().get("split", ""), match.groupdict().get("name"))


def _parts(folder: str) -> list[str]:
    return [part for part in folder.split("/") if part not in ("", ".", "..")]


class _Tree:
    """The folders that hold images, from the first level at which they branch."""

    def __init__(self, folders: Iterable[str]) -> None:
        paths = {folder: _parts(folder) for folder in folders}
        # An archive usually wraps everything in one folder, with perhaps a picture or two beside the real content.
        start = 0
        while len({parts[start] for parts in paths.values() if parts[start:]}) == 1:
            if not any(parts[start + 1 :] for parts in paths.values()):
                break
            start += 1
        self.lead = "*/" * start
        self.paths = {folder: parts[start:] for folder, parts in paths.items()}
        self.inner: dict[str, set[str]] = defaultdict(set)
        for parts in self.paths.values():
            if len(parts) > 1:
                self.inner[parts[0]].add(parts[1])
        self.inner = dict(self.inner)
        # Of the top folders, `flat` hold images directly, `inner` has the subfolders, and `named` have a split's name.
        self.flat = {parts[0] for parts in self.paths.values() if len(parts) == 1}
        self.tops = self.flat | self.inner.keys()
        self.named = {top for top in self.tops if is_split_name(top)}

    def option(self, layout: str) -> str:
        return f"--layout '{self.lead}{layout}'"

    def sharing(self, tops: Collection[str]) -> set[str]:
        """Return the other top folders that have a subfolder of the same name as one of `tops` has."""
        names = {name for top in tops for name in self.inner.get(top, ()) if not is_placeholder(name)}
        return {top for top, subfolders in self.inner.items() if top not in tops and subfolders & names}

    def branches(self, top: str) -> bool:
        """Return whether a top folder has several subfolders, and no images of its own."""
        return top not in self.flat and len(self.inner[top]) > 1


def split_layout(folders: Iterable[str]) -> Places:
    """Return each folder's split and no class, for images whose labels come from elsewhere or that have none."""
    tree = _Tree(folders)
    others = tree.tops - tree.named
    holds_out = len(set(map(role_of, tree.named))) > 1
    mostly_splits = len(tree.named) > 1 and len(others) <= len(tree.named)
    divided = bool(tree.named) and (holds_out or mostly_splits or all(map(is_placeholder, others)))
    return {folder: Place(parts[0] if divided and parts else "", None) for folder, parts in tree.paths.items()}


def class_layout(sizes: Mapping[str, int]) -> Places:
    """Return each folder's split and class, given how many images it holds. Raises `TwoReadings`."""
    tree = _Tree(sizes)
    below = {name for names in tree.inner.values() for name in names}
    if len(below) > 1 and not (tree.flat or tree.named) and all(map(is_split_name, below)):
        return {
            folder: Place(parts[1], parts[0]) if parts else Place("", None, Skip(_NO_SPLIT))
            for folder, parts in tree.paths.items()
        }
    if splits := _splits(tree):
        return _place_in_splits(tree, splits, sizes)
    aside = {top for top in tree.tops if folder_names.is_unlabelled(top) or folder_names.is_extra(top)}
    if aside and len(tree.tops - aside) == 1:  # the one other folder may hold all the rest
        rest = {folder: sizes[folder] for folder, parts in tree.paths.items() if parts and parts[0] not in aside}
        return {folder: Place("", next(iter(parts), None)) for folder, parts in tree.paths.items()} | class_layout(rest)
    return _place_in_classes(tree.paths, sizes, tree.lead)


def _place_in_splits(tree: _Tree, splits: set[str], sizes: Mapping[str, int]) -> Places:
    levels = {split: _class_level(tree, split) for split in splits}
    inside = {folder: parts[levels[parts[0]] :] for folder, parts in tree.paths.items() if parts and parts[0] in splits}
    classes = _place_in_classes(inside, sizes, tree.lead + "{split}/" + "*/" * (max(levels.values()) - 1))
    places = {}
    for folder, parts in tree.paths.items():
        if folder in classes:
            places[folder] = classes[folder]._replace(split=parts[0])
        else:
            places[folder] = Place("", None, Skip(_NO_SPLIT, lost=not (parts and is_placeholder(parts[0]))))
    return places


def _place_in_classes(paths: Mapping[str, list[str]], sizes: Mapping[str, int], lead: str) -> Places:
    """Return the class of each folder, whose `paths` start where the classes or their groups do."""
    inner = defaultdict[str, Counter[str]](Counter)  # the images in each top folder, by the folder below it or ""
    for folder, parts in paths.items():
        if parts:
            inner[parts[0]][parts[1] if parts[1:] else ""] += sizes[folder]
    _refuse_deeper_splits(paths.values(), lead)
    # A top folder whose subfolders are mostly named as the other top folders are is a second copy of the classes.
    copies = set()
    for top, subfolders in inner.items():
        repeated = subfolders.keys() & (inner.keys() - {top})
        if len(repeated) > max(1, len(subfolders) / 2):
            copies.add(top)
    if _classes_lie_deeper({top: subfolders for top, subfolders in inner.items() if top not in copies}, lead):
        return _place_in_classes({folder: parts[1:] for folder, parts in paths.items()}, sizes, lead + "*/")
    return {
        folder: Place("", None, Skip(_COPY)) if parts and parts[0] in copies else Place("", next(iter(parts), None))
        for folder, parts in paths.items()
    }


def _classes_lie_deeper(inner: Mapping[str, Counter[str]], lead: str) -> bool:
    """Return whether the top folders are sites, cameras or the like, with the classes in each."""
    images = sum(inner.values(), Counter[str]())
    names = images.keys() - {""}
    masks = sorted(filter(folder_names.is_annotation, names))
    if masks and any(map(folder_names.is_images, names)):
        pictures = min(filter(folder_names.is_images, names))
        raise TwoReadings(
            f"The folders hold {some(masks)} beside {pictures}, and all would be trained on as images. "
            f"For the images alone, give --layout '{lead}{{class}}/{pictures}'."
        )
    real = {name for name in names if not is_placeholder(name)}
    if len(real) < 2 or folder_names.are_groups(real):
        return False
    if folder_names.are_sites(inner) and not images[""]:
        return True
    tops = Counter(name for subfolders in inner.values() for name in subfolders)
    shared = sorted(name for name in real if tops[name] > 1)
    largest = max(inner, key=lambda top: inner[top].total())
    if len(shared) > 1 and sum(images[name] for name in shared) > images.total() / 2:
        below = shared
    elif len(inner) > 1 and not inner[largest][""] and inner[largest].total() >= 0.95 * images.total():
        below = sorted(inner[largest])
    else:
        return False
    splits = "" if "{split}" in lead else f", or --layout '{lead}{{split}}/{{class}}' if those above them are splits"
    raise TwoReadings(
        f"The classes may be the folders {some(sorted(inner))}, or those within them, {some(below)}. "
        f"For the first, give --layout '{lead}{{class}}'. For the second, give --layout '{lead}*/{{class}}'{splits}."
    )


def _refuse_deeper_splits(paths: Iterable[list[str]], lead: str) -> None:
    """Raise `TwoReadings` at a folder such as `cat/test`, which must not be trained on with the rest of its class."""
    held_out = [
        (level, parts)
        for parts in paths
        for level, part in enumerate(parts)
        if level and is_split_name(part) and role_of(part) != "train"
    ]
    if held_out and "{split}" not in lead:
        level, parts = min(held_out)
        if parts[level + 1 :] and not is_placeholder(parts[level + 1]):
            layout = "*/" * level + "{split}/{class}"
        else:
            layout = "{class}/" + "*/" * (level - 1) + "{split}"
        raise TwoReadings(
            f"The folder {'/'.join(parts[: level + 1])} may be a split. If so, give --layout '{lead}{layout}'. "
            f"If all that lies in {parts[0]} is one class, give --layout '{lead}{{class}}'."
        )


def _splits(tree: _Tree) -> set[str]:
    """Return which of the top folders are splits. None are, if they are classes."""
    named, others = tree.named, tree.tops - tree.named
    unlike = {top for top in others if not (split_of(top) or folder_names.is_further_split(top))}
    alike = tree.sharing(named)
    if not named:
        shared = set.intersection(*tree.inner.values()) if len(tree.inner) > 1 and not tree.flat else set()
        return tree.tops if len(shared) > 1 and not unlike else set()
    only_train = set(map(role_of, named)) == {"train"}
    if _are_splits(tree, unlike, alike) and not (only_train and alike & unlike):
        return (tree.tops - unlike) | alike
    # `train` may be a vehicle. It is one if it is laid out as the other classes are.
    top = min(named)
    if only_train and not alike and (top in tree.flat or not tree.branches(top) or not others & tree.flat):
        return set()
    if len(named) == 1 and top in tree.flat:  # `test` beside classes is no class, and is dealt with by its name
        return set()
    inside = some(sorted(tree.inner.get(top, ())))
    raise TwoReadings(
        f"The folder {top} may be a split{f' with the classes {inside}' if inside else ''}, or a class beside "
        f"{some(sorted(tree.tops - {top}))}. "
        f"Say which with {tree.option('{split}/{class}')} or {tree.option('{class}')}."
    )


def _are_splits(tree: _Tree, unlike: set[str], alike: set[str]) -> bool:
    """Return whether the top folders with a split's name are splits.

    Of the other top folders, `unlike` have names that suggest no split, and `alike` share subfolders with them.
    """
    named = tree.named
    all_flat = named.issubset(tree.flat)  # each holds images directly
    if len(named) > 1:
        few = sum(not is_placeholder(top) for top in unlike) <= (1 if all_flat else len(named))
        return few or any(tree.sharing([top]) & named for top in named)
    if all(map(is_placeholder, unlike)):
        return named == tree.tops or not all_flat
    return len(unlike) == 1 and bool(alike) and not all_flat


def _class_level(tree: _Tree, split: str) -> int:
    """Return the depth of a split's class folders: 1, or more in `train/images/cat` and `train/train/cat`."""
    paths = [parts for parts in tree.paths.values() if parts[:1] == [split]]
    level = 1
    while True:
        names = {parts[level] for parts in paths if parts[level:]}
        if len(names) != 1:
            return level
        [name] = names
        is_wrapper = is_placeholder(name) or name == split
        has_subfolders = any(parts[level + 1 :] for parts in paths)
        if not (is_wrapper and has_subfolders):
            return level
        level += 1


def keep_real_classes(places: Collection[Place]) -> dict[Place, Place]:
    """Return what each place is once the folders whose names are no classes have lost them. Raises `TwoReadings`."""
    by_split = defaultdict[str, set[str]](set)
    for place in places:
        if place.name:
            by_split[place.split].add(place.name)
    # `val/unknown` is no class, unless other classes lie beside a folder of that name.
    real = {name for names in by_split.values() if not all(map(is_placeholder, names)) for name in names}
    real = set(filter(folder_names.may_be_class, real))
    if len(real) > 1 and folder_names.are_parts(real):
        raise TwoReadings(
            f"The folders {some(sorted(real))} look like the parts of a download. Say where the labels are with "
            "--labels or --label, or give --label none. If the folders are the classes, give --layout '{class}'."
        )
    if odd := sorted(filter(is_no_name, real)):
        raise TwoReadings(
            f"The folder {odd[0]} looks like a missing value or a printed object. Move it away, or if it is a class, "
            "say where the classes are with --layout, such as '{class}'."
        )

    def corrected(place: Place) -> Place:
        if not place.name or place.name in real:
            return place
        if folder_names.is_unlabelled(place.name):
            return Place(place.split, None, Skip(_UNLABELLED, lost=False))
        return Place(place.split, None, Skip(_NOT_A_CLASS) if by_split[place.split] & real else None)

    return {place: corrected(place) for place in places}
