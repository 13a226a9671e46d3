"""A sample's label from the bytes of its `.cls`, `.npy` or `.json` member, and the names of the classes."""

import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import files

NONE = "none"  # as `label`, that there are no labels; as `label_separator`, that a text is one name
NEGATIVE = "the label is negative or null, which means skip"
MAX_CLASSES = 1_000_000
MAX_LABELS_A_SAMPLE = 500  # so that a position in an index part's flat label array fits 31 bits
MAX_LABEL_BYTES = 16 << 20
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_SEPARATORS = {"space": " ", "tab": "\t", "\\t": "\t"}
_NOT_A_NAME = re.compile(r"[-+0-9.,\s\[\]]*|.*[\x00-\x1f].*")


class Labels(NamedTuple):
    """The labels of a multi-label sample."""

    values: tuple[int, ...] | tuple[str, ...]
    classes: int = 0  # a multi-hot vector's length
    pair: bool = False  # `values` are two zeros or ones, as written: see `settled`


Label = int | str | Labels
LabelSetting = str | tuple[str, ...] | None  # the dataset key `label`


def is_none(setting: LabelSetting) -> bool:
    """Return whether the setting is `label: none`, which asks for no labels."""
    return isinstance(setting, str) and setting.lower() == NONE


class LabelField(NamedTuple):
    """Where a sample's label is: the member with this extension, and a field within it if that is JSON."""

    member: str
    path: str | None = None  # within a JSON member

    def __str__(self) -> str:
        return self.member if self.path is None else f"{self.member}:{self.path}"

    def parse(self, data: bytes, separator: str | None = None) -> Label:
        """Return the label in a member's bytes, or raise ValueError with the reason."""
        if len(data) > MAX_LABEL_BYTES:
            raise ValueError(f"it is past the limit of {MAX_LABEL_BYTES >> 20} MiB")
        if self.path is not None:
            return from_value(json_field(data, self.path), separator)
        if self.member.endswith("npy"):
            return _from_array(data)
        return _in_range(int(data)) if data.isdigit() else from_text(data.decode("utf-8-sig"), separator)

    def can_parse(self, data: bytes, separator: str | None = None) -> bool:
        """Return whether a member's bytes hold a label."""
        try:
            self.parse(data, separator)
        except ValueError:
            return False
        return True


def label_fields(setting: LabelSetting) -> tuple[LabelField, ...]:
    """Return the members to look in for the dataset key `label`, the first choice first."""
    if setting is None:
        return LabelField("cls"), LabelField("npy"), LabelField("json", "label")
    if not isinstance(setting, str):
        raise UserError(
            "`label` lists several columns, and there is no label file. Name one with `labels:` (--labels)."
        )
    member, colon, path = setting.partition(":")
    member = member.lower().lstrip(".")
    if not member or (colon and not path) or member.endswith("json") != bool(colon):
        raise UserError(f"`label` is none, cls, npy or json:<field>, not {setting!r}.")
    return (LabelField(member, path or None),)


def json_field(data: bytes, path: str) -> object:
    """Return a field of a JSON member, or raise ValueError. Dots in `path` lead into nested objects."""
    try:
        return field_of(json.loads(data), path)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def field_of(document: object, path: str) -> object:
    """Return a field of parsed JSON, as `json_field` does."""
    value = document
    is_literal_key = isinstance(value, dict) and path in value  # a key may have dots of its own
    parts = [path] if is_literal_key else path.split(".")
    for part in parts:
        if not isinstance(value, dict) or part not in value:
            has = ", ".join(list(document)[:30]) if isinstance(document, dict) else "none"
            raise ValueError(f"it has no field {path!r} (its fields: {has}). Pick one with `label: json:<field>`")
        value = value[part]
    return value


def _in_range(number: int) -> int:
    if number >= MAX_CLASSES:
        raise ValueError(f"{number} is past the limit of {MAX_CLASSES:,} classes")
    return max(number, -1)


def plain_name(text: str) -> str:
    """Return one spelling for names that look the same: macOS composes accents otherwise, and editors add spaces."""
    return unicodedata.normalize("NFC", " ".join(text.encode("utf-8", "backslashreplace").decode().split()))


def from_text(text: str, separator: str | None = None) -> Label:
    """Return a class number if the text is one, else a class name. With a separator, there may be several or none."""
    if separator and separator != NONE:
        mark = _SEPARATORS.get(separator, separator)
        labels = [from_text(part) for part in text.split(None if mark == " " else mark) if part.strip()]
        return labels[0] if len(labels) == 1 else from_value(labels)
    text = plain_name(text)
    if _NUMBER.fullmatch(text):
        return _single(float(text))
    if _NOT_A_NAME.fullmatch(text):
        several = ". If it is several, give `label_separator` (--label-separator)" if re.search("[, ]", text) else ""
        raise ValueError(f"{text[:40]!r} is neither a class number nor a class name{several}")
    return text


