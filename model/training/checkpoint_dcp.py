"""Checkpoints of format 1, which `torch.distributed.checkpoint` wrote.

Each piece is a zip file, and so has a CRC. The metadata has none, so it is tested against itself and the pieces.
"""

import io
import itertools
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.training import checkpoint_store
from vitrail.model.training.checkpoint_layout import Box, overlap
from vitrail.model.training.checkpoint_store import DCP_METADATA
from vitrail.model.weights.checksum import Damaged

Place = tuple[str, int, int]  # a file's name, and a range of its bytes


class Reader:
    """Reads the pieces of a format 1 checkpoint, and raises `Damaged` for any that is not as it was written."""

    def __init__(self, location: str) -> None:
        """The metadata is a pickle, so `location` must be a checkpoint of the job's own."""
        self._location, sizes = location, checkpoint_store.file_sizes(location)
        with _reading(DCP_METADATA):
            try:
                metadata = pickle.loads(storage.read(storage.join(location, DCP_METADATA)))
            except MemoryError:  # it is small, so a length in it is wrong
                raise ValueError from None
            self.shapes = {name: tuple(tensor.size) for name, tensor in metadata.state_dict_metadata.items()}
            self._places = {name: _places(metadata, name) for name in self.shapes}
            ranges = sorted(place for places in self._places.values() for place in places.values())
            for (file, _, end), (next_file, next_start, _) in itertools.pairwise(ranges):
                if file == next_file and end > next_start:
                    raise ValueError
            for file, start, end in ranges:
                if not 0 <= start < end <= sizes.get(file, 0):
                    raise Damaged(f"{file} is {'cut short' if file in sizes else 'missing'}")

    def pieces(self, wanted: Mapping[str, Box]) -> Iterator[tuple[str, Tensor, Box]]:
        """Yield each stored piece that overlaps its tensor's wanted block, with the tensor's name and its own block."""
        for name, wanted_box in wanted.items():
            for box, (file, start, end) in self._places[name].items():
                if overlap(box, wanted_box) is None:
                    continue
                with _reading(f"{name} in {file}"):
                    [data] = storage.read_ranges([(storage.join(self._location, file), start, end)])
                    if zipfile.ZipFile(io.BytesIO(data)).testzip():
                        raise ValueError
                    piece = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                    if list(piece.shape) != [stop - first for first, stop in box]:
                        raise ValueError
                yield name, piece, box


def _places(metadata: Any, name: str) -> dict[Box, Place]:
    """Return where each block of a tensor is stored. The blocks must cover it exactly."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    places, tensor = {}, metadata.state_dict_metadata[name]
    for chunk in tensor.chunks:
        if math.prod(chunk.sizes) == 0:
            continue
        box = tuple((at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
        stored = metadata.storage_data[MetadataIndex(name, chunk.offsets)]
        places[box] = stored.relative_path, stored.offset, stored.offset + stored.length
    if not _tile(sorted(places), tensor.size):
        raise ValueError
    return places


def _tile(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Return whether sorted blocks, which are cut along one axis, cover a tensor exactly."""
    whole = tuple((0, n) for n in shape)
    return (
        all(overlap(box, whole) == box for box in boxes)
        and all(overlap(one, other) is None for one, other in itertools.pairwise(boxes))
        and sum(math.prod(stop - start for start, stop in box) for box in boxes) == math.prod(shape)
    )


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """Turn a missing file, or any failure to parse one, into `Damaged`."""
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{what} is missing") from None
    except (OSError, UserError, MemoryError):
        raise
    except Exception:  # a damaged pickle fails in every way
        raise Damaged(f"{what} is cut short or changed") from None
