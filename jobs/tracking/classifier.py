"""The object that `mlflow.pyfunc.load_model` returns for a logged model. MLflow finds it by this module's name."""

import base64
import binascii
import io
from typing import Any, cast

import numpy as np
import pandas
from PIL import Image

from vitrail.errors import UserError
from vitrail.model import load
from vitrail.model.weights.card import Card
from vitrail.model.weights.prediction import predict
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import BadImage, decode

_BATCH = 32
_EXPECTED = "an image file's bytes (or their base64 text), or a uint8 array [height, width, 3]"


class Classifier:
    """A network with its preprocessing, behind MLflow's `predict` interface."""

    def __init__(self, weights: str) -> None:
        self._network = load(weights)
        self._card = cast(Card, self._network.card)

    def predict(self, model_input: Any) -> pandas.DataFrame:
        """Return probabilities [images, classes] for a list, an array or a one-column frame of images.

        A network with no head gives its features.
        """
        if isinstance(model_input, dict) and len(model_input) == 1:  # a column, as a model server passes it on
            [model_input] = model_input.values()
        if isinstance(model_input, pandas.DataFrame):
            if model_input.shape[1] != 1:
                raise UserError(f"Give one column of images, not {model_input.shape[1]}.")
            model_input = model_input.iloc[:, 0]
        images = [model_input] if isinstance(model_input, bytes | str) else list(model_input)
        size, classes = self._card.architecture.size, self._card.architecture.classes
        rows = []
        for start in range(0, len(images), _BATCH):
            pixels = np.empty((min(_BATCH, len(images) - start), *size, 3), np.uint8)
            for i, out in enumerate(pixels, start):
                try:
                    decode(_file_bytes(images[i]), out, Crop(*self._card.cropping), bit_depth=self._card.bit_depth)
                except BadImage as error:
                    raise UserError(f"Image {i}: {error}") from None
            rows.append(predict(self._network, self._card, pixels))
        frame = pandas.DataFrame(
            np.concatenate(rows or [np.empty((0, classes), np.float32)]), columns=self._card.class_names
        )
        if self._card.thresholds:
            frame.attrs["thresholds"] = list(self._card.thresholds)
        return frame


def _file_bytes(image: object) -> bytes:
    if isinstance(image, dict) and len(image) == 1:  # a row
        [image] = image.values()
    if isinstance(image, bytes):
        return image
    if isinstance(image, str):  # as a model server passes it on
        try:
            return base64.b64decode("".join(image.split()), validate=True)
        except (binascii.Error, ValueError):
            raise BadImage(f"expected {_EXPECTED}") from None
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise BadImage(f"expected {_EXPECTED}")
    file = io.BytesIO()  # through the decoder, so that it is resized exactly as in evaluation
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return file.getvalue()


def _load_pyfunc(path: str) -> Classifier:
    return Classifier(path)
