"""Class names that are not what they seem: missing values, several names in one, and one name spelt twice."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from vitrail.errors import UserError
from vitrail.pipeline.sources.splits import role_of

_MISSING = re.compile(r"None|NA|(?i:nan|null|n/a|<na>|undefined|#n/a|#(ref|value|num|null)!|#name\?|#div/0!|-?inf)|\?")
_PRINTED = re.compile(r"(?i:(torch\.|tf\.)?tensor|array|(np|numpy)\.\w+)\(.*\)|b'.*'|\[.*\]|\{.*\}|\(.*,.*\)|<\S+ .*>")
_NEVER_IN_A_NAME = re.compile(r"\||;(?=\S)|(?<=\D),(?=\S)")


def folded(name: str) -> str:
    """Return a form shared by names that differ only in letter case, spacing, letter width or a mark at an end."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\u200b-\u200d\ufeff]|(?<=\w)-(?=\w)", "", plain).strip(".,'\"") or plain


def is_no_name(text: str) -> bool:
    """Return whether a text is a missing value or a printed object, such as `nan` or `tensor(3)`."""
    return bool(_MISSING.fullmatch(text) or _PRINTED.fullmatch(text))


def merge_spellings(counts: Mapping[str, Counter[str]]) -> dict[str, str]:
    """Return the main spelling of each name that is another spelling of a class. `counts` has each split's labels.

    The main spelling is the commonest one in the training split.
    """
    total = sum(counts.values(), Counter[str]())
    trained = sum((names for split, names in counts.items() if role_of(split) == "train"), Counter[str]())
    groups = defaultdict[str, list[str]](list)
    for name in sorted(total, key=lambda name: (-trained[name], -total[name], name)):
        groups[spelling_key(name)].append(name)
    alike = [group for group in groups.values() if len(group) > 1]
    merged = {}
    for main, *others in alike:
        for other in others:
            side_by_side = any(main in names and other in names for names in counts.values())
            # `a` and `A` are two letters. So ImageNet's `Cardigan` is a dog, and its `cardigan` a garment.
            is_short = len(folded(main)) <= 2
            is_rare_twin = (
                100 * len(alike) <= len(groups) and main.lower() == other.lower() and 2 * total[other] >= total[main]
            )
            if not (side_by_side and (is_short or is_rare_twin)):
                merged[other] = main
    return merged


def spelling_key(name: str) -> str:
    """Return what all spellings of a class share. Its numbers stay apart, since `1_10` is not `11_0`."""
    return " ".join([folded(name), *re.findall(r"\d+", name)])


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
    """Return the names that are surely lists joined by `mark`, and those that may be, as `hot dog` beside `dog`."""
    alone = set(names)
    parts = {name: [part.strip() for part in name.split(mark)] for name in names if mark in name}
    uses = Counter([*names, *(part for pieces in parts.values() for part in set(pieces))])
    # Combinations outnumber their words, and differ in length. `red shirt` and `blue dress` do only the first.
    words = uses.keys() - parts.keys()
    combined = len(words) < len(names) and len({name.count(mark) for name in names}) > 1
    sure = [
        name
        for name, pieces in parts.items()
        if alone.issuperset(pieces)
        or mark in _NEVER_IN_A_NAME.findall(name)
        or (all(uses[part] > 1 for part in pieces) and (combined or mark != " "))
    ]
    with_a_class = [name for name, pieces in parts.items() if alone.intersection(pieces)]
    if mark != " " and 100 * len(with_a_class) > len(names):  # ImageNet has one: `maillot, tank suit` beside `maillot`
        sure = sure or with_a_class
    return sure, with_a_class if mark == " " else list(parts)
