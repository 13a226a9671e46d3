"""Reading shards through once, and keeping what was found, so that no shard is read twice for an index."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.pipeline.decoding.decode import doubt_about, may_be_doubtful
from vitrail.pipeline.index import freshness
from vitrail.pipeline.sources import files, origins, tar
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.captions import TEXT, choose_field
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import Label, Labels, forms
from vitrail.pipeline.sources.samples import Fields, Sample, WrongFields, samples_of

FORMAT = 3
VERIFY = "`vitrail inspect --verify` counts such images."
_IMAGES_TRIED = 8  # of a shard's images that may have transparency
LABEL_COLUMNS = pa.schema([("numbers", pa.list_(pa.int32())), ("names", pa.list_(pa.string()))])
_CAPTION_COLUMNS = {
    "caption_offset": pa.uint64(),
    "caption_length": pa.uint32(),
    "caption_checksum": pa.uint32(),
    "has_caption": pa.bool_(),
}
_COLUMNS = pa.schema(
    {"key": pa.string(), "file": pa.string(), "offset": pa.uint64(), "length": pa.uint32(), "checksum": pa.uint32()}
    | {column.name: column.type for column in LABEL_COLUMNS}
    | _CAPTION_COLUMNS
)


@dataclass(frozen=True, slots=True)
class Scan:
    """The result of reading one shard. Its samples are `rows` rows of the Parquet file `file`, from row `start`."""

    name: str
    size: int
    stamp: int
    content: int = -1
    probe: int = -1
    problem: str | None = None
    wrong_fields: bool = False
    fields: dict[str, int] = field(default_factory=dict)
    multi_label: bool = False
    classes: int = 0  # the length of its multi-hot vectors
    forms: list[str] = field(default_factory=list)  # of its labels
    account: dict[str, Any] | None = None
    is_captioned_only: bool = False  # labels were looked for, and it has captions instead
    caption: str | None = None  # the dataset key that its columns of captions are for; None if it has no such columns
    start: int = 0
    rows: int = 0
    file: str = ""


def label_columns(labels: list[Label]) -> list[pa.Array]:
    """Return two columns, of each label's class numbers and of its class names. In each row one of them is empty."""
    lists = [label.values if isinstance(label, Labels) else (label,) for label in labels]
    named = [bool(values) and isinstance(values[0], str) for values in lists]
    numbers = [() if is_named else values for values, is_named in zip(lists, named, strict=True)]
    names = [values if is_named else () for values, is_named in zip(lists, named, strict=True)]
    return [pa.array(numbers, LABEL_COLUMNS.types[0]), pa.array(names, LABEL_COLUMNS.types[1])]


def _scan(name: str, shard: File, fields: Fields) -> tuple[Scan, list[Sample]]:
    content = 0

    def chunks() -> Iterator[bytes]:
        nonlocal content
        for chunk in freshness.chunks(shard):
            content = zlib.crc32(chunk, content)
            yield chunk

    seen: Counter[str] = Counter()
    account = Account()
    scan = Scan(name, shard.size, shard.stamp, caption=fields.caption or TEXT)
    try:
        samples = list(samples_of(_tried(tar.members(chunks(), account=account), account), fields, seen, account))
    except tar.BadShard as error:
        return replace(scan, problem=str(error), wrong_fields=isinstance(error, WrongFields)), []
    several = [sample.label for sample in samples if isinstance(sample.label, Labels)]
    return replace(
        scan,
        content=content,
        probe=freshness.probes([shard])[0],
        fields=dict(seen.most_common(50)),
        multi_label=bool(several),
        classes=max((labels.classes for labels in several), default=0),
        forms=sorted(forms(sample.label or 0 for sample in samples)),
        is_captioned_only=bool(fields.labels) and any(sample.label is None for sample in samples),
        account=account.to_json(),
        rows=len(samples),
    ), samples


def _tried(members: Iterable[tuple[str, int, bytes]], account: Account) -> Iterator[tuple[str, int, bytes]]:
    """Pass the members on, and decode a few on the way, since an image can be valid and still come out plain white."""
    tries = _IMAGES_TRIED
    for member in members:
        if tries and may_be_doubtful(member[2]):
            tries -= 1
            if doubt := doubt_about(member[2]):
                account.doubt(f"The image {some([member[0]])} {doubt}. {VERIFY}")
                tries = 0
        yield member


def scan_shards(folder: str, fields: Fields, shards: list[tuple[str, File]]) -> list[Scan]:
    """Read some shards, and keep their samples in one new file in `folder`."""
    scans, tables, start = [], [], 0
    for name, shard in shards:
        scan, samples = _scan(name, shard, fields)
        scans.append(replace(scan, start=start))
        keys, _, offsets, lengths, checksums, labels, _ = zip(*samples, strict=True) if samples else [()] * 7
        paths = list(map(origins.read(shard.url).get, keys))
        captions = zip(*(_caption_row(sample, fields) for sample in samples), strict=True) if samples else [()] * 4
        numbered = label_columns([0 if label is None else label for label in labels])
        columns = [keys, paths, offsets, lengths, checksums, *numbered, *captions]
        tables.append(pa.table(columns, schema=_COLUMNS))
        start += len(samples)
    described = json.dumps({"format": FORMAT, "shards": [asdict(scan) for scan in scans]})
    sink = pa.BufferOutputStream()
    pq.write_table(pa.concat_tables(tables).replace_schema_metadata({"vitrail": described}), sink, compression="zstd")
    data = sink.getvalue().to_pybytes()
    url = f"{folder}/{_file_name(data)}"
    storage.write(url, data)
    return [replace(scan, file=url) for scan in scans]


def _caption_row(sample: Sample, fields: Fields) -> tuple[int, int, int, bool]:
    """Return a sample's values for `_CAPTION_COLUMNS`. A member that is missing has no bytes, beside the image."""
    if not (field := choose_field(fields.caption, sample.texts)):
        return sample.offset, 0, 0, False
    offset, data = sample.texts[field.member]
    return offset, len(data), zlib.crc32(data), bool(field.captions_or_none(data))


def _file_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32] + ".parquet"


def kept_scans(folder: str) -> Iterator[Scan]:
    """Yield the scans that earlier runs left. Damaged or outdated files are skipped, so their shards are read again."""
    for name, file in files.list_folder(folder).files.items():
        data = storage.read(file.url)
        if name == _file_name(data):
            described = json.loads(pq.read_schema(pa.BufferReader(data)).metadata[b"vitrail"])
            if described["format"] == FORMAT:
                yield from (Scan(**{**scan, "file": file.url}) for scan in described["shards"])


def rows_of(scans: list[Scan]) -> Iterator[tuple[Scan, pa.Table]]:
    """Yield each scan with its samples, holding one file in memory at a time."""
    url, table = None, None
    for scan in scans:
        if table is None or scan.file != url:
            url = scan.file
            table = pq.ParquetFile(pa.BufferReader(storage.read(url))).read(use_threads=False)
        yield scan, table.slice(scan.start, scan.rows)
