"""`vitrail inspect`: what a dataset holds, what it looks like, and which of its images cannot be decoded."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import counted
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import DOUBT, BadImage, decode, open_image
from vitrail.pipeline.decoding.depth import DEEP_EXTENSIONS, check_bit_depth
from vitrail.pipeline.index.captions import EMPTY, Captions
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.loading.ranges import fetch_or_none, read_captions
from vitrail.pipeline.preview import contact_sheet
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.tasks import StartRay, run_tasks

SHOWN = 64
IN_PROCESS_BYTES = 256 << 20  # less is decoded sooner than Ray starts
_TASK_BYTES = 32 << 20
_TASK_SAMPLES = 10_000
_CELL = 128


@dataclass(frozen=True)
class BadSample:
    """A sample that training would give no weight, and why."""

    shard: str
    key: str
    reason: str


def _spread(values: Any) -> dict[str, int]:
    return {"min": int(np.min(values)), "median": int(np.median(values)), "max": int(np.max(values))}


def check_depth(index: Index, bit_depth: int | None) -> None:
    """Raise UserError if images from all over the index need another `bit_depth` than this."""
    if not any(field.endswith(DEEP_EXTENSIONS) for field in index.manifest["fields"]):
        return
    ids = _shown(index)
    keys = index.keys(ids)
    check_bit_depth(((keys[place], data) for place, data in fetch_or_none(index, ids) if data), bit_depth)


def describe(index: Index, bit_depth: int | None = None, captions: Captions | None = None) -> dict[str, Any]:
    """Return what `inspect --json` prints: counts from the index, and the sides of a few images."""
    manifest, table = index.manifest, index.shard_table()
    sizes = []
    for _, data in fetch_or_none(index, _shown(index)):
        try:
            sizes.append(open_image(data or b"", bit_depth).size)
        except BadImage:
            continue
    return {
        "format": 1,
        "samples": index.samples,
        "shards": sum(problem is None for problem in table["problem"]),
        "classes": index.classes,
        "left_out": manifest["left_out"],
        "multi_label": index.multi_label,
        "class_names": index.class_names,
        "class_counts": index.class_counts.tolist(),
        "captions": index.samples - captions.empty if captions else 0,
        "caption_examples": [texts[0] for texts in read_captions(captions, _shown(index)) if texts][:3]
        if captions
        else [],
        "fields": manifest["fields"],
        "bytes": sum(table["size"]),
        "shard_samples": _spread(table["samples"]),
        "image_bytes": {
            "min": manifest["smallest_image"],
            "mean": round(index.mean_bytes),
            "max": manifest["largest_image"],
        },
        "width": _spread([width for width, _ in sizes]) if sizes else None,
        "height": _spread([height for _, height in sizes]) if sizes else None,
        "mixing": round(manifest["mixing"], 3),
        "class_sorted": index.class_sorted,
        "digest": index.digest,
        "index": storage.redact(index.folder),
    }


def _shown(index: Index) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).choice(index.samples, min(SHOWN, index.samples), replace=False))


def draw(index: Index, bit_depth: int | None = None, texts: Captions | None = None) -> bytes:
    """Return a PNG of images from all over the dataset, with their classes and captions. A bad one is grey."""
    ids = _shown(index)
    cells = np.full((len(ids), _CELL, _CELL, 3), 128, np.uint8)
    names = index.class_names
    captions = [", ".join(names[n] if names else str(n) for n in row if n >= 0) for row in index.labels(ids).tolist()]
    for place, lines in enumerate(read_captions(texts, ids) if texts else ()):
        captions[place] = ": ".join(filter(None, (captions[place], lines[0] if lines else "(no caption)")))
    for place, data in fetch_or_none(index, ids):
        try:
            decode(data or b"", cells[place], Crop("squash"), bit_depth=bit_depth)
        except BadImage:
            captions[place] = "(bad image)"
    return contact_sheet(list(cells), captions, wrap=texts is not None)


def verify(
    index: Index,
    start_ray: StartRay | None = None,
    always_ray: bool = False,
    account: Account | None = None,
    bit_depth: int | None = None,
) -> list[BadSample]:
    """Decode every image, and return those that fail. Those that look wrongly stored become doubts in `account`."""
    step = int(min(_TASK_SAMPLES, max(1, _TASK_BYTES // max(index.mean_bytes, 1))))
    pieces = (range(start, min(start + step, index.samples)) for start in range(0, index.samples, step))
    large = always_ray or index.samples * index.mean_bytes > IN_PROCESS_BYTES
    reasons: dict[int, str] = {}
    doubts, examples = Counter[str](), defaultdict[str, list[int]](list)
    with progress("Decoding", index.samples, "images") as advance:
        results = run_tasks(partial(_verify_piece, index, bit_depth), pieces, start_ray if large else None)
        for count, piece_reasons, piece_doubts in results:
            reasons |= piece_reasons
            doubts.update(piece_doubts.values())
            for i, doubt in piece_doubts.items():
                examples[doubt] = sorted([*examples[doubt], i])[:5]
            advance(count)
    for doubt, count in doubts.items():
        (account or Account()).doubt(
            f"Each of {counted(count, 'image')} ({some(index.keys(examples[doubt]), count)}) {doubt}."
        )
    ids = sorted(reasons)
    places = zip(ids, index.locate(ids).shard, index.keys(ids), strict=True)
    return [BadSample(storage.redact(index.shard_url(shard)), key, reasons[i]) for i, shard, key in places]


def without_captions(index: Index, captions: Captions) -> list[BadSample]:
    """Return the samples whose caption is missing, blank or no text."""
    pieces = (np.arange(start, min(start + 2**20, index.samples)) for start in range(0, index.samples, 2**20))
    ids = np.concatenate([piece[captions.index.labels(piece)[:, 0] == EMPTY] for piece in pieces])
    reason = "its caption is empty, or is not UTF-8 text"
    return [BadSample(row["shard"], row["key"], reason) for row in index.names(ids).to_pylist()]


def _verify_piece(index: Index, bit_depth: int | None, ids: range) -> tuple[int, dict[int, str], dict[int, str]]:
    reasons, doubts = {}, {}
    for i, data in fetch_or_none(index, np.arange(ids.start, ids.stop)):
        try:
            if data is None:
                raise BadImage("its bytes changed after the shard was indexed")
            if doubt := open_image(data, bit_depth).info.get(DOUBT):
                doubts[ids[i]] = doubt
        except BadImage as error:
            reasons[ids[i]] = str(error)
    return len(ids), reasons, doubts
