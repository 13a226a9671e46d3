"""Which split a shard belongs to: by its name or its folder's, or by what timm or clip-benchmark wrote beside it."""

import json
import re
from collections.abc import Collection
from functools import lru_cache

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import files
from vitrail.pipeline.sources.files import File

_TIMM_INFO = ("_info.json", "info.json")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval)(?![a-z])")
_FILLER = r"(seg|sets?|splits?|data(set)?|images?|imgs?|photos?|pictures?|files?|folder|jpe?gs?|pngs?|\d+|[\W_])"
_SPLIT_NAME = re.compile(
    rf"{_FILLER}{{0,4}}(trainval|train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?){_FILLER}{{0,6}}"
)
_ROLES = {"train": r"train", "test": r"test|hold.?out|held.?out", "val": r"val|dev"}


class NotDivided(UserError):
    """A split was asked of data that has none."""


def is_split_name(name: str) -> bool:
    """Return whether a name says which split and nothing else, as `Train`, `test_set` and `val2017` do."""
    return _SPLIT_NAME.fullmatch(name.lower()) is not None


def role_of(split: str) -> str | None:
    """Return "train", "val" or "test" for a split's name in any spelling, or None if the name does not say."""
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, split.lower())), None)


def find_split(splits: Collection[str], wanted: str) -> str | None:
    """Return the one split that `wanted` names: exactly, in any letter case, or as `val` names `Validation`."""
    if wanted in splits:
        return wanted
    alike = [split for split in splits if split.casefold() == wanted.casefold()]
    if not alike and is_split(wanted) and wanted.lower() != "trainval":
        plain = [split for split in splits if is_split_name(split) and "trainval" not in split.lower()]
        alike = [split for split in plain if role_of(split) == role_of(wanted)]
    return alike[0] if len(alike) == 1 else None


def split_of(name: str) -> str | None:
    """Return the split that a file's or folder's name mentions, such as `train` in `train-0007.tar`, or None."""
    return _split_of_shape(files.shape(name))


@lru_cache(maxsize=256)
def _split_of_shape(shape: bytes) -> str | None:
    words = _SPLIT.findall(shape.decode().lower())
    return words[-1] if words else None


def is_split(name: str) -> bool:
    """Return whether a name is just a word for a split, such as `val`. `is_split_name` also allows `val2017`."""
    return _SPLIT.fullmatch(name.lower()) is not None


def one_split(pattern: str, matched: list[File], split: str | None) -> list[File]:
    """Return the files of a glob that belong to `split`. With none named, a glob that spans splits is refused."""
    start = re.split(r"[*?[]", pattern)[0].rfind("/")
    splits = [split_of(file.url[start:]) for file in matched]
    names = sorted(set(filter(None, splits)))
    if split and names:
        if (chosen := find_split(names, split)) is None:
            raise choose_split(pattern, names, split)
        return [file for file, file_split in zip(matched, splits, strict=True) if file_split == chosen]
    if len(names) > 1:
        raise UserError(f"{choose_split(pattern, names, None)} To join splits, list a pattern for each.")
    return matched


def choose_split(where: str, splits: list[str], split: str | None) -> UserError:
    """Return the error that asks the user to pick one of `splits`."""
    lacks = f"has no split {split!r}. It holds" if split else "holds the splits"
    example = next((name for name in splits if role_of(name) == "train"), splits[0])
    return UserError(
        f"{storage.redact(where)} {lacks} {', '.join(splits)}. "
        f"Pick one with the dataset key `split: {example}` (--split {example})."
    )


def splits_in(folder: str) -> list[str]:
    """Return the names of a folder's splits, or none if it is not divided."""
    return sorted(filter(None, files_by_split(folder, files.list_folder(folder))))


def files_by_split(folder: str, listed: files.Folder) -> dict[str, list[str] | None]:
    """Return each split's file names, or None for a split that is a subfolder.

    An undivided folder has one split, whose name is empty.
    """
    names = files.numeric_order(name for name in listed.files if name.lower().endswith(".tar"))
    if not names:
        return {
            name: None
            for name in listed.folders[:100]
            if any(file.lower().endswith(".tar") for file in files.list_folder(f"{folder}/{name}").files)
        }
    if any(name in listed.files for name in _TIMM_INFO):
        # People often download one split alone.
        described = {
            name: shard_names
            for name, (shard_names, _) in timm_splits(folder).items()
            if listed.files.keys() & shard_names
        }
        if described:
            return dict(described)
    if "nshards.txt" in listed.files and all(name.removesuffix(".tar").isdecimal() for name in names):
        text = files.read_text(f"{folder}/nshards.txt").strip()
        if not text.isdecimal() or len(text) > 6:
            raise UserError(f"{folder}/nshards.txt should hold the number of shards, and holds {text[:40]!r}.")
        numbers = {int(name.removesuffix(".tar")) for name in names}
        absent = [f"{number}.tar" for number in range(int(text)) if number not in numbers]
        return {"": files.numeric_order(names + absent)}
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(split_of(name) or "", []).append(name)
    if len(groups) > 1 and "" in groups:
        groups["other"] = groups.pop("")
    return dict(groups)


def timm_splits(folder: str) -> dict[str, tuple[list[str], str | None]]:
    """Return each split's files from timm's `_info.json`, and the JSON field of its label if that is not `.cls`."""
    url = next(filter(files.file_at, (f"{folder}/{name}" for name in _TIMM_INFO)), None)
    if url is None:
        return {}
    try:
        text = files.read_text(url)
        if url.endswith("/info.json") and '"filenames"' not in text:  # other tools use that name too
            return {}
        splits = {}
        for name, split in json.loads(text).get("splits", {}).items():
            filenames = split["filenames"]  # a brace pattern or a list
            shard_names = files.expand_braces(filenames) if isinstance(filenames, str) else list(map(str, filenames))
            splits[name] = shard_names, split.get("alt_label") or None
        return splits
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{storage.redact(url)} does not list `splits.<name>.filenames`: {error!r}") from None
