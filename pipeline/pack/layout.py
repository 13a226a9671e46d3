"""Which folders are splits and which are classes: as `--layout` says, or else as their names and shapes suggest."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vitrail.cluster.errors import UserError
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.splits import is_split, split_of

_FILLER = r"(seg|sets?|splits?|data(set)?|images?|imgs?|photos?|pictures?|files?|folder|jpe?gs?|pngs?|\d+|[\W_])"
_SPLIT_FOLDER = re.compile(
    rf"{_FILLER}{{0,4}}(trainval|train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval){_FILLER}{{0,6}}"
)
_FURTHER_SPLITS = re.compile(r"holdout|extra|query|gallery")
_NO_CLASS = re.compile(
    r"(all|raw|jpe?g)?[_ -]?(images?|imgs?|photos?|pictures?|data|files)|all|unknown|unlabell?ed|no_?labels?"
    r"|samples?|examples?|docs?|assets|masks?|annotations?|labels?|(seg_)?pred(ict(ion)?s?)?"
)
_PART = re.compile(r"(part|batch|chunk|shard|fold|images?|data)[_ -]?\d+")


class Place(NamedTuple):
    split: str  # "" if there are none
    name: str | None  # the class


Places = dict[str, Place | None]  # by folder; None for one that is in no split


class TwoReadings(UserError):
    """The folders can be read in two ways, and neither is the likelier."""


def is_placeholder(name: str) -> bool:
    """Whether a folder's name says that it holds images, or which split, and not what they show."""
    return bool(_NO_CLASS.fullmatch(name.lower()) or _SPLIT_FOLDER.fullmatch(name.lower()))


def are_parts(names: Collection[str]) -> bool:
    """Whether folders are numbered as the pieces of a download are."""
    return all(_PART.fullmatch(name.lower()) or re.fullmatch(r"00\d{3}", name) for name in names)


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

    def place(self, folder: str) -> Place | None:
        path = "/".join(_parts(folder))
        match = self._regex.match(path) if path else None
        return match and Place(match.groupdict().get("split", ""), match.groupdict().get("name"))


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
        self.flat = {parts[0] for parts in self.paths.values() if len(parts) == 1}
        self.tops = self.flat | self.inner.keys()
        self.named = {top for top in self.tops if _SPLIT_FOLDER.fullmatch(top.lower())}

    def option(self, layout: str) -> str:
        return f"--layout '{self.lead}{layout}'"

    def sharing(self, tops: Collection[str]) -> set[str]:
        """The other folders that have a subfolder of the same name as one of theirs."""
        names = {name for top in tops for name in self.inner.get(top, ()) if not is_placeholder(name)}
        return {top for top, its in self.inner.items() if top not in tops and its & names}

    def branches(self, top: str) -> bool:
        return top not in self.flat and len(self.inner[top]) > 1


def split_layout(folders: Iterable[str]) -> Places:
    """For images whose labels come from elsewhere, or that have none."""
    tree = _Tree(folders)
    others = tree.tops - tree.named
    divided = tree.named and (len(others) <= len(tree.named) > 1 or all(map(is_placeholder, others)))
    return {folder: Place(parts[0] if divided and parts else "", None) for folder, parts in tree.paths.items()}


def class_layout(folders: Iterable[str], account: Account) -> Places:
    """Each folder's split and class. A second plausible reading is a doubt in `account`, or `TwoReadings`."""
    tree = _Tree(folders)
    below = {name for names in tree.inner.values() for name in names}
    if len(below) > 1 and not (tree.flat or tree.named) and all(_SPLIT_FOLDER.fullmatch(n.lower()) for n in below):
        return {folder: Place(*parts[1::-1]) if parts else None for folder, parts in tree.paths.items()}
    if splits := _splits(tree, account):
        levels = {split: _class_level(tree, split) for split in splits}
        return {
            folder: Place(parts[0], next(iter(parts[levels[parts[0]] :]), None))
            if parts and parts[0] in splits
            else None
            for folder, parts in tree.paths.items()
        }
    _doubt_classes(tree, account)
    return {folder: Place("", parts[0] if parts else None) for folder, parts in tree.paths.items()}


def _splits(tree: _Tree, account: Account) -> set[str]:
    """Which of the top folders are splits. None are, if they are classes."""
    named, others = tree.named, tree.tops - tree.named
    unlike = {top for top in others if not (split_of(top) or _FURTHER_SPLITS.fullmatch(top.lower()))}
    alike = tree.sharing(named)
    if not named:
        shared = set.intersection(*tree.inner.values()) if len(tree.inner) > 1 and not tree.flat else set()
        splits = tree.tops if len(shared) > 1 and (len(tree.tops) <= 3 or not unlike) else set()
        splits = set() if all(map(is_placeholder, shared)) and unlike else splits
    elif _are_splits(tree, unlike, alike):
        splits = tree.tops - unlike | alike
    elif len(tree.tops) == 2 and tree.branches(top := min(named)) and not tree.branches(min(others)):
        raise TwoReadings(
            f"The folder {top} may be a split with the classes {some(sorted(tree.inner[top]))}, or a class beside "
            f"{min(others)}. Say which with {tree.option(top + '/{class}')} or {tree.option('{class}')}."
        )
    else:
        splits = set()
    if splits & unlike and len(named) < 2:
        account.doubt(
            f"The folders {some(sorted(splits))} are read as splits, since they hold folders of the same names. "
            f"If they are the classes, give {tree.option('{class}')}."
        )
    return splits


def _are_splits(tree: _Tree, unlike: set[str], alike: set[str]) -> bool:
    """Whether the folders with a split's name are splits. `unlike` have other names; `alike` have their subfolders."""
    named = tree.named
    if len(named) > 1:
        few = sum(not is_placeholder(top) for top in unlike) <= (1 if named <= tree.flat else len(named))
        return few or any(tree.sharing([top]) & named for top in named)
    if all(map(is_placeholder, unlike)):
        return named == tree.tops or not named <= tree.flat
    return len(unlike) == 1 and bool(alike) and not named <= tree.flat


def _class_level(tree: _Tree, split: str) -> int:
    """1, or more in `train/images/cat` and `train/train/cat`."""
    paths, level = [parts for parts in tree.paths.values() if parts[:1] == [split]], 1
    while len(names := {parts[level] for parts in paths if parts[level:]}) == 1:
        if not (is_placeholder(name := names.pop()) or name == split) or not any(p[level + 1 :] for p in paths):
            break
        level += 1
    return level


def _doubt_classes(tree: _Tree, account: Account) -> None:
    read = f"The folders {some(sorted(tree.tops))} are read as the classes"
    splits = sorted(tree.named if len(tree.named) > 1 else tree.named - tree.flat)
    deeper = sorted({part for parts in tree.paths.values() for part in parts[1:] if is_split(part)})
    first, *others = sorted(filter(tree.branches, tree.inner)) or [""]
    if splits:
        account.doubt(f"{read}. If {splits[0]} is a split, give {tree.option('{split}/{class}')}.")
    elif deeper:
        account.doubt(f"{read}. If {some(deeper)} within them are splits, give {tree.option('{class}/{split}')}.")
    elif first and (all(tree.inner[first] & tree.inner[top] for top in others) if others else len(tree.tops) <= 3):
        inside = some(sorted(tree.inner[first]), most=3)
        account.doubt(
            f"{read}, with all that lies in them ({inside}). If those are the classes, give "
            f"{tree.option('*/{class}')}. For one of them alone, give {tree.option('{class}/NAME')}."
        )
