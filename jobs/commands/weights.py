"""`vitrail import`, `vitrail export` and `vitrail predict`."""

import csv
import enum
import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vitrail.errors import UserError, counted
from vitrail.jobs.commands.data import BitDepth

if TYPE_CHECKING:
    from vitrail.model.weights.card import Card

IMAGES_A_PASS = 16
Source = Annotated[
    str,
    typer.Argument(
        metavar="WEIGHTS",
        help="A job's OUTPUT or OUTPUT:STAGE, a folder of weights, an .npz file or hf://org/name.",
        show_default=False,
    ),
]


class Format(enum.StrEnum):
    """The formats that `vitrail export` writes."""

    transformers = "transformers"
    timm = "timm"
    onnx = "onnx"


def import_(
    file: Annotated[str, typer.Argument(help="A .pth, .pt, .ckpt or .safetensors file.", show_default=False)],
    dest: Annotated[str, typer.Argument(help="The folder to write.", show_default=False)],
    model: Annotated[str, typer.Option(help="Its architecture, as timm/resnet50.", show_default=False)],
    resolution: Annotated[str | None, typer.Option(help="That it was trained at: 384, or 128,256.")] = None,
    mean: Annotated[str | None, typer.Option(help="Of pixels in [0, 1]: one number, or three with commas.")] = None,
    std: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    classes: Annotated[str | None, typer.Option(help="The names of the head's classes in order, as cat,dog.")] = None,
) -> None:
    """Make weights of a PyTorch state dictionary. No code in the file is run."""
    from vitrail.cluster import storage
    from vitrail.model.weights.importing import import_weights

    stated: dict[str, Any] = {}
    if resolution:
        sides = _numbers("resolution", resolution, int, 2, lowest=1)
        stated["size"] = (sides[0], sides[-1])
    if mean:
        stated["mean"] = _numbers("mean", mean, float, 3, lowest=0, highest=1)
    if std:
        stated["std"] = _numbers("std", std, float, 3, lowest=1e-3, highest=1)
    folder = storage.resolve(dest)
    card = import_weights(storage.resolve(file), folder, model, stated, _class_list(classes) if classes else None)
    logging.getLogger(__name__).info(
        "It has %s, and takes images of %s with a mean of %s and a std of %s. If it was trained on others, give "
        "--resolution, --mean or --std.",
        counted(card.architecture.classes, "class") if card.architecture.classes else "no head",
        card.architecture.pixels,
        *(",".join(f"{value:g}" for value in values) for values in (card.mean, card.std)),
    )
    print(folder)


def _numbers(option: str, text: str, kind: type, count: int, lowest: float, highest: float = 4096) -> list[Any]:
    """Return the one number, or the `count` numbers with commas between them, that an option gives."""
    with suppress(ValueError):
        numbers = [kind(part) for part in text.strip("[]()").replace("x", ",").split(",")]
        if len(numbers) in (1, count) and all(lowest <= number <= highest for number in numbers):
            return numbers
    raise UserError(f"--{option} takes one number from {lowest:g} to {highest:g}, or {count} with commas between them.")


def export(
    weights: Source,
    dest: Annotated[str, typer.Argument(help="The folder to write.", show_default=False)],
    form: Annotated[
        Format | None, typer.Option("--format", help="By default the model's own library, or transformers.")
    ] = None,
    backbone_only: Annotated[
        bool, typer.Option("--backbone-only", help="Leave the classifier out, so that the model gives features.")
    ] = False,
) -> None:
    """Write weights as a folder that transformers, timm or an ONNX runtime loads."""
    from vitrail.cluster import storage
    from vitrail.jobs.output.history import weights_in
    from vitrail.model.weights import export as exporting
    from vitrail.model.weights.store import open_weights

    source, folder = open_weights(weights_in(weights)), storage.resolve(dest)
    try:
        exporting.export(source, folder, form.value if form else None, backbone_only)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot write the folder {storage.redact(folder)}: {error}") from None
    print(folder)


