"""Folders that timm or transformers saved. They are used only if we get the library's own result from them.

Weights that fit one of our networks go into it, which needs no torch. Any others go into the library's own model.
"""

import importlib
import re
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.weights import verdicts
from vitrail.model.weights.formats import files, timm, transformers
from vitrail.model.weights.formats.layout import WeightsHeader, describing

CONFIG_FILE = "config.json"
_NESTING_FILE = "processor_config.json"  # of a processor for images and text, with the image processor inside
SETTINGS_FILES = (CONFIG_FILE, transformers.PREPROCESSOR_FILE, _NESTING_FILE)


@dataclass(frozen=True)
class _Folder:
    """A library's folder of weights, with its settings read."""

    stored: files.TensorShapes
    library: ModuleType  # `formats.timm` or `formats.transformers`
    settings: tuple[dict[str, Any], ...]  # config.json, and for transformers the image processor's

    @property
    def library_models(self) -> ModuleType:
        """The module that reads the folder into the library's own model. Importing it imports the library."""
        return importlib.import_module(f"{self.library.__name__}_models")

    def read(self, in_library_model: bool) -> WeightsHeader:
        reader = self.library_models if in_library_model else self.library
        with describing(self.stored):
            return cast(WeightsHeader, reader.read(self.stored, *self.settings))


def read(stored: files.TensorShapes, in_library_model: bool) -> WeightsHeader:
    """Return the contents of weights that `read_verified` has accepted."""
    return _open_folder(stored).read(in_library_model)


def read_verified(stored: files.TensorShapes, digest: str) -> WeightsHeader:
    """Return the contents, after comparing them with the library unless this machine has done so before."""
    folder = _open_folder(stored)
    key = verdicts.cache_key(digest, *folder.settings)
    in_library_model = verdicts.recall(key)
    if in_library_model is not None:
        return folder.read(in_library_model)
    with describing(stored):
        contents = _compare_with_library(folder)
    verdicts.remember(key, in_library_model=contents.load is not None)
    return contents


def _compare_with_library(folder: _Folder) -> WeightsHeader:
    """Return the header for our network if that gives the library's result, and otherwise for the library's model."""
    from vitrail.model.weights import probe

    stored = folder.stored
    reference = folder.library_models.Reference(stored, *folder.settings)
    if problem := probe.unsupported_preprocessing(reference):
        raise UserError(f"{stored.file}: its preprocessing {problem}. {reference.preprocessing_remedy}")

    ours = None
    with suppress(UserError):
        ours = folder.read(in_library_model=False)
    if (
        ours
        and not probe.pixel_difference(ours.card, reference)
        and not probe.output_difference(ours.card, ours.read_tensors(stored), reference, stored.file)
    ):
        return ours

    theirs = folder.read(in_library_model=True)
    if problem := probe.pixel_difference(theirs.card, reference):
        raise UserError(f"{stored.file}: its preprocessing {problem}. {reference.preprocessing_remedy}")
    if problem := probe.output_difference(theirs.card, theirs.read_tensors(stored), reference, stored.file):
        raise UserError(
            f"{stored.file} does not give its library's result in Vitrail: on a test picture {problem}. Build the "
            "network in a function of yours: `model: {factory: module:function}`."
        )
    return theirs


def _open_folder(stored: files.TensorShapes) -> _Folder:
    folder = stored.file.rpartition("/")[0]
    config = files.read_config(storage.join(folder, CONFIG_FILE))
    if "architecture" in config:
        return _Folder(stored, timm, (config,))

    processor = _read_processor(folder)
    parent, _, name = folder.rpartition("/")
    # A Trainer that was not given the processor saves its checkpoints without one, inside the model's own folder.
    if not processor and re.fullmatch(r"checkpoint-\d+", name) and _holds_no_other_model(parent, config):
        processor = _read_processor(parent)
    return _Folder(stored, transformers, (config, processor))


def _read_processor(folder: str) -> dict[str, Any]:
    """Return the image processor's settings, looking where transformers does. They are empty if there are none."""
    nesting, own = storage.join(folder, _NESTING_FILE), storage.join(folder, transformers.PREPROCESSOR_FILE)
    if storage.exists(nesting) and (nested := files.read_config(nesting).get("image_processor")):
        return dict(nested)
    return files.read_config(own) if storage.exists(own) else {}


def _holds_no_other_model(folder: str, config: dict[str, Any]) -> bool:
    file = storage.join(folder, CONFIG_FILE)
    if not storage.exists(file):
        return True
    other = files.read_config(file)
    return all(other.get(key) == config.get(key) for key in ("model_type", "image_size"))
