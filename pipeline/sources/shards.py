"""Which shards a dataset's settings stand for, in which order, and what the files around them say."""

import fnmatch
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import files, series
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.captions import caption_fields
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.kinds import ARCHIVES
from vitrail.pipeline.sources.labels import NONE, LabelSetting, is_none
from vitrail.pipeline.sources.splits import (
    NotDivided,
    choose_split,
    files_by_split,
    find_split,
    one_split,
    split_of,
    timm_splits,
)

FOLDER = "_vitrail"  # beside the shards: their indexes
ORIGINS = "_sources"  # beside packed shards: for each, the paths that its images came from
UNLABELLED = "unlabelled.txt"  # beside shards that were packed with no labels
# What `pack` and img2dataset write for a shard, and what an unfinished download of one is called.
_TRACE = re.compile(rf"{ORIGINS}/(.+)\.json|(.+?)(?:_stats\.json|\.tar\.(?:part|partial|crdownload|aria2|tmp))")


@dataclass(frozen=True)
class Source:
    """Where a dataset lies and how to read it. These are the job file's dataset keys."""

    shards: tuple[str, ...]  # absolute paths or URLs: brace patterns, globs, files or folders
    image: str | None = None  # the image's field; alternatives as `jpg;png`
    label: LabelSetting = None  # none, cls, npy or json:<field>; with `labels`, its column or one-hot columns
    split: str | None = None  # picks one split of a folder, a glob or a label file that holds several
    labels: str | None = None  # a side file keyed by sample
    skip_bad_shards: bool = False
    key: str | None = None  # the side file's key column
    label_separator: str | None = None
    allow_left_out: bool = False
    caption: str | None = None  # txt or json:<field>; with `labels`, also a column

    def __post_init__(self) -> None:
        check_label_settings(self.label, self.labels, self.key, self.label_separator)
        caption_fields(self.caption)
        if self.key and not self.labels:
            raise UserError("`key` (--key) picks a column of a label file. Name the file with `labels:` (--labels).")

    def __str__(self) -> str:
        more = f" and {len(self.shards) - 1} more" if len(self.shards) > 1 else ""
        return storage.redact(self.shards[0]) + more if self.shards else "an empty list of shards"


def check_label_settings(label: LabelSetting, labels: str | None, key: str | None, separator: str | None) -> None:
    """Raise UserError if `label: none` comes with a setting that reads labels."""
    if is_none(label) and (labels or key or separator):
        raise UserError("`label: none` reads no labels, so it cannot go with `labels`, `key` or `label_separator`.")


@dataclass
class Listing:
    """The shards of a dataset that exist, those that are missing, and an account of the files beside them."""

    shards: list[File] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    account: Account = field(default_factory=Account)  # of what lies beside the shards
    split: str | None = None  # the source's `split` as the files spell it, if their names chose by it

    @property
    def home(self) -> str:
        """The first shard's folder. The index lies here, and names shards from here."""
        url = self.shards[0].url
        return (url.partition("?")[0] if files.is_on_web(url) else url).rpartition("/")[0]

    def names(self) -> list[str]:
        """Return each shard's location relative to `home`, which stays the same when the data is moved."""
        prefix = self.home + "/"
        names = [url[len(prefix) :] if url.startswith(prefix) else _relative(url, prefix) for url, _, _ in self.shards]
        for number in self.signed():
            names[number] = f"{storage.redact_url(self.shards[number].url)} ({number})"
        return names

    def signed(self) -> dict[int, str]:
        """Return, by shard number, the URLs with a secret that `home` does not supply. An index must not store them."""
        server = "/".join(self.home.split("/")[:3]) + "/"
        return {
            number: url
            for number, (url, _, _) in enumerate(self.shards)
            if files.is_on_web(url) and ("?" in url or ("@" in url and not url.startswith(server)))
        }


def _relative(url: str, home: str) -> str:
    if not storage.is_remote(url) and not storage.is_remote(home):
        return posixpath.relpath(url, home)
    same_bucket = url.split("/")[:3] == home.split("/")[:3]
    return posixpath.relpath(f"/{url}", f"/{home}") if same_bucket else url