def from_cell(text: str, separator: str | None) -> Label:
    """Return a CSV cell's label: as `from_text`, or numbers as `3 17`, or a list as JSON, Python or NumPy prints it."""
    if re.fullmatch(r"[0-9]+( +[0-9]+)+", text):
        return from_text(text, " ")
    if not re.fullmatch(r"\[.*\]|\{['\"0-9].*\}|\(['\"0-9].*,.*\)", text, re.DOTALL):
        return from_text(text, separator)
    try:
        listed = json.loads(text)
    except (ValueError, RecursionError):
        inside = text[1:-1]
        if not _QUOTED.sub("", inside).strip(", \r\n"):
            listed = [re.sub(r"\\(['\"\\])", r"\1", one or other) for one, other in _QUOTED.findall(inside)]
        elif re.search(r"[]['\"{}]|\.\.\.", inside):
            raise ValueError(f"{text[:40]!r} is no plain list of class numbers or names") from None
        else:
            parts = inside.split("," if "," in inside or re.search(r"[^-+.\d\se]", inside) else None)
            truths = {"True": True, "False": False}
            listed = [truths[part] if part in truths else from_text(part) for part in map(str.strip, parts) if part]
    return from_value(listed)


def from_value(value: object, separator: str | None = None) -> Label:
    """Return the label in a JSON or Parquet value: a number, a name, a list of either, or a multi-hot list."""
    if isinstance(value, str) and separator not in (None, NONE):
        return from_text(value, separator)
    if not isinstance(value, list):
        return _single(value)
    if len(value) < 2 or not all(item in (0, 1) for item in value):
        return _several([_single(item) for item in value], 0)
    if len(value) == 2:
        return Labels(tuple(map(int, value)), pair=True)
    # Three or more zeros and ones repeat a value, so they cannot be class numbers.
    return _several([i for i, item in enumerate(value) if item], len(value))


def is_null(value: object) -> bool:
    """Return whether a table's cell is empty: None, or NaN as pandas writes it."""
    return value is None or value != value


def values_of(label: Label | None) -> Sequence[int | str]:
    """Return a sample's classes, be they one, several or none."""
    if isinstance(label, Labels):
        return label.values
    return () if label is None else (label,)


def is_negative(label: Label | None) -> bool:
    """Return whether a label is a negative number, which usually means that the image is to be skipped."""
    return isinstance(label, int) and label < 0


def forms(labels: Iterable[Label]) -> set[str]:
    """Return the forms that labels take, for `pairs_are_vectors`: each pair as text, and "other" for all else."""
    return {
        str(list(label.values)) if isinstance(label, Labels) and label.pair else "other"
        for label in labels
        if label != -1
    }


def pairs_are_vectors(found: Collection[str]) -> bool:
    """Return whether `[1, 0]` is a one-hot vector, and not the classes 1 and 0: so it is if every label is a pair."""
    if set(found) == {"[0, 1]"}:
        raise UserError(
            "Every label is [0, 1], which may be the classes 0 and 1, or class 1 as a one-hot vector. "
            "Write [1, 1] for the first, or 1 for the second."
        )
    return bool(found) and "other" not in found


def settled(label: Label, vectors: bool) -> Label:
    """Return a pair such as `[1, 0]` as a multi-hot vector if `vectors`, or else as classes.

    Any other label is returned as it is.
    """
    if not isinstance(label, Labels) or not label.pair:
        return label
    if vectors:
        return Labels(tuple(i for i, item in enumerate(label.values) if item), 2)
    return Labels(tuple(number for number in (0, 1) if number in label.values))


def _single(value: object) -> int | str:
    if isinstance(value, str) and (name := plain_name(value)):
        return name
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return _in_range(int(value))
    raise ValueError(f"{str(value)[:40]!r} is neither a class number nor a class name")


def _several(values: list[int] | list[int | str], classes: int) -> Labels:
    if len(values) > MAX_LABELS_A_SAMPLE or classes > MAX_CLASSES:
        raise ValueError(f"it is past the limit of {MAX_LABELS_A_SAMPLE} labels among {MAX_CLASSES:,} classes")
    numbers = {value for value in values if isinstance(value, int) and value >= 0}
    names = {value for value in values if isinstance(value, str)}
    if numbers and names:
        raise ValueError("it mixes class numbers and class names")
    return Labels(tuple(sorted(names)) if names else tuple(sorted(numbers)), classes)


def _from_array(data: bytes) -> Label:
    # The header is read apart, since `np.load` allocates whatever shape it claims.
    stream = io.BytesIO(data)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except Exception as error:  # NumPy lets its tokeniser's errors through
        raise ValueError(f"it is not a NumPy array: {error}") from None
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype} values, not numbers")
    array = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape).squeeze()
    if array.ndim == 0:
        return _single(array.item())
    if array.ndim > 1 or not np.all((array == 0) | (array == 1)):
        raise ValueError("it is neither one class number nor a vector of zeros and ones")
    return _several(np.flatnonzero(array).tolist(), len(array))


def read_class_names(url: str) -> tuple[str, ...]:
    """Return the names in a file with one a line: line 1 is class 0."""
    names = tuple(map(plain_name, re.split(r"\r\n|\r|\n", files.read_text(url).rstrip())))
    for number, name in enumerate(names, 1):
        if not name or "\0" in name:
            raise UserError(
                f"{storage.redact(url)}, line {number}: there is no class name. "
                "The file holds one name a line, in class order, as UTF-8 text."
            )
    if len(names) > MAX_CLASSES:
        raise UserError(f"{storage.redact(url)} is past the limit of {MAX_CLASSES:,} classes.")
    return names
