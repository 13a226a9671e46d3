"""The samples that a file lists, or all but those: a dataset's `only` and `except`."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.index.values import FieldValues
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sampling.masks import SampleMask, packed
from vitrail.pipeline.sampling.slices import CHUNK
from vitrail.pipeline.sources.sample_lists import UID, Entries, files_of, read_list, shard_stems
from vitrail.pipeline.subsets.name_hashes import hashes_of

logger = logging.getLogger(__name__)

_RULES = 1  # goes up when the same list would be read otherwise


def listed_mask(location: str, index: Index, values: FieldValues, folder: str, inverted: bool) -> SampleMask:
    """Return the mask of the samples that a list names, or of all others. It is kept in `folder`, by content."""
    name, digest = storage.redact(location), hashlib.sha256(f"{_RULES} {index.manifest['check']} {inverted}".encode())
    for path in files_of(location):
        with storage.open_file(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    stored = storage.join(folder, f"list-{digest.hexdigest()[:32]}")
    if not (mask := SampleMask.open(stored)):
        with tempfile.TemporaryFile() as spool:
            lookup = _Lookup(read_list(location), spool)
            bits = packed(index.samples, _chosen(lookup, index, values, inverted))
            mask = SampleMask.write(stored, bits, example=storage.redact(lookup.example), **lookup.counts())
    unmatched, entries = mask.notes["unmatched"], mask.notes["entries"]
    problem = f"{unmatched:,} of the {entries:,} entries of {name} name no sample"
    if 2 * unmatched > entries:
        raise UserError(
            f"{problem}. They look like {mask.notes['example']!r}, and the dataset's keys like "
            f"{index.keys(range(1))[0]!r}. Give this dataset's own keys or source paths."
        )
    if unmatched:
        logger.warning("%s.", problem)
    return mask


def _chosen(lookup: "_Lookup", index: Index, values: FieldValues, inverted: bool) -> Iterator[NDArray[np.int64]]:
    """Yield the ids that the list names, or all others, in stored order."""
    urls = pa.array([index.shard_url(shard) for shard in range(index.shard_count if lookup.by_shard else 0)], "string")
    shard_hashes, start = hashes_of(shard_stems(urls)), 0
    with progress("Matching the list", index.samples, "samples") as advance:
        for columns in _uids(values) if lookup.by_uid else index.every_name():
            ids = np.arange(start, start + len(columns[0]))
            shards = shard_hashes[index.shards_of(ids)] if lookup.by_shard else None
            is_listed = np.zeros(len(ids), bool)
            for names in columns:
                if names.null_count < len(ids):
                    is_listed |= lookup.find(hashes_of(names.fill_null(""), shards))
            yield ids[is_listed != inverted]
            start += len(ids)
            advance(len(ids))


def _uids(values: FieldValues) -> Iterator[Sequence[pa.Array]]:
    for [table] in values.read([UID]):
        yield [table["text"].combine_chunks()]


class _Lookup:
    """A list's entries as sorted hashes in a temporary file, so that a list of any length takes little memory."""

    def __init__(self, entries: Iterator[Entries], spool: IO[bytes]) -> None:
        self.example, self.by_shard, self.by_uid = "", False, False
        for names, shards, are_uids in entries:
            self.example = self.example or names[0].as_py()
            self.by_shard, self.by_uid = shards is not None, are_uids
            spool.write(hashes_of(names, None if shards is None else _shard_hashes(shards)).data)
        spool.flush()
        self._hashes = np.asarray(np.memmap(spool, np.uint64, "r+") if spool.tell() else np.empty(0, np.uint64))
        self._hashes.sort()
        self._matched = np.zeros(len(self._hashes), bool)

    def find(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Return which of these hashes the list has."""
        is_listed = np.zeros(len(hashes), bool)
        if len(self._hashes):
            order = np.argsort(hashes)  # the search is much quicker for rising keys
            places = np.searchsorted(self._hashes, hashes[order]).clip(max=len(self._hashes) - 1)
            is_listed[order] = found = self._hashes[places] == hashes[order]
            self._matched[places[found]] = True
        return is_listed

    def counts(self) -> dict[str, int]:
        """Return the number of distinct entries, and of those that `find` has not met."""
        pieces = (self._hashes[start : start + CHUNK + 1] for start in range(0, len(self._hashes), CHUNK))
        entries = len(self._hashes) - sum(int(np.count_nonzero(np.diff(piece) == 0)) for piece in pieces)
        return {"entries": entries, "unmatched": entries - int(np.count_nonzero(self._matched))}


def _shard_hashes(shards: pa.Array) -> NDArray[np.uint64]:
    """Return the hash of each row's shard. Few are distinct, so each is cleaned once."""
    encoded = pc.dictionary_encode(shards.fill_null(""))
    return np.asarray(hashes_of(shard_stems(encoded.dictionary))[encoded.indices.to_numpy()])
