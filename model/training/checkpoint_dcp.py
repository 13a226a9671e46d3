"""Checkpoints of format 1, which `torch.distributed.checkpoint` wrote. Each piece is a zip file, and so has a CRC."""

import errno
import io
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.model.training.checkpoint_layout import Box, overlap
from vitrail.model.training.checkpoint_store import DCP_METADATA
from vitrail.model.weights.checksum import Damaged


class Reader:
    def __init__(self, location: str) -> None:
        """The metadata is a pickle, so `location` must be a checkpoint of the job's own."""
        self._location = location
        with _reading(DCP_METADATA):
            self._metadata = pickle.loads(storage.read(storage.join(location, DCP_METADATA)))
            self.shapes = {name: tuple(each.size) for name, each in self._metadata.state_dict_metadata.items()}

    def pieces(self, wanted: Mapping[str, Box]) -> Iterator[tuple[str, Tensor, Box]]:
        """Those that reach into each tensor's wanted block."""
        from torch.distributed.checkpoint.metadata import MetadataIndex

        for name, own in wanted.items():
            with _reading(DCP_METADATA):
                chunks = self._metadata.state_dict_metadata[name].chunks
                if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(self.shapes[name]):
                    raise ValueError
                boxes = [tuple((at, at + n) for at, n in zip(each.offsets, each.sizes, strict=True)) for each in chunks]
                places = {
                    box: self._metadata.storage_data[MetadataIndex(name, chunk.offsets)]
                    for box, chunk in zip(boxes, chunks, strict=True)
                    if overlap(box, own) is not None
                }
            for box, place in places.items():
                with _reading(f"{name} in {place.relative_path}"):
                    file = storage.join(self._location, place.relative_path)
                    [data] = storage.read_ranges([(file, place.offset, place.offset + place.length)])
                    if zipfile.ZipFile(io.BytesIO(data)).testzip():
                        raise ValueError
                    piece = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                    piece = piece.view([stop - start for start, stop in box])
                yield name, piece, box


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{what} is missing") from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # which is how a store refuses a range beyond a file's end
            raise
        raise Damaged(f"{what} is cut short") from None
    except (UserError, MemoryError):
        raise
    except Exception:  # a damaged pickle fails in every way
        raise Damaged(f"{what} is cut short or changed") from None
