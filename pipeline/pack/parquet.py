"""The images, labels and captions of a Parquet file, as Hugging Face and img2dataset write them."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.pipeline.pack.inputs import Entry
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.texts import with_cells
from vitrail.pipeline.sources import split_column, tar
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.captions import caption_columns, captions_in
from vitrail.pipeline.sources.labels import Label, from_value, is_none, is_null

_EXTENSIONS = {b"\x89PNG": "png", b"RIFF": "webp", b"GIF8": "gif", b"BM": "bmp", b"II*": "tiff", b"MM\0": "tiff"}
_LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class", "target")
_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "photo", "picture", "image_bytes", "pixel_values")
_NO_PICTURE = re.compile(
    r"mask|annot|label|seg|depth|thumb|conditioning|edge|audio|embedding|hash|md5|sha\d", re.IGNORECASE
)
_KEY_COLUMNS = ("key", "__key__", "file_name", "filename", "image_id", "id")


class ParquetImages:
    """Reads the images of one Parquet file, from the columns that the options name or whose names suggest them."""

    def __init__(self, source: IO[bytes], options: PackOptions, account: Account) -> None:
        self._parquet = pq.ParquetFile(source, buffer_size=1 << 20)
        self._separator, self._account = options.label_separator, account
        schema = self._parquet.schema_arrow
        with_bytes = [field.name for field in schema if _holds_bytes(field.type)]
        self._image = _column("image", options.image or _image_column(with_bytes), with_bytes, schema)
        self._label = None
        by_lower_case = {name.lower(): name for name in schema.names if name not in (*with_bytes, options.label)}
        wanted = (name.lower() for name in caption_columns(options.caption))
        self._caption = next((by_lower_case[name] for name in wanted if name in by_lower_case), None)
        self.is_captioned_only = False
        if not options.labels and not is_none(options.label):
            label = options.label or next((name for name in _LABEL_COLUMNS if name in schema.names), None)
            self.is_captioned_only = bool(self._caption) and label is None
            if not self.is_captioned_only:
                self._label = _column("label", label, schema.names, schema)
        self._key = next((name for name in _KEY_COLUMNS if name in schema.names), None)
        self._split = self._split_column(schema)
        self._columns = list(dict.fromkeys(filter(None, (self._image, self._label, self._key, self._split))))
        self._fields: list[str] = []  # the columns that go into each sample's .json
        if self._caption:
            self._fields = [name for name in by_lower_case.values() if name not in (self._label, self._caption)]
            self._columns = list(dict.fromkeys([*self._columns, self._caption, *self._fields]))
        self._splits = split_column.SplitColumn("A Parquet file")
        self.class_names = _class_names(schema, self._label)
        if others := [name for name in schema.names if name not in self._columns]:
            read = f"the image is {self._image!r} and the label {self._label or 'none'!r}"
            account.leave_out("column", f"{read}. --image and --label pick others", *others)

    def _split_column(self, schema: pa.Schema) -> str | None:
        """Return the column that holds each row's split, if there is one."""
        names = [field.name for field in schema if split_column.is_likely(field.name) and field.name != self._label]
        finder = split_column.SplitColumn("A Parquet file")
        if names:
            for batch in self._parquet.iter_batches(columns=names, use_threads=False):
                for row in batch.to_pylist():
                    finder.see(row)
        return finder.choose()

    def entries(self, spool: str, keep: Callable[[bytes], int]) -> Iterator[Entry]:
        """Yield an entry for each row. `keep` appends an image's bytes to `spool`, and returns their offset."""
        batches = self._parquet.iter_batches(batch_size=64, columns=self._columns, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cell = row[self._image] if isinstance(row[self._image], dict) else {"bytes": row[self._image]}
            path = cell.get("path") or None
            if (data := cell["bytes"]) is None:
                self._account.leave_out("row", "no image bytes", path or f"row {number}", lost=1)
                continue
            if len(data) > tar.MAX_MEMBER_BYTES:
                raise tar.past_limit(f"row {number}", tar.MAX_MEMBER_BYTES)
            # A row's number would change with the rows before it, and `slice_by: key` would then move the image.
            key = (path or "").rpartition("/")[2].rpartition(".")[0] or row.get(self._key)
            key = hashlib.blake2b(data, digest_size=8).hexdigest() if key in (None, "") else str(key)
            extension = next((suffix for magic, suffix in _EXTENSIONS.items() if data.startswith(magic)), "jpg")
            split = self._splits.see({self._split: row[self._split]}).get(self._split, "") if self._split else ""
            entry = Entry(key, extension, spool, keep(data), len(data), self._label_of(row, number), path, split)
            if self._caption:
                entry = with_cells(entry, captions_in(row[self._caption]), {name: row[name] for name in self._fields})
            yield entry

    def _label_of(self, row: dict[str, Any], number: int) -> Label | None:
        if self._label is None:
            return None
        value = row[self._label]
        try:
            return -1 if is_null(value) else from_value(value, self._separator)
        except ValueError as error:
            raise tar.BadShard(f"has no label in row {number}: {error}") from None


def _image_column(with_bytes: list[str]) -> str | None:
    """Return the only column of bytes, or the only one whose name says that it holds the pictures."""
    named = [name for name in with_bytes if name.lower() in _IMAGE_COLUMNS]
    likely = named or [name for name in with_bytes if not _NO_PICTURE.search(name)] or with_bytes
    if len(likely) > 1:
        raise tar.BadShard(f"has images in the columns {', '.join(likely)}. Pick one with --image (`image:`)")
    return likely[0] if likely else None


def _column(what: str, name: object, fitting: list[str], schema: pa.Schema) -> str:
    if name not in fitting:
        none = ", or give --label none" if what == "label" else ""
        raise tar.BadShard(f"has no {what} column. Pick one of {', '.join(schema.names)} with --{what}{none}")
    return str(name)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _class_names(schema: pa.Schema, label: str | None) -> list[str] | None:
    """Return the names of a Hugging Face `ClassLabel` column, or of a list of them."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (TypeError, KeyError, ValueError):
        return None
