"""Class names that are not what they seem: missing values, several names in one, and one name spelt twice."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

from vitrail.cluster.errors import UserError
from vitrail.pipeline.sources.account import some

_MISSING = re.compile(r"None|NA|(?i:nan|null|n/a|<na>|undefined|#n/a|#(ref|value|num|null)!|#name\?|#div/0!|-?inf)|\?")
_PRINTED = re.compile(r"(?i:(torch\.|tf\.)?tensor|array|(np|numpy)\.\w+)\(.*\)|b'.*'|\[.*\]|\{.*\}|\(.*,.*\)|<\S+ .*>")
_NEVER_IN_A_NAME = re.compile(r"\||;(?=\S)|(?<=\D),(?=\S)")


def folded(name: str) -> str:
    """The same for names that differ only in letter case, spacing, letter width, or a stray mark at an end."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\u200b-\u200d\ufeff]|(?<=\w)-(?=\w)", "", plain).strip(".,'\"") or plain


def is_no_name(text: str) -> bool:
    return bool(_MISSING.fullmatch(text) or _PRINTED.fullmatch(text))


def spelt_twice(names: Iterable[str]) -> list[str]:
    """A doubt, if there is cause. Such names stay separate classes, since `a` and `A` may be."""
    spellings = defaultdict(list)
    for name in sorted(set(names)):
        spellings[folded(name)].append(name)
    alike = [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]
    doubt = f"Some names differ only in letter case, spacing or punctuation, and are separate classes: {some(alike)}."
    return [f"{doubt} If they are one class, spell them alike."] if alike else []


def check_labels(names: Collection[str], separator: str | None, owner: Callable[[str], str]) -> list[str]:
    """Refuse labels that cannot be class names, and return doubts about others. `owner` says who has a label."""
    ordered = sorted(names)
    for name in ordered:
        if _MISSING.fullmatch(name):
            raise UserError(
                f"{owner(name)} has the label {name!r}, which stands for a missing value. Give it a class, or -1 to "
                "leave it out. If that is a class's name, list the classes in a classnames.txt beside the data."
            )
        if _PRINTED.fullmatch(name):
            raise UserError(
                f"{owner(name)} has the label {name!r}, which is a printed object and no class name. "
                "Write the plain number or name, as `.item()` gives it."
            )
    if separator:
        return []
    doubts = []
    for mark in "|;, ":
        sure, likely = _joined(ordered, mark)
        if suspects := sure or likely:
            option = "space" if mark == " " else f"'{mark}'"
            question = (
                f"{owner(suspects[0])} has the label {suspects[0]!r}, which may be several names. If so, give "
                f"`label_separator: {option}` (--label-separator {option}). If it is one, give `label_separator: none`."
            )
            if sure:
                raise UserError(question)
            doubts.append(question)
    return doubts[:1]


def _joined(names: list[str], mark: str) -> tuple[list[str], list[str]]:
    """The names that are surely lists parted by `mark`, and those that may be. `hot dog` beside `dog` may be."""
    alone = set(names)
    parts = {name: [part.strip() for part in name.split(mark)] for name in names if mark in name}
    uses = Counter([*names, *(part for its in parts.values() for part in set(its))])
    # Combinations outnumber their words, and differ in length. `red shirt` and `blue dress` do only the first.
    words = uses.keys() - parts.keys()
    combined = len(words) < len(names) and len({name.count(mark) for name in names}) > 1
    sure = [
        name
        for name, its in parts.items()
        if alone.issuperset(its)
        or mark in _NEVER_IN_A_NAME.findall(name)
        or (all(uses[part] > 1 for part in its) and (combined or mark != " "))
    ]
    return sure, [name for name, its in parts.items() if mark != " " or alone.intersection(its)]
