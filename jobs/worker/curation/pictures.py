"""Pictures of what a `curate` stage has left out, and why."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vitrail.jobs.worker.curation.pool import Pool
from vitrail.jobs.worker.curation.twins import NONE
from vitrail.jobs.worker.curation.verdicts import KEPT, REASONS, Verdicts
from vitrail.jobs.worker.parts import Rows
from vitrail.pipeline.decoding.decode import open_image
from vitrail.pipeline.loading.ranges import fetch, read_captions
from vitrail.pipeline.preview import contact_sheet

_ACROSS, _DOWN, _CELL = 6, 4, 160
_HISTOGRAMS = {
    "similarity": "Cosine of an image and its caption",
    "cosine": "Cosine to the nearest better image",
    "label_score": "Probability that the label is right",
}

_Cell = tuple[int, str]  # a row of the pool, or NONE for a blank, and the lines under it


def draw(pool: Pool, verdicts: Verdicts, columns: Rows) -> dict[str, bytes]:
    """Return PNG files by the names in `curated.PICTURE_TITLES`. A picture of nothing is left out."""
    sheets = {"copies": list(_copies(verdicts)), "leaks": list(_leaks(verdicts))}
    if "label_score" in columns:
        sheets["labels"] = list(_labels(pool, columns))
    if "cluster" in columns:
        sheets["clusters"] = list(_clusters(verdicts, columns))
    pictures = {name: _sheet(pool, cells) for name, cells in sheets.items() if cells}
    if pool.data.captions and (cells := list(_captions(pool, columns))):
        pictures["captions"] = _sheet(pool, cells, named=False)
    scores = {title: columns[name] for name, title in _HISTOGRAMS.items() if np.isfinite(columns.get(name, [])).any()}
    return pictures | ({"histograms": _histograms(scores, verdicts)} if scores else {})


def _copies(verdicts: Verdicts) -> Iterator[_Cell]:
    is_copy = verdicts.dropped_as("duplicate")
    best, sizes = np.unique(verdicts.twins[is_copy], return_counts=True)
    for group in _lowest(-sizes, 2 * _DOWN):
        others = np.flatnonzero(is_copy & (verdicts.twins == best[group]))[: _ACROSS - 1]
        cells = [(best[group], f"best of {sizes[group] + 1:,}"), *((row, "left out") for row in others)]
        yield from _padded(cells, _ACROSS if sizes.max() > 2 else int(sizes.max()) + 1)


def _leaks(verdicts: Verdicts) -> Iterator[_Cell]:
    for row in _spread(np.flatnonzero(verdicts.dropped_as("leak")), _ACROSS * _DOWN // 2):
        yield from ((row, "left out"), (verdicts.twins[row], "its twin"))


def _labels(pool: Pool, columns: Rows) -> Iterator[_Cell]:
    dataset, rows = pool.data, _lowest(columns["label_score"], _ACROSS * _DOWN)
    for row, label in zip(rows, dataset.labels(dataset.ids(rows))[:, 0], strict=True):
        if label != (guess := columns["suggested_label"][row]):
            given, suggested = (dataset.class_names[n] if dataset.class_names else n for n in (label, guess))
            yield row, f"label: {given}\nsuggested: {suggested}"


def _captions(pool: Pool, columns: Rows) -> Iterator[_Cell]:
    assert pool.data.captions
    rows = _lowest(columns["similarity"], _ACROSS * _DOWN // 2)
    for row, captions in zip(rows, read_captions(pool.data.captions, pool.data.ids(rows)), strict=True):
        yield row, f"{columns['similarity'][row]:.3f}: {captions[0]}"


def _clusters(verdicts: Verdicts, columns: Rows) -> Iterator[_Cell]:
    sizes = np.bincount(columns["cluster"][columns["decodes"]])
    for cluster in _lowest(-sizes, min(int(np.count_nonzero(sizes)), 2 * _DOWN)):
        rows = np.flatnonzero((columns["cluster"] == cluster) & columns["decodes"])
        text = f"cluster {cluster}\n{np.count_nonzero(verdicts.reasons[rows] == KEPT):,} of {len(rows):,} kept"
        yield from _padded([(row, text) for row in _spread(rows, _ACROSS)], _ACROSS)


def _lowest(scores: NDArray[Any], count: int) -> NDArray[np.int64]:
    """Return the places of the lowest scores, the lowest first. NaN is never among them."""
    if not len(scores) or not count:
        return np.zeros(0, np.int64)
    count = min(count, len(scores))
    bar = np.partition(scores, count - 1)[count - 1]
    places = np.flatnonzero(~np.isnan(scores) if np.isnan(bar) else scores <= bar)
    return places[np.argsort(scores[places], kind="stable")[:count]]


def _spread(rows: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


def _padded(cells: list[_Cell], count: int) -> list[_Cell]:
    return cells + [(NONE, "")] * (count - len(cells))


def _sheet(pool: Pool, cells: Sequence[_Cell], named: bool = True) -> bytes:
    rows, captions = np.array([row for row, _ in cells]), [caption for _, caption in cells]
    images, shown = [np.full((_CELL, _CELL, 3), 255, np.uint8)] * len(cells), np.flatnonzero(rows != NONE)
    for dataset, places, ids in pool.by_dataset(rows[shown]):
        names = dataset.index.names(ids).to_pylist()
        for i, data in fetch(dataset.index, ids):
            image, place = open_image(data, dataset.bit_depth), shown[places[i]]
            method = Image.Resampling.NEAREST if max(image.size) < _CELL else Image.Resampling.BICUBIC
            images[place] = np.asarray(ImageOps.pad(image, (_CELL, _CELL), method, "white", (0.5, 1)))
            if named:
                name = " ".join((names[i]["file"] or names[i]["key"]).rpartition("/")[2].split())
                size = "" if "\n" in captions[place] else f"\n{dataset.name}, {image.width} x {image.height}"
                captions[place] += f"{size}\n{name}"
    return contact_sheet(images, captions, _ACROSS, wrap=not named)


def _histograms(scores: dict[str, NDArray[np.float32]], verdicts: Verdicts) -> bytes:
    from matplotlib.figure import Figure

    figure, file = Figure(figsize=(max(5, 3.4 * len(scores)), 3), layout="constrained"), io.BytesIO()
    for axes, (title, values) in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores.items(), strict=True):
        bounds = float(np.nanmin(values)) - 1e-4, float(np.nanmax(values)) + 1e-4
        for code, reason in enumerate(["kept", *REASONS], KEPT):
            counts, edges = np.histogram(values[verdicts.reasons == code], 40, bounds)  # NaN is in no bin
            if counts.any():
                axes.stairs(counts, edges, label=reason, color=f"C{code - KEPT}", linewidth=1.5)
        axes.set(xlabel=title, ylabel="Images", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