def locate(home: str, name: str) -> str:
    """Return a shard's full location from its name. This is the inverse of `Listing.names`."""
    if name.startswith("/") or storage.is_remote(name):
        return name
    while name.startswith("../"):
        home, name = home.rpartition("/")[0], name[3:]
    return f"{home}/{name}"


def list_shards(source: Source) -> Listing:
    """List the shards in the order given, and those of a glob or a folder in numeric order. At least one exists."""
    listing = Listing()
    for pattern in files.resolve_patterns(source.shards):
        _add_pattern(listing, pattern, source)
    if listing.missing and files.is_on_web(listing.missing[0]) and not source.skip_bad_shards:
        with suppress(FileNotFoundError):  # a refusal has passed for "missing" so far, and here shows as what it is
            storage.read_ranges([(listing.missing[0], 0, 1)])
    if not listing.shards:
        named = ", ".join(map(storage.redact, listing.missing[:3])) + (", ..." if len(listing.missing) > 3 else "")
        raise UserError(f"No shards at {source}: {named or 'nothing'} not found.")
    if source.split and not listing.split:
        listing.split = _split_of_files(listing, source)
    seen: set[str] = set()
    for shard in listing.shards:
        if shard.url in seen:
            raise UserError(f"{storage.redact(shard.url)} is listed twice in {source}. List each shard once.")
        seen.add(shard.url)
    return listing


def _add_pattern(listing: Listing, pattern: str, source: Source) -> None:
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
            _add_folder(listing, url, source.split, source.labels)
        elif files.is_glob(url):
            if not _add_glob(listing, url, source):
                listing.missing.append(url)
        else:
            listing.missing.append(url)


def _add_glob(listing: Listing, pattern: str, source: Source) -> bool:
    """Add the shards that a glob matches, and return whether there are any."""
    matched = files.glob(pattern)
    if archives := [file for file in matched if file.url.lower().endswith(ARCHIVES)]:
        chosen = one_split(pattern, archives, source.split)
        listing.shards += chosen
        urls = [file.url for file in chosen]
        _add_missing(listing, missing_shards(urls, series.gaps_in_glob(urls)), pattern.rpartition("/")[2])
        ours = (f"/{FOLDER}/", f"/{ORIGINS}/")
        others = {file.url for file in matched if not any(folder in file.url for folder in ours)}
        others.discard(source.labels or "")
        _pass_over(listing.account, others, {file.url for file in archives})
    return bool(archives)


def _pass_over(account: Account, names: set[str], shards: set[str]) -> None:
    for name in sorted(names - shards):
        if name.removesuffix(".parquet") + ".tar" in shards:  # img2dataset's metadata
            account.clutter += 1
        elif name.lower().endswith(".tar"):
            account.pass_over(name, "in none of the folder's splits. A pattern reads any shards")
        else:
            account.pass_over(name.rpartition("/")[2], "not a .tar shard. `vitrail pack` reads images and archives")


def _add_folder(listing: Listing, folder: str, split: str | None, label_file: str | None) -> None:
    listed = files.list_folder(folder)
    splits = files_by_split(folder, listed)
    if not splits:
        archives = [name for name in listed.files if name.lower().endswith((*ARCHIVES, ".parquet"))]
        held = f" It holds {archives[0]}, which cannot be read by offset." if archives else ""
        raise UserError(
            f"{storage.redact(folder)} has no .tar shards.{held} "
            "Make shards from images or archives with `vitrail pack SRC DEST`, which also takes --labels; "
            "`--dry-run` only shows what it finds. In a job file, give `images:` in place of `shards:`."
        )
    if split and (chosen := find_split(splits, split)):
        split = listing.split = chosen
    elif len(splits) == 1 and (not split or "" in splits or label_file or split == posixpath.basename(folder)):
        if split == posixpath.basename(folder):
            listing.split = split
        [split] = splits
    else:
        raise choose_split(folder, sorted(splits), split)
    _account_beside(listing.account, listed, splits, label_file)
    if (names := splits[split or ""]) is None:
        _add_folder(listing, f"{folder}/{split}", None, label_file)
        return
    for name in names:
        if file := listed.files.get(name):
            listing.shards.append(file)
        else:
            listing.missing.append(f"{folder}/{name}")
    urls = [f"{folder}/{name}" for name in names]
    _add_missing(listing, missing_shards(urls, series.gaps(urls), {folder: listed}))


