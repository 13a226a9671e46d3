"""A stored choice of an index's samples, with one bit for each. Lists, conditions and `curate` all end as one."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.rng import key, scramble
from vitrail.pipeline.sampling.slices import CHUNK, Blocks, Chosen, as_shares

FORMAT = 1


@dataclass(frozen=True)
class SampleMask:
    """A file that holds a line of JSON, and then `np.packbits` of a mask over the ids of an index."""

    location: str = field(compare=False)
    digest: str  # of the bits
    notes: dict[str, Any] = field(compare=False)  # what its maker wanted to remember

    @classmethod
    def write(cls, location: str, bits: NDArray[np.uint8], **notes: Any) -> Self:
        """Store packed bits, and return the mask."""
        digest = hashlib.sha256(bits.data).hexdigest()
        header = json.dumps({"format": FORMAT, "digest": digest, "notes": notes})
        storage.write(location, f"{header}\n".encode() + bits.tobytes())
        return cls(location, digest, notes)

    @classmethod
    def open(cls, location: str) -> Self | None:
        """Return the mask at a location, or None if it is missing or damaged."""
        try:
            line, _, bits = storage.read(location).partition(b"\n")
            header = json.loads(line)
        except (FileNotFoundError, ValueError):
            return None
        if header["format"] > FORMAT:
            raise UserError(f"{storage.redact(location)} has format {header['format']}. Upgrade Vitrail.")
        is_sound = hashlib.sha256(bits).hexdigest() == header["digest"]
        return cls(location, header["digest"], header["notes"]) if is_sound else None

    def bits(self) -> NDArray[np.uint8]:
        """Return the packed bits, mapped from this node's copy."""
        with storage.local_copy(self.location, self.digest).open("rb") as file:
            return np.memmap(file, np.uint8, "r", offset=len(file.readline()))


def packed(samples: int, chosen: Iterable[NDArray[np.int64]]) -> NDArray[np.uint8]:
    """Return the bits of a mask over so many samples, from the ids to keep, which come in rising order."""
    bits = np.zeros(-(-samples // 8), np.uint8)
    for ids in filter(len, chosen):
        first = ids[0] // 8
        span = np.zeros(ids[-1] + 1 - 8 * first, bool)
        span[ids - 8 * first] = True
        bits[first : ids[-1] // 8 + 1] |= np.packbits(span)
    return bits


@dataclass(frozen=True)
class Masked(Chosen):
    """The samples of a slice that every mask keeps."""

    within: Blocks | Chosen
    masks: tuple[SampleMask, ...]

    def cache_key(self) -> tuple[object, ...]:
        within = self.within.cache_key() if isinstance(self.within, Chosen) else self.within
        return "masked", self.version, self.limit, within, *(mask.digest for mask in self.masks)

    def candidates(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        every_mask, is_sliced = [mask.bits() for mask in self.masks], self.within.samples < self.index.samples
        for start in range(0, self.index.samples, CHUNK):
            bits = np.bitwise_and.reduce([mask[start // 8 : (start + CHUNK) // 8] for mask in every_mask])
            ids = start + np.flatnonzero(np.unpackbits(bits).view(bool))
            if is_sliced:
                ids = ids[self.within.holds(ids)]
            yield ids, as_shares(scramble(ids.astype(np.uint64) + key("limit"))) if self.limit else np.empty(0)
