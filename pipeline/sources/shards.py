"""Which shards a dataset's settings stand for, in which order, and what the files around them say."""

import json
import logging
import posixpath
import re
from dataclasses import dataclass, field
from functools import lru_cache

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.sources import files
from vitrail.pipeline.sources.files import File

log = logging.getLogger(__name__)

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval)(?![a-z])")


@dataclass(frozen=True)
class Source:
    """Where a dataset lies and how to read it. These are the job file's dataset keys."""

    shards: tuple[str, ...]  # absolute paths or URLs: brace patterns, globs, files or folders
    image: str | None = None  # the image's field; alternatives as `jpg;png`
    label: str | None = None  # cls, npy or json:<field>
    split: str | None = None  # picks one split of a folder that holds several
    labels: str | None = None  # a side file keyed by sample
    skip_bad_shards: bool = False

    def __str__(self) -> str:
        more = f" and {len(self.shards) - 1} more" if len(self.shards) > 1 else ""
        return storage.redact(self.shards[0]) + more if self.shards else "an empty list of shards"


@dataclass
class Listing:
    shards: list[File] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    @property
    def home(self) -> str:
        """The first shard's folder. The index lies here, and names shards from here."""
        return self.shards[0].url.rpartition("/")[0]

    def names(self) -> list[str]:
        """Each shard's location from `home`, which stays the same when the data is moved."""
        prefix = self.home + "/"
        return [url[len(prefix) :] if url.startswith(prefix) else _relative(url, prefix) for url, _, _ in self.shards]


def _relative(url: str, home: str) -> str:
    if not storage.is_remote(url) and not storage.is_remote(home):
        return posixpath.relpath(url, home)
    same_bucket = url.split("/")[:3] == home.split("/")[:3]
    return posixpath.relpath(f"/{url}", f"/{home}") if same_bucket else url


def locate(home: str, name: str) -> str:
    """The inverse of `Listing.names`."""
    if name.startswith("/") or storage.is_remote(name):
        return name
    while name.startswith("../"):
        home, name = home.rpartition("/")[0], name[3:]
    return f"{home}/{name}"


def split_of(name: str) -> str | None:
    """The split that a file's or folder's name speaks of."""
    return _split_of_shape(files.shape(name))


@lru_cache(maxsize=256)
def _split_of_shape(shape: bytes) -> str | None:
    words = _SPLIT.findall(shape.decode().lower())
    return words[-1] if words else None


def is_split(name: str) -> bool:
    return _SPLIT.fullmatch(name.lower()) is not None


def list_shards(source: Source) -> Listing:
    """The shards in the order given; those of a glob or a folder in numeric order. At least one exists."""
    listing = Listing()
    for pattern in files.resolve_patterns(source.shards):
        _add_pattern(listing, pattern, source.split)
    if not listing.shards:
        named = ", ".join(map(storage.redact, listing.missing[:3])) + (", ..." if len(listing.missing) > 3 else "")
        raise UserError(f"No shards at {source}: {named or 'nothing'} not found.")
    seen: set[str] = set()
    for shard in listing.shards:
        if shard.url in seen:
            raise UserError(f"{storage.redact(shard.url)} is listed twice in {source}. List each shard once.")
        seen.add(shard.url)
    return listing


def _add_pattern(listing: Listing, pattern: str, split: str | None) -> None:
    folder = pattern.rpartition("/")[0]
    if "{" in pattern and storage.exists(pattern):
        urls = [pattern]
    elif "{" in folder and storage.exists(folder):
        urls = [f"{folder}/{name}" for name in files.expand_braces(pattern[len(folder) + 1 :])]
    else:
        urls = files.expand_braces(pattern)
    for url, file in zip(urls, files.files_at(urls), strict=True):
        if file:
            listing.shards.append(file)
        elif not url.endswith(ARCHIVES) and storage.exists(url):
            _add_folder(listing, url, split)
        elif files.is_glob(url) and (matched := [f for f in files.glob(url) if f.url.lower().endswith(ARCHIVES)]):
            listing.shards += _one_split(url, matched, split)
        else:
            listing.missing.append(url)


