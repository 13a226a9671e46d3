"""`vitrail export` and `vitrail predict`."""

import enum
from typing import Annotated

import typer

from vitrail.cluster.errors import UserError

IMAGES_A_PASS = 16
Source = Annotated[
    str,
    typer.Argument(metavar="WEIGHTS", help="A folder of weights, an .npz file or hf://org/name.", show_default=False),
]


class Format(enum.StrEnum):
    transformers = "transformers"
    timm = "timm"
    onnx = "onnx"


def export(
    weights: Source,
    dest: Annotated[str, typer.Argument(help="The folder to write.", show_default=False)],
    form: Annotated[
        Format | None, typer.Option("--format", help="By default the model's own library, or transformers.")
    ] = None,
) -> None:
    """Write weights as a folder that transformers, timm or an ONNX runtime loads."""
    from vitrail.cluster import storage
    from vitrail.model.weights import export as exporting
    from vitrail.model.weights.store import open_weights

    source, folder = open_weights(weights), storage.resolve(dest)
    try:
        exporting.export(source, folder, form and form.value)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot write the folder {storage.redact(folder)}: {error}") from None
    print(folder)


def predict(
    weights: Source,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="Paths or URLs.", show_default=False)],
    top: Annotated[int, typer.Option(min=1, help="How many classes to show for each image.")] = 5,
) -> None:
    """Classify images. Prints `image<TAB>probability<TAB>class` lines, the likeliest class first."""
    import numpy as np

    from vitrail.cluster import storage
    from vitrail.model.weights.store import open_weights

    source = open_weights(weights)
    if not source.has_head:
        raise UserError(f"{weights} has no classification head. Fine-tune it first, or score it with a fewshot stage.")

    from vitrail.jobs.commands.tables import print_row
    from vitrail.model import load
    from vitrail.model.evaluation import prediction
    from vitrail.pipeline.decoding.crop import Crop
    from vitrail.pipeline.decoding.decode import BadImage, decode

    network, card, side = load(weights), source.card, source.card.architecture.resolution
    for group in (images[start : start + IMAGES_A_PASS] for start in range(0, len(images), IMAGES_A_PASS)):
        pixels = np.empty((len(group), side, side, 3), np.uint8)
        for image, out in zip(group, pixels, strict=True):
            try:
                decode(storage.read(storage.resolve(image)), out, Crop(*card.cropping))
            except (BadImage, OSError) as error:
                reason = getattr(error, "strerror", None) or error
                raise UserError(storage.redact(f"Cannot read the image {image}: {reason}")) from None
        for image, probabilities in zip(group, prediction.predict(network, card, pixels), strict=True):
            for label in np.argsort(-probabilities, kind="stable")[:top]:
                name = " ".join(card.class_names[label].split()) if card.class_names else str(label)
                print_row(storage.redact(image), f"{probabilities[label]:.4f}", name)
