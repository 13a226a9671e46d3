"""Where a dataset's captions lie. That is an index of its own, with a record for each record of the images' index."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sources.captions import CaptionField

TABLE_FILE = "captions.txt"  # in the index's folder: the captions of a label file, end to end
EMPTY, USABLE = 0, 1  # a record's label


@dataclass(frozen=True)
class Captions:
    """The captions of an index's samples, by the same ids."""

    index: Index
    field: CaptionField
    in_shards: bool  # beside their images; else they are in TABLE_FILE

    @property
    def empty(self) -> int:
        """The number of samples whose caption is missing, blank or no text."""
        return int(self.index.class_counts[EMPTY])

    def identity(self) -> list[Any]:
        """Return the values that decide every caption."""
        return [self.index.digest, self.field.path]

    def from_table(self, ids: NDArray[np.int64]) -> Iterator[bytes]:
        """Yield each sample's bytes from this node's copy of TABLE_FILE."""
        addresses = self.index.locate(ids)
        with storage.local_copy(self.index.shard_url(0), self.index.digest).open("rb") as file:
            for offset, length, checksum in zip(addresses.offset, addresses.length, addresses.checksum, strict=True):
                file.seek(offset)
                data = file.read(length)
                if zlib.crc32(data) != checksum:
                    raise self.index.files.damaged(f"{TABLE_FILE} does not match its checksums")
                yield data
