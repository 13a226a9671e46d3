"""Gaps in a numbered series of files, which an unfinished download or copy leaves."""

import re
from collections import defaultdict
from collections.abc import Iterable

from vitrail.cluster.errors import counted
from vitrail.pipeline.sources.account import some

# The last number in a name, as in `train-0007.tar`, or `train-00007-of-00016-<hash>.parquet`.
_OF = re.compile(r"(.*?)(\d{1,9})(-of-(\d{1,9}))[^/.]*(\.[^/]*)")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})()()((?:[^\d/.]*)\.[A-Za-z][^/]*)")
_LONGEST_GAPS = 100_000


def gaps(names: Iterable[str], expected: Iterable[str] = ()) -> list[str]:
    """A doubt, if files are missing from a series or from those `expected`."""
    present = set(names)
    numbers: dict[tuple[str, str, str, str], dict[int, int]] = defaultdict(dict)
    for name in present:
        folder, slash, base = name.rpartition("/")
        if match := ("-of-" in base and _OF.fullmatch(base)) or _NUMBERED.fullmatch(base):
            front, digits, of, total, end = match.groups()
            numbers[folder + slash + front, of, total, end][int(digits)] = len(digits)
    missing = {name for name in expected if name not in present}
    for (front, of, total, end), widths in numbers.items():
        first, last = min(widths), max(widths)
        if total:
            first = int(last == int(total))  # such a series counts from 0 or from 1
            last = int(total) - 1 + first
        absent = last - first + 1 - len(widths)
        # Numbers that lie far apart and far from 0, as in n01440764.tar, are names and no series.
        if 0 < absent <= (_LONGEST_GAPS if first <= 1 else len(widths)):
            width = min(widths.values())
            missing.update(f"{front}{n:0{width}}{of}{end}" for n in range(first, last + 1) if n not in widths)
    if not missing:
        return []
    listed = some([name.rpartition("/")[2] for name in sorted(missing)])
    return [f"The numbered files have gaps, with {counted(len(missing), 'file')} missing: {listed}."]
