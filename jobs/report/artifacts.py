"""An evaluation's breakdown as the files of an MLflow run. None needs matplotlib, which would delay a job's exit."""

import base64
import io

import numpy as np
from PIL import Image, ImageOps

from vitrail.jobs.output.breakdown import Breakdown
from vitrail.jobs.report import classes
from vitrail.jobs.report.sheets import as_csv
from vitrail.jobs.report.templates import render
from vitrail.pipeline.preview import contact_sheet

_CELL = 160


def files(dataset: str, breakdown: Breakdown) -> dict[str, bytes]:
    """Return the contents of one dataset's artifacts, by file name. A file that would be empty is left out."""
    name, columns = breakdown.name, breakdown.by_class
    rows = ((number, name(number), *values) for number, values in enumerate(zip(*columns.values(), strict=True)))
    contents = {
        "overview.html": render("overview.html", view=classes.view(dataset, "", breakdown)).encode(),
        "classes.csv": as_csv(["class", "name", *columns], rows),
    }
    if breakdown.confusions:
        pairs = ((name(label), name(guess), images) for label, guess, images in breakdown.confusions)
        contents["confusions.csv"] = as_csv(["label", "guess", "images"], pairs)
    if breakdown.mistakes:
        contents["mistakes.png"] = _mistakes(breakdown)
    return contents


def _mistakes(breakdown: Breakdown) -> bytes:
    """Return a PNG contact sheet of the misclassified images, captioned with their labels and predictions."""
    images, captions = [], []
    for mistake in breakdown.mistakes:
        image = Image.open(io.BytesIO(base64.b64decode(mistake.jpeg)))
        images.append(np.asarray(ImageOps.contain(image, (_CELL, _CELL), Image.Resampling.NEAREST)))
        guess = f"{mistake.probability:.0%} {breakdown.name(mistake.guess)}"
        lines = (f"label: {breakdown.names(mistake.labels)}", f"guess: {guess}", mistake.name.rpartition("/")[2])
        captions.append("\n".join(" ".join(line.split()) for line in lines))
    return contact_sheet(images, captions)