def _add_missing(listing: Listing, gaps: series.Gaps, pattern: str = "*") -> None:
    wanted = (url for url in gaps.missing if fnmatch.fnmatchcase(url.rpartition("/")[2], pattern))
    listing.missing = list(dict.fromkeys([*listing.missing, *wanted]))
    listing.account.doubt(*series.describe(gaps.perhaps))


def missing_shards(urls: list[str], gaps: series.Gaps, listed: dict[str, files.Folder] | None = None) -> series.Gaps:
    """Return `gaps`, with the shards that have left a trace. `listed` spares listing a folder again."""
    shapes = {files.shape(url) for url in urls}
    missing, perhaps = set(gaps.missing), set(gaps.perhaps)
    for folder in {url.rpartition("/")[0] for url in urls}:
        contents = (listed or {}).get(folder) or files.list_folder(folder)
        # A trace shows that a shard is gone, even from the end of the series.
        packed = storage.names(f"{folder}/{ORIGINS}") if ORIGINS in contents.folders else []
        traces = filter(None, map(_TRACE.fullmatch, [*contents.files, *(f"{ORIGINS}/{name}" for name in packed)]))
        gone = {f"{match[1] or match[2]}.tar" for match in traces} - contents.files.keys()
        gone_urls = [f"{folder}/{name}" for name in gone]
        missing |= {url for url in gone_urls if files.shape(url) in shapes}
    return series.Gaps(files.numeric_order(missing), files.numeric_order(perhaps - missing))


def _split_of_files(listing: Listing, source: Source) -> str | None:
    """Return the split that all the shards lie in, if it is the one asked for. Else a label file must have it."""
    assert source.split
    described = find_split(timm_splits(listing.home), source.split)
    folder = posixpath.basename(listing.home)
    splits = {split_of(shard.url) or folder for shard in listing.shards}
    if described or source.split == folder or (len(splits) == 1 and find_split(splits, source.split)):
        return described or source.split
    if not source.labels:
        raise NotDivided(f"{source} is not divided into splits, so it has no split {source.split!r}.")
    return None


def _account_beside(
    account: Account, listed: files.Folder, splits: dict[str, list[str] | None], label_file: str | None
) -> None:
    """Record everything in a folder that belongs to none of its splits."""
    file_names = {name for name, file in listed.files.items() if file.url != label_file}
    _pass_over(account, file_names, {name for shard_names in splits.values() for name in shard_names or ()})
    account.clutter += len(listed.litter)
    for name in listed.unreadable:
        account.pass_over(name, "a broken link, or no plain file")
    for name in listed.folders:
        if name not in (FOLDER, ORIGINS) and splits.get(name, ()) is not None:
            account.leave_out("folder", "only the shards directly in a folder are read. `**/*.tar` goes deeper", name)


def default_label(listing: Listing) -> str | None:
    """Return the label setting that `pack` or timm's `_info.json` names for these shards, if one does."""
    if files.file_at(f"{listing.home}/{UNLABELLED}"):
        return NONE
    first = posixpath.basename(listing.shards[0].url)
    fields = {
        name: alternative
        for name, (shard_names, alternative) in timm_splits(listing.home).items()
        if first in shard_names
    }
    chosen = next(iter(fields.values())) if len(fields) == 1 else fields.get(listing.split or "")
    return f"json:{chosen}" if chosen else None


def class_names_file(folder: str) -> str | None:
    """Return the `classnames.txt` that goes with a folder of shards or images, if there is one."""
    return companion_file(folder, "classnames.txt")


def companion_file(folder: str, name: str) -> str | None:
    """Return the file of this name in a folder, or one folder up when it is a split's folder."""
    above, _, own = folder.rpartition("/")
    if files.file_at(f"{folder}/{name}"):
        return f"{folder}/{name}"
    in_split = not above.endswith(":/") and (split_of(own) or files.file_at(f"{folder}/nshards.txt"))
    return f"{above}/{name}" if in_split and files.file_at(f"{above}/{name}") else None
