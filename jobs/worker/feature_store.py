"""Features in a job's output: `features/<key>-<checksum>-<bytes>.safetensors`, each for some samples of one index.

A part is never changed, and any may be deleted at any time. So trials that run side by side need no lock.
"""

import functools
import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import vitrail
from vitrail.cluster import storage
from vitrail.jobs.task import Task
from vitrail.model.families import FAMILIES
from vitrail.model.families.architecture import TRAINING
from vitrail.model.families.external import source_digests
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop

FORMAT = 1
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})-(\d+)\.safetensors")
_LIBRARIES = "torch", "timm", "transformers", "numpy", "pillow", "turbojpeg", "cykooz.resizer"
_APART_FROM_FEATURES = (*TRAINING, "classes", "uniform_stochastic_depth", "patch_dropout")  # in our own networks


@dataclass(frozen=True)
class FeatureChunk:
    """The contents of one part: the features of some samples."""

    ids: NDArray[np.int64]  # [n]
    features: NDArray[np.float32]  # [n, width]
    specimen: NDArray[np.float32]  # [width]: what the network that made them gave for a fixed image


def key_of(task: Task, dataset: Dataset, crop: Crop, device: str) -> str:
    """Return a hash of everything that decides an image's features."""
    assert task.source
    card, execution = task.card, task.execution
    # A library may pool in another way, or build other layers, when it is asked for a head.
    ignored_keys = ("head_bias",) if FAMILIES[card.architecture.family].library else _APART_FROM_FEATURES
    cache_key = {
        "format": FORMAT,
        "weights": [task.source.digest, task.source.card.architecture.to_dict()],
        "network": {key: value for key, value in card.architecture.to_dict().items() if key not in ignored_keys},
        "images": [dataset.index.digest, dataset.bit_depth],
        "pixels": ["squash" if crop.mode == "none" else crop.mode, crop.share, crop.interpolation, card.mean, card.std],
        "precision": [device, execution.uses_bf16(device == "cuda"), execution.bf16_residual, execution.bf16_gather],
        "code": [_code(), source_digests(card.architecture.factory)],
    }
    return _hash(json.dumps(cache_key, sort_keys=True).encode())


@functools.cache
def _code() -> list[str]:
    """Return hashes of Vitrail's model and pipeline code, and the versions of the libraries that they call."""
    folders = (Path(vitrail.__path__[0], package) for package in ("model", "pipeline"))
    versions = [_hash(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.py")))) for folder in folders]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return versions


def parts(folder: str, key: str) -> list[str]:
    """Return the locations of the parts that are stored under `key`."""
    return [storage.join(folder, match[0]) for match in _part_names(folder) if match[1] == key]


def stored_bytes(folder: str) -> int:
    """Return the size of all parts in the folder, which their names give."""
    return sum(int(match[3]) for match in _part_names(folder))


def write(folder: str, key: str, part: FeatureChunk) -> None:
    """Store a part, under a name that holds its key, its checksum and its size."""
    data = safetensors.numpy.save(vars(part), {"vitrail.format": str(FORMAT)})
    storage.write(storage.join(folder, _name(key, data)), data)


def read(location: str, key: str) -> FeatureChunk | None:
    """Return a stored part, or None if it is damaged or gone."""
    try:
        data = storage.read(location)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        return None
    return FeatureChunk(**safetensors.numpy.load(data)) if location.endswith(_name(key, data)) else None


def _part_names(folder: str) -> list[re.Match[str]]:
    return [match for name in storage.names(folder) if (match := _NAME.fullmatch(name))]


def _name(key: str, data: bytes) -> str:
    return f"{key}-{_hash(key.encode() + data)}-{len(data)}.safetensors"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
