"""Which of a model's classes each of a dataset's classes is. Position alone never decides that in silence."""

import functools
import logging
import re

from vitrail.cluster.errors import UserError
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.class_names import folded

Names = tuple[str, ...] | None

warn_once = functools.cache(logging.getLogger(__name__).warning)  # a sweep numbers a dataset many times


def label_map(dataset: str, index: Index, classes: int, names: Names) -> tuple[int, ...] | None:
    """For each of the index's labels, its number among `classes`. None where they are the same."""
    own = index.class_names
    if own and names and own == names[: len(own)]:
        return None
    if not own:
        if index.classes > classes:
            raise UserError(
                f"Dataset {dataset} has labels up to {index.classes - 1}, but the model has {classes} classes "
                f"(0 to {classes - 1}). Check datasets.{dataset}.label, or fine-tune on this data."
            )
        # A model that learnt from the folders 0, 1, 10, 11, 2, ... has its classes in that order.
        numbered = names and set(names) == set(map(str, range(classes)))
        found = _by_name(tuple(map(str, range(index.classes))), names) if numbered else None
    elif (found := _by_name(own, names)) is None:
        if _are_numbers(own) and not (names and _are_numbers(names)):
            found = _by_number(dataset, own, classes)
        else:
            _expect_same_order(dataset, index, own, classes, names)
    return None if found == tuple(range(index.classes)) else found


def _are_numbers(names: tuple[str, ...]) -> bool:
    return all(name.isascii() and name.isdecimal() and len(name) < 19 for name in names)


def _by_name(own: tuple[str, ...], names: Names) -> tuple[int, ...] | None:
    """By the very names, else whatever their letter case and spacing, if that keeps them all apart."""
    numbers = {name: number for number, name in enumerate(names or ())}
    if numbers.keys() >= set(own):
        return tuple(numbers[name] for name in own)
    spell = (lambda name: str(int(name))) if _are_numbers(own + (names or ())) else folded
    loose = {spell(name): number for name, number in numbers.items()}
    spelt = list(map(spell, own))
    if len(loose) == len(numbers) and len(set(spelt)) == len(set(own)) and loose.keys() >= set(spelt):
        return tuple(loose[name] for name in spelt)
    return None


def _by_number(dataset: str, own: tuple[str, ...], classes: int) -> tuple[int, ...]:
    """Folders named 0, 1, 2 and so on are class numbers, as in ImageNetV2."""
    numbers = tuple(map(int, own))
    if sorted(numbers) == list(range(1, classes + 1)):
        warn_once(
            f"Dataset {dataset} has the classes 1 to {classes}. They are scored as the model's 0 to {classes - 1}."
        )
        return tuple(number - 1 for number in numbers)
    if max(numbers) >= classes:
        raise UserError(
            f"Dataset {dataset} has a class named {max(numbers)}, but the model has {classes} classes "
            f"(0 to {classes - 1}). Use data with the same classes, or fine-tune on this data."
        )
    if len(numbers) < classes:
        warn_once(
            f"Dataset {dataset} has the classes {some(own)}. They are taken as numbers among the model's {classes}."
        )
    return numbers


def _expect_same_order(dataset: str, index: Index, own: tuple[str, ...], classes: int, names: Names) -> None:
    """Numbered labels may have names from another vocabulary (n01440764, tench), but then there are as many."""
    numbers = {name: number for number, name in enumerate(names or ())}
    unknown = [name for name in own if name not in numbers]
    # The same vocabulary in other places means that the numbers differ too.
    moved = sum(numbers.get(name, number) != number for number, name in enumerate(own))
    remedy = "Give its classes the model's names, or the model's numbers as names; or fine-tune on this data."
    if not names and len(own) != classes:
        raise UserError(
            f"Dataset {dataset} has {len(own)} named classes, and the model's {classes} have no names to match them "
            "with. Give the dataset the model's numbers as labels, or as the names of its classes."
        )
    # ImageNet's synsets, sorted, are its classes in their usual order.
    by_name = index.string_labels and not (classes >= 1000 and all(re.fullmatch(r"n\d{8}", name) for name in own))
    if names and (by_name or moved > 0.1 * len(own) or len(own) != classes or _are_numbers(own + names)):
        raise UserError(
            f"Dataset {dataset} has the class {unknown[0]!r}, which is not among the model's {classes} classes "
            f"({some(names, most=3)}). {remedy}"
        )
    pairs = [f"{name} as {names[n] if names else n}" for n, name in enumerate(own) if name not in numbers]
    warn_once(
        f"{len(unknown):,} of the {classes:,} classes of dataset {dataset} have names that the model lacks. There are "
        f"as many classes in both, so they are paired by position: {some(pairs, most=3)}. Check that this is right."
    )