def predict(
    weights: Source,
    images: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Images, or folders of them.", show_default=False)
    ],
    top: Annotated[int, typer.Option(min=1, help="How many classes to show for each image.")] = 5,
    bit_depth: BitDepth = None,
    classes: Annotated[
        str | None, typer.Option(help="For image-text weights: the classes to choose among, as cat,dog.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="With --classes, once or more. Default: 'a photo of a {}.'")
    ] = None,
) -> None:
    """Classify images. Prints `image<TAB>probability<TAB>class` lines, the likeliest class first."""
    import numpy as np

    from vitrail.cluster import storage
    from vitrail.jobs.output.history import weights_in
    from vitrail.model.weights.store import open_weights

    source = open_weights(weights_in(weights))
    if prompt and classes is None:
        raise UserError("--prompt is for --classes. Give those too.")
    if classes is None and not source.card.architecture.classes:
        raise UserError(
            f"{weights} has no classification head. Fine-tune it, or take embeddings with a predict stage. For "
            "image-text weights, give --classes cat,dog."
        )

    from vitrail.jobs.commands.tables import print_row
    from vitrail.model.families.networks import assemble
    from vitrail.model.weights import prediction
    from vitrail.pipeline.decoding.crop import Crop
    from vitrail.pipeline.decoding.decode import BadImage, decode

    card, size = source.card, source.card.architecture.size
    if classes is None:
        network: Any = assemble(card.architecture, source.adapted_to(card.architecture, new_head=False))
    else:
        from vitrail.model.evaluation.named_classes import classifier_for

        network, card = classifier_for(source, _class_list(classes), prompt or ())
    files, unread = list(_listed(images)), []
    bit_depth = bit_depth or card.bit_depth
    _check_bit_depth([image for image, _ in files], bit_depth)

    def decoded() -> Iterator[tuple[str, Any]]:
        for image, in_folder in files:
            out = np.empty((*size, 3), np.uint8)
            try:
                decode(storage.read(storage.resolve(image)), out, Crop(*card.cropping), bit_depth=bit_depth)
            except (BadImage, OSError) as error:
                problem = storage.redact(f"Cannot read the image {image}: {getattr(error, 'strerror', None) or error}")
                if not in_folder:
                    raise UserError(problem) from None
                logging.getLogger(__name__).warning("%s", problem)
                unread.append(image)
            else:
                yield image, out

    waiting = decoded()
    while group := list(itertools.islice(waiting, IMAGES_A_PASS)):
        paths, pixels = zip(*group, strict=True)
        for image, probabilities in zip(paths, prediction.predict(network, card, np.stack(pixels)), strict=True):
            for cells in _rows(card, probabilities, top):
                print_row(storage.redact(image), *cells)
    if unread:
        raise UserError(f"{counted(len(unread), 'image')} could not be read. All others have their rows.")


def _rows(card: "Card", outputs: Any, top: int) -> Iterator[list[str]]:
    """Yield the cells that follow an image's name: a class's probability and name, or a target's value and name."""
    for number in range(len(outputs)) if card.regresses else (-outputs).argsort(kind="stable")[:top]:
        name = " ".join(card.class_names[number].split()) if card.class_names else str(number)
        cells = [f"{outputs[number]:.7g}" if card.regresses else f"{outputs[number]:.4f}", name]
        if card.thresholds:
            cells.append("yes" if outputs[number] > card.thresholds[number] else "no")
        yield cells


def _class_list(text: str) -> list[str]:
    """Return the names in `cat, dog`. One that has a comma of its own is in double quotes."""
    [cells] = csv.reader([" ".join(text.split())], skipinitialspace=True)
    names = list(dict.fromkeys(filter(None, map(str.strip, cells))))
    if len(names) < 2:
        raise UserError("--classes needs two names or more to choose among, as cat,dog.")
    return names


def _check_bit_depth(images: list[str], bit_depth: int | None) -> None:
    """Raise if a sample of the images shows that they would come out nearly black, or do not fit `bit_depth`."""
    from vitrail.cluster import storage
    from vitrail.pipeline.decoding.depth import DEEP_EXTENSIONS, IMAGES_TRIED, check_bit_depth

    def contents() -> Iterator[tuple[str, bytes]]:
        candidates = [image for image in images if image.lower().endswith(DEEP_EXTENSIONS)]
        for image in candidates[:: max(1, len(candidates) // IMAGES_TRIED)]:
            with suppress(OSError):  # it is named when its turn comes
                yield storage.redact(image), storage.read(storage.resolve(image))

    check_bit_depth(contents(), bit_depth)


def _listed(paths: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each image under the path that it was given by, and whether it was found in a folder."""
    from vitrail.cluster import storage
    from vitrail.pipeline.pack.inputs import images_in
    from vitrail.pipeline.sources import files
    from vitrail.pipeline.sources.account import Account

    for path in paths:
        folder, account = storage.resolve(path), Account()
        if folder.startswith(("http://", "https://")) or files.file_at(folder) or not storage.exists(folder):
            yield path, False
            continue
        yield from ((path.rstrip("/") + file.url.removeprefix(folder), True) for file in images_in(folder, account))
        account.warn(path)
        if not account.used:
            raise UserError(f"{storage.redact(path)} holds no images.")
