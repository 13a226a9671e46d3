"""Gaps in a numbered series of files, which an unfinished download or copy leaves."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from vitrail.errors import counted
from vitrail.pipeline.sources import files
from vitrail.pipeline.sources.account import some

# The last number in a name, as in `train-0007.tar`, or `train-00007-of-00016-<hash>.parquet`.
_OF = re.compile(r"(.*?)(\d{1,9})(-of-(\d{1,9}))[^/.]*(\.[^/]*)")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})()()((?:[^\d/.]*)\.[A-Za-z][^/]*)")
_LONGEST_GAPS = 100_000


class Gaps(NamedTuple):
    """The files that are absent from numbered series: certainly, or perhaps."""

    missing: list[str]  # from a series that says how long it is
    perhaps: list[str]  # from a plain run of numbers, whose other shards may have been moved on purpose


def gaps(names: Iterable[str]) -> Gaps:
    """Return the files that are absent from the numbered series among `names`."""
    numbers: dict[tuple[str, str, str, str], dict[int, int]] = defaultdict(dict)
    for name in set(names):
        folder, slash, base = name.rpartition("/")
        match = _OF.fullmatch(base) if "-of-" in base else None
        if match is None:
            match = _NUMBERED.fullmatch(base)
        if match:
            front, digits, of, total, end = match.groups()
            numbers[folder + slash + front, of, total, end][int(digits)] = len(digits)
    result = Gaps([], [])
    for (front, of, total, end), widths in sorted(numbers.items()):
        first, last = min(widths), max(widths)
        if total:
            first = 1 if last == int(total) else 0  # such a series counts from 0 or from 1
            last = int(total) - 1 + first
        count = last - first + 1 - len(widths)
        # Numbers that lie far apart and far from 0, as in n01440764.tar, are names and no series.
        if 0 < count <= (_LONGEST_GAPS if first <= 1 else len(widths)):
            width = min(widths.values())
            absent = [f"{front}{n:0{width}}{of}{end}" for n in range(first, last + 1) if n not in widths]
            if total:
                result.missing.extend(absent)
            else:
                result.perhaps.extend(absent)
    return result


def gaps_in_glob(matched: list[str]) -> Gaps:
    """Return `gaps` for the locations that a glob matched, without the files that the glob itself passed over."""
    in_glob = gaps(matched)
    folders = {url.rpartition("/")[0] for url in in_glob.missing + in_glob.perhaps}
    in_folders = gaps(file.url for folder in folders for file in files.list_folder(folder).files.values())
    absent = {*in_folders.missing, *in_folders.perhaps}
    return Gaps(*([url for url in urls if url in absent] for urls in in_glob))


def describe(absent: list[str]) -> list[str]:
    """Return a sentence about absent files, or none if there are none."""
    listed = some([name.rpartition("/")[2] for name in absent])
    return [f"The numbered files have gaps, with {counted(len(absent), 'file')} missing: {listed}."] if absent else []