def _one_split(pattern: str, matched: list[File], split: str | None) -> list[File]:
    start = re.split(r"[*?]", pattern)[0].rfind("/")
    splits = [split_of(file.url[start:]) for file in matched]
    found = sorted(set(filter(None, splits)))
    if split and found:
        if split not in found:
            raise _choose(pattern, found, split)
        return [file for file, its in zip(matched, splits, strict=True) if its == split]
    if len(found) > 1:
        log.warning("%s mixes the splits %s. They are read as one dataset.", storage.redact(pattern), ", ".join(found))
    return matched


def _choose(where: str, splits: list[str], split: str | None) -> UserError:
    lacks = f"has no split {split!r}. It holds" if split else "holds the splits"
    return UserError(
        f"{storage.redact(where)} {lacks} {', '.join(splits)}. "
        f"Pick one with the dataset key `split: {splits[0]}` (--split {splits[0]}), or give a pattern."
    )


def _add_folder(listing: Listing, folder: str, split: str | None) -> None:
    listed = files.list_folder(folder)
    splits = _splits(folder, listed)
    if not splits:
        archives = [name for name in listed.files if name.lower().endswith((*ARCHIVES, ".parquet"))]
        held = f" It holds {archives[0]}, which cannot be read by offset." if archives else ""
        raise UserError(
            f"{storage.redact(folder)} has no .tar shards.{held} "
            "Make shards from images or archives with `vitrail pack SRC DEST`."
        )
    if len(splits) == 1 and split in (None, posixpath.basename(folder)):
        [split] = splits
    if split not in splits:
        if "" in splits:
            raise UserError(f"{storage.redact(folder)} is not divided into splits, so it has no split {split!r}.")
        raise _choose(folder, sorted(splits), split)
    if (names := splits[split or ""]) is None:
        _add_folder(listing, f"{folder}/{split}", None)
        return
    for name in names:
        if file := listed.files.get(name):
            listing.shards.append(file)
        else:
            listing.missing.append(f"{folder}/{name}")


def splits_in(folder: str) -> list[str]:
    """The names of a folder's splits; none if it is not divided."""
    return sorted(filter(None, _splits(folder, files.list_folder(folder))))


def _splits(folder: str, listed: files.Folder) -> dict[str, list[str] | None]:
    """Each split's file names, or None for a split that is a subfolder. An undivided folder has the one split ""."""
    names = files.numeric_order(name for name in listed.files if name.lower().endswith(".tar"))
    if not names:
        return {
            name: None
            for name in listed.folders[:100]
            if any(file.lower().endswith(".tar") for file in files.list_folder(f"{folder}/{name}").files)
        }
    if "_info.json" in listed.files:
        # People often download one split alone.
        described = {name: its for name, (its, _) in _timm_splits(folder).items() if listed.files.keys() & its}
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


def _timm_splits(folder: str) -> dict[str, tuple[list[str], str | None]]:
    """Each split's files, and the JSON field that holds its label if that is not `.cls`."""
    url = f"{folder}/_info.json"
    try:
        splits = json.loads(files.read_text(url)).get("splits", {})
        return {
            name: (
                files.expand_braces(its) if isinstance(its := split["filenames"], str) else list(map(str, its)),
                split.get("alt_label") or None,
            )
            for name, split in splits.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{storage.redact(url)} does not list `splits.<name>.filenames`: {error!r}") from None


def default_label(listing: Listing, split: str | None) -> str | None:
    """The label that timm's `_info.json` names for these shards, if it does."""
    if not files.file_at(f"{listing.home}/_info.json"):
        return None
    first = posixpath.basename(listing.shards[0].url)
    fields = {name: alternative for name, (its, alternative) in _timm_splits(listing.home).items() if first in its}
    chosen = fields[split] if split in fields else next(iter(fields.values())) if len(fields) == 1 else None
    return f"json:{chosen}" if chosen else None


def class_names_file(listing: Listing) -> str | None:
    """`classnames.txt` beside the shards, or one folder up when theirs is a split's folder."""
    above, _, name = listing.home.rpartition("/")
    if files.file_at(url := f"{listing.home}/classnames.txt"):
        return url
    in_split = not above.endswith(":/") and (split_of(name) or files.file_at(f"{listing.home}/nshards.txt"))
    return url if in_split and files.file_at(url := f"{above}/classnames.txt") else None
