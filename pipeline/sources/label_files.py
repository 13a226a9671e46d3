"""Labels from a side file, and which of its rows belongs to which image."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from vitrail.cluster.errors import UserError
from vitrail.pipeline.sources import kinds, labels
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.label_tables import LabelTable, Row
from vitrail.pipeline.sources.labels import Label, Labels, LabelSetting, plain_name

_IMAGENET_VALIDATION = re.compile(r"ILSVRC2012_val_(\d{8})")
_TRUTHS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


@dataclass(slots=True)
class _Labelled:
    key: str  # as written
    extension: str
    label: Label
    image: str | None = None  # the one that took this row
    shard: str = ""  # and where it lies


class SideLabels:
    """A whole side file, in memory. `data` is its content where it lies in an archive."""

    def __init__(
        self,
        url: str,
        label: LabelSetting = None,
        key: str | None = None,
        separator: str | None = None,
        data: bytes | None = None,
        guess: bool = True,
    ) -> None:
        self._account = Account()
        self._table = table = LabelTable(url, data, key, label, guess, self._account)
        self.name, self._repeated = table.name, False
        self._rows: dict[str, list[_Labelled]] = {}  # by path, without the extension
        for row in table.rows():
            self._add(row, separator)
        if not self._rows:
            raise UserError(" ".join([f"{self.name} holds no labels.", *self._account.warnings]))
        self.class_names = tuple(table.one_hot if label else sorted(table.one_hot)) or None
        forms = labels.forms(row.label for row in self._every_row())
        vectors = labels.pairs_are_vectors(forms)
        self._account.doubt(*labels.pair_doubts(forms))
        one_each = table.one_hot and all(
            isinstance(row.label, Labels) and len(row.label.values) == 1 for row in self._every_row()
        )
        for each in self._every_row():
            each.label = labels.settled(each.label, vectors)
            if one_each and isinstance(each.label, Labels):
                each.label = each.label.values[0]
        several = [row.label for row in self._every_row() if isinstance(row.label, Labels)]
        self.multi_label = bool(several)
        self.classes = max((its.classes for its in several), default=0)

    def _every_row(self) -> Iterator[_Labelled]:
        return (row for rows in self._rows.values() for row in rows)

    def _add(self, row: Row, separator: str | None) -> None:
        if labels.is_null(row.key) or row.key == "":
            self._account.leave_out("label row", "no key", row.where)
            return
        try:
            label = self._read(row.cells, separator)
        except ValueError as error:
            raise UserError(f"{self.name}, {row.where}: the label of {row.key!r} cannot be read: {error}.") from None
        stem, extension = _parted(str(row.key))
        namesakes = self._rows.setdefault(stem, [])
        if any(
            other.label != label and (other.extension == extension or not other.extension or not extension)
            for other in namesakes
        ):
            raise UserError(
                f"{self.name}, {row.where}: the key {row.key!r} comes twice, with different labels. "
                "An image with several labels has them in one cell, with `label_separator` (--label-separator)."
            )
        if all(other.extension != extension for other in namesakes):
            namesakes.append(_Labelled(str(row.key), extension, label))

    def _read(self, cells: list[object], separator: str | None) -> Label:
        if classes := self._table.one_hot:
            truths = [_TRUTHS.get(re.sub(r"\.0*(e[+-]?0+)?$", "", str(cell).lower())) for cell in cells]
            if None in truths:
                place = truths.index(None)
                raise ValueError(
                    f"the columns {some(classes)} are taken as one-hot, and {classes[place]} holds "
                    f"{str(cells[place])[:40]!r}, not 0 or 1. `label:` (--label) picks the label's column or columns"
                )
            return labels.from_value([name for name, truth in zip(classes, truths, strict=True) if truth])
        [cell] = cells
        if not self._table.is_text:
            return -1 if labels.is_null(cell) else labels.from_value(cell, separator)
        if cell == "" and separator in (None, labels.NONE):
            raise ValueError("it is empty. Give it a class, or -1 to leave the image out")
        return labels.from_cell(str(cell), separator)

    def find(self, path: str, shard: str = "") -> Label | None:
        """An image's label. Its row may lack the extension, and may have fewer or more of the folders in front."""
        stem, extension = _parted(path)
        rows = next(filter(None, self._candidates(stem)), None)
        if not rows:
            return None
        rows = [row for row in rows if row.extension == extension] or rows
        if any(row.label != rows[0].label for row in rows):
            raise UserError(
                f"{self.name}: the rows {some([repr(row.key) for row in rows])} all fit the image {path!r}, and their "
                "labels differ. Give each key the image's own folders and extension."
            )
        row = rows[0]
        image = f"{stem}.{extension}" if row.extension and extension else stem
        if row.image not in (None, image):
            raise UserError(
                f"{self.name}: the row {row.key!r} fits two images, {row.image!r} and {image!r}. "
                "Give each key the image's own folders and extension, or read only the folder that the file is for."
            )
        if row.image is None:
            row.image, row.shard = image, shard
        elif row.shard != shard and not self._repeated:
            self._repeated = True
            self._account.doubt(f"Keys such as {image!r} come in several shards, and all get their one row's label.")
        return row.label

    def _candidates(self, stem: str) -> Iterator[list[_Labelled] | None]:
        if self._table.by_position:
            if not (match := _IMAGENET_VALIDATION.search(stem)):
                raise UserError(
                    f"{self.name} is a plain list, as ReaL's real.json is, so keys must hold ILSVRC2012_val_<number>, "
                    f"and {stem!r} does not. Give the labels as an object keyed by sample."
                )
            yield self._rows.get(str(int(match[1])))
            return
        yield self._rows.get(stem)
        yield self._by_ending.get(stem)
        *_, name = endings = [stem, *_endings(stem)]
        yield from map(self._rows.get, endings[1:])
        if name.isdecimal():  # a spreadsheet drops the zeros in front of a number, and pandas may add `.0`
            number = name.lstrip("0") or "0"
            yield from map(self._rows.get, (number, f"{number}.0"))

    @cached_property
    def _by_ending(self) -> dict[str, list[_Labelled]]:
        found: dict[str, list[_Labelled]] = {}
        for stem, rows in self._rows.items():
            for ending in _endings(stem):
                found.setdefault(ending, []).extend(rows)
        return found

    @property
    def example(self) -> str:
        return next(self._every_row()).key

    def account(self) -> Account:
        """What was not used, once every image has been looked up."""
        account = Account()
        account.add(self._account)
        for row in self._every_row():
            if row.image is None:
                account.leave_out("label row", "no image has that name", row.key)
        return account


def _parted(key: str) -> tuple[str, str]:
    """A path without its extension, if it has an image's; and that extension."""
    path = re.sub(r"^(\.{0,2}/)+", "", plain_name(key).replace("\\", "/"))
    extension = kinds.extension(path)
    known = extension in kinds.IMAGE_FIELDS or extension in kinds.UNDECODED
    return (path[: -len(extension) - 1], extension) if known else (path, "")


def _endings(path: str) -> list[str]:
    """`b/c` and `c`, for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
