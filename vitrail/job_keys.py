"""Annotations for the fields of settings. The job file's schema is made from them; they themselves need no pydantic.

They are read at run time, so a module of settings does not use `from __future__ import annotations`.
"""

import dataclasses
import re
import typing
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from vitrail.errors import nearest

T = TypeVar("T")

MAX_COUNT = 10**12
DERIVED = "derived"  # marks a field that is worked out, and is no key of a job file
INCIDENTAL = "incidental"  # marks a field that cannot change a stage's result, and is no part of its identity


@dataclass(frozen=True)
class Within:
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None


@dataclass(frozen=True)
class Before:
    """Expands a short form, before the value is checked."""

    convert: Callable[[Any], Any]
    short_for: str | None = None  # the key that a bare value is for, if the short form is that


@dataclass(frozen=True)
class After:
    """Returns the checked value, or raises ValueError."""

    check: Callable[[Any], Any]


@dataclass(frozen=True)
class Key:
    """The field's name in a job file, where that is not its name in Python."""

    name: str


class ByKind:
    """Picks the member of a union that a mapping is checked against, by the mapping's `kind` or another key."""

    def __init__(self, key: str = "kind", /, **sections: type) -> None:
        self.key, self.sections = key, sections


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", text):
        raise ValueError(f"`{text}` is not a name: use up to 100 letters, digits, - and _")
    return text


def _filled(value: Any) -> Any:
    if not value:
        raise ValueError("should not be empty")
    return value


def short_for(*keys: str) -> Before:
    """A bare value stands for the mapping that gives it to each of `keys`."""
    return Before(lambda value: value if isinstance(value, dict | None) else dict.fromkeys(keys, value), keys[0])


def one_of(table: Collection[str]) -> After:
    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"cannot be `{name}`. {nearest(name, table)}")
        return name

    return After(check)


Filled = After(_filled)
Off = Before(lambda value: None if value is False or value in (0, "off", "none") else value)
Listed = Before(lambda value: value if isinstance(value, list | tuple) else [] if value is None else [value])
Only = Before(lambda value: value[0] if isinstance(value, list) and len(value) == 1 else value)  # [a] means a

Text = Annotated[str, Filled]
Name = Annotated[str, After(_name)]
Names = Annotated[tuple[Name, ...], Listed, After(lambda names: tuple(dict.fromkeys(names)))]
Count = Annotated[int, Within(ge=1, le=MAX_COUNT)]
BatchSize = Annotated[int, Within(ge=1, le=2**20)]  # so that steps x batch fits 64 bits, and a batch can be listed
Whole = Annotated[int, Within(ge=0, lt=2**63)]
Positive = Annotated[float, Within(gt=0)]
Amount = Annotated[float, Within(ge=0)]
Rate = Annotated[float, Within(ge=0, lt=1), Before(lambda value: 0 if value is None or value is False else value)]
Share = Annotated[float, Within(ge=0, le=1)]


def keys(section: Any) -> Iterator[tuple[str, dataclasses.Field[Any], tuple[Any, ...]]]:
    """Each job key of a settings class, with its field and that field's annotations."""
    for field in dataclasses.fields(section):
        marks = typing.get_args(field.type)[1:] if typing.get_origin(field.type) is Annotated else ()
        if DERIVED not in marks:
            yield next((mark.name for mark in marks if isinstance(mark, Key)), field.name), field, marks


def plain(value: Any) -> Any:
    """Settings as a job file would give them in full."""
    if dataclasses.is_dataclass(value):
        return {key: plain(getattr(value, field.name)) for key, field, _ in keys(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def part(section: type[T], settings: Any) -> T:
    """The fields that `settings` inherits from `section`, on their own."""
    return section(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(section)})  # type: ignore[arg-type]
