"""From the labels as they were written to a dataset's classes. `pack` and the index both go by these rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from vitrail.errors import UserError
from vitrail.pipeline.sources import class_names
from vitrail.pipeline.sources.account import MOST_LOST, some
from vitrail.pipeline.sources.labels import MAX_CLASSES
from vitrail.pipeline.sources.splits import role_of

Value = int | str

_INTEGER = re.compile(r"-?[0-9]{1,9}")
_CODE = re.compile(r"\w{1,2}|\S*\d\S*")  # a name that may stand among numbers: A, K, 10B
_QUANTITY = re.compile(
    r"(?<![a-z])(ages?|boneage|years?|price|cost|count|score|weight|height|width|length|size|mass|area|angle|bmi"
    r"|temperature|distance|duration|percent(age)?)(?![a-z])(?![ _-]?(id|class|group|bin|category))"
)
_FEW_VALUES = 10
_LIST_THEM = "list them in a classnames.txt beside the data"


@dataclass(frozen=True)
class LabelSource:
    """Where labels came from, which says how they may be read."""

    where: str  # for messages
    owner: Callable[[Value], str]  # words for the first sample that has a label
    listed: Sequence[str] | None = None  # the class names that came with the data
    listed_in: str = ""
    in_file: bool = False  # whether a person wrote the labels in a label file
    column: str | None = None
    guessed: bool = False  # whether that column was taken for want of another
    signed: bool = True  # whether a negative label was written as a number, and is no empty cell
    multi_label: bool = False
    numbered: bool = False  # whether numbers are known to count from 0: in multi-hot vectors, and in packed shards
    separator: str | None = None


@dataclass(frozen=True)
class Classes:
    """A dataset's class names, and how the labels as they were written map to them."""

    names: tuple[str, ...] | None = None  # None where the labels are bare class numbers
    renamed: dict[Value, str] = field(default_factory=dict)  # the labels that stand for a class of another spelling
    doubts: list[str] = field(default_factory=list)
    loss: str | None = None  # why leaving out the negative labels needs the user's word
    lines: dict[Value, int] = field(default_factory=dict)  # names, such as a folder's `7`, that are class numbers

    def numbers(self) -> dict[Value, int]:
        """Return the class number of each label that stands for a name. Any other label is its own number."""
        numbers: dict[Value, int] = {name: number for number, name in enumerate(self.names or ())}
        return numbers | {label: numbers[name] for label, name in self.renamed.items()} | self.lines


def settle_classes(counts: Mapping[str, Counter[Value]], source: LabelSource) -> Classes:
    """Return the classes of a dataset, given how often each label occurs in each split, or raise UserError."""
    total = sum(counts.values(), Counter[Value]())
    numbers = {value for value in total if isinstance(value, int)}
    words = {value for value in total if isinstance(value, str)}
    if source.listed:
        return Classes(tuple(source.listed), _match_listed(numbers, words, source.listed, source))
    if not words:
        return _settle_numbers(counts, total, numbers, source)
    renamed: dict[Value, str] = {number: str(number) for number in numbers if number >= 0}
    doubts = class_names.check_labels(words, source.separator, source.owner)
    if renamed:
        plain_words = sorted(word for word in words if not _CODE.fullmatch(word))
        if plain_words:
            raise _mixed(max(numbers), plain_words[0], source)
    if len(words) > MAX_CLASSES:
        raise UserError(f"{source.where} is past the limit of {MAX_CLASSES:,} classes.")
    _refuse_free_text(total, words, source)
    by_split = {
        split: Counter({label: count for label, count in labels.items() if isinstance(label, str)})
        for split, labels in counts.items()
    }
    merged = class_names.merge_spellings(by_split)
    names = tuple(sorted((words - merged.keys()) | set(renamed.values())))
    renamed.update(merged.items())
    doubts += compare_splits(counts, renamed, source.where, f"If they are classes of their own, {_LIST_THEM}.")
    return Classes(names, renamed, doubts + describe_merged(merged))


def compare_splits(
    counts: Mapping[str, Counter[Value]], renamed: Mapping[Value, str], where: str, remedy: str | None
) -> list[str]:
    """Return a sentence for each split with class names that no training image has.

    Given a `remedy`, a scored split with over 5% of its images in such classes is refused: `cats` beside `cat`.
    """
    by_name = {split: Counter[Value]() for split in counts}
    for split, labels in counts.items():
        for label, count in labels.items():
            by_name[split][renamed.get(label, label)] += count
    trained = {name for split, names in by_name.items() if role_of(split) == "train" for name in names}
    if not trained:
        return []
    doubts = []
    for split, names in sorted(by_name.items()):
        if unknown := sorted(name for name in names if isinstance(name, str) and name not in trained):
            doubts.append(f"The split {split or 'other'!r} has classes that no training image has: {some(unknown)}.")
            too_many = sum(names[name] for name in unknown) > MOST_LOST * names.total()
            if remedy and too_many and role_of(split):
                raise UserError(f"{where}: {doubts[-1]} Spell each class alike in every split. {remedy}")
    return doubts


def describe_merged(merged: Mapping[str, str]) -> list[str]:
    """Return a sentence about the spellings that were taken for one class, or none if there are none."""
    if not merged:
        return []
    pairs = some([f"{other!r} as {main!r}" for other, main in sorted(merged.items())])
    return [f"Some names are read as other spellings of a class: {pairs}. If they are classes, {_LIST_THEM}."]


def match_spellings(words: Collection[str], listed: Sequence[str]) -> dict[str, str]:
    """Return the listed name of each word that is one, as written or in one other spelling."""
    exact, spellings = set(listed), defaultdict[str, set[str]](set)
    if not exact.issuperset(words):
        for name in listed:
            spellings[class_names.spelling_key(name)].add(name)
    candidates = {word: {word} if word in exact else spellings[class_names.spelling_key(word)] for word in words}
    return {word: min(names) for word, names in candidates.items() if len(names) == 1}


def _mixed(number: int, word: str, source: LabelSource) -> UserError:
    return UserError(
        f"Labels are all numbers or all names. {source.owner(number)} has the label {number}. {source.owner(word)} "
        f"has the label {word!r}. If both are names of classes, {_LIST_THEM}."
    )


def _match_listed(numbers: set[int], words: set[str], listed: Sequence[str], source: LabelSource) -> dict[Value, str]:
    """Return the listed name of each label that is written otherwise. Raise UserError for one that is not listed.

    A number counts lines from 0, unless the list has those very numbers as its names.
    """
    matched = match_spellings(words, listed)
    if unknown := sorted(words - matched.keys()):
        raise UserError(f"{source.owner(unknown[0])} has the label {unknown[0]!r}, which is not in {source.listed_in}.")
    renamed: dict[Value, str] = {word: name for word, name in matched.items() if word != name}
    by_value = {int(name): name for name in listed if _INTEGER.fullmatch(name)}
    non_negative = {number for number in numbers if number >= 0}
    if (words or source.in_file) and not source.numbered and by_value.keys() >= non_negative:
        renamed.update((number, by_value[number]) for number in numbers if number in by_value)
    elif non_negative and words:
        raise _mixed(max(non_negative - by_value.keys() or non_negative), min(words), source)
    elif non_negative and max(non_negative) >= len(listed):
        from_one = ""
        if max(non_negative) == len(listed):
            from_one = " If the labels count from 1, write the classes' names in their place."
        raise UserError(
            f"{source.owner(max(non_negative))} has the label {max(non_negative)}, but {source.listed_in} names "
            f"{len(listed)} classes, 0 to {len(listed) - 1}.{from_one}"
        )
    return renamed


def _settle_numbers(
    counts: Mapping[str, Counter[Value]], total: Counter[Value], numbers: set[int], source: LabelSource
) -> Classes:
    """Return the classes for labels that are all numbers. Numbers that do not count from 0 become class names."""
    non_negative = sorted(number for number in numbers if number >= 0)
    if source.numbered or not non_negative:
        return Classes()
    if source.signed and not source.multi_label:
        is_scale = source.in_file and min(numbers) < -1 and len(numbers) == max(numbers) - min(numbers) + 1
        if is_scale or (numbers == {-1, 1} and any(len(labels) == 2 for labels in counts.values())):
            return _named_by_value(sorted(numbers))
        if source.in_file and numbers == {-1, 0, 1} and total[-1] > max(1, MOST_LOST * total.total()):
            return Classes(
                loss=f"The labels are -1, 0 and 1, and the {total[-1]:,} images of -1 would be left out, since a "
                f"negative label means skip. If all three are classes, {_LIST_THEM}."
            )
    in_one_column = source.in_file and not source.multi_label
    if in_one_column:
        _refuse_quantities(non_negative, source)
    is_run = len(non_negative) == non_negative[-1] - non_negative[0] + 1
    # Among very few samples, class 0 may be absent by chance.
    is_telling = len(non_negative) > 2 or (len(non_negative) == 2 and min(total[number] for number in non_negative) > 1)
    counts_from_one = is_run and is_telling and (non_negative[0] == 1 or (in_one_column and non_negative[0] > 1))
    are_codes = in_one_column and len(non_negative) > 1 and non_negative[-1] > 2 * len(non_negative) + 10
    return _named_by_value(non_negative) if counts_from_one or are_codes else Classes()


def _named_by_value(numbers: list[int]) -> Classes:
    return Classes(tuple(map(str, numbers)), {number: str(number) for number in numbers})


def _refuse_quantities(numbers: list[int], source: LabelSource) -> None:
    """Raise UserError if the labels look like measurements, such as ages or prices."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", source.column or "").lower()
    like_ages = numbers[0] >= 10 and numbers[-1] <= 120
    if len(numbers) > _FEW_VALUES and (like_ages or _QUANTITY.search(words)):
        column = f" in the column {source.column!r}" if source.column else ""
        raise UserError(
            f"{source.where}: the labels{column} are {len(numbers):,} numbers from {numbers[0]:,} to {numbers[-1]:,}, "
            "which look like amounts and not like classes. To predict the amounts, name the column with `target:` "
            "(init's --target) and use `objective: regress`. `label:` (--label) picks another column. If each number "
            f"is a class, {_LIST_THEM}."
        )


def _refuse_free_text(total: Counter[Value], words: set[str], source: LabelSource) -> None:
    """Raise UserError if the labels are nearly all different, as captions and identifiers are."""
    uses = sum(total[word] for word in words)
    singles = [word for word in words if total[word] == 1]
    # Only up to a comma, since ImageNet's names go on with synonyms.
    are_sentences = sum(len(word.partition(",")[0].split()) for word in words) >= 3 * len(words) and len(singles) > 4
    are_unique = source.guessed and len(singles) >= _FEW_VALUES and len(singles) > uses / 2
    if are_unique or (are_sentences and len(singles) > max(len(words) / 2, uses / 4)):
        column = f" in the column {source.column!r}" if source.column else ""
        raise UserError(
            f"{source.where}: {len(singles):,} of the {len(words):,} labels{column} have one image each, such as "
            f"{min(singles)[:80]!r}, so they look like captions or identifiers and not like classes. "
            "`label:` (--label) picks another column or field, and `label: none` (--label none) reads none. "
            f"If they are classes, {_LIST_THEM}."
        )
