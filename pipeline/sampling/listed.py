"""The samples that a file lists, or all but those: a dataset's `only` and `except`."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.progress import progress
from vitrail.pipeline.rng import key, scramble
from vitrail.pipeline.sampling.slices import CHUNK, Blocks, Chosen, as_shares, hash_names
from vitrail.pipeline.sources import files

if TYPE_CHECKING:
    import pyarrow as pa

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleList:
    """A file that names samples."""

    location: str = field(compare=False)
    digest: str  # of its content

    @classmethod
    def at(cls, location: str) -> Self:
        """Return the list as it is now."""
        if not files.file_at(location):
            raise UserError(f"The list {storage.redact(location)} does not exist.")
        with storage.open_file(location) as file:
            return cls(location, hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]


@dataclass(frozen=True)
class Listed(Chosen):
    """The samples of a slice that are in `only`, and not in `without`."""

    within: Blocks | Chosen
    only: SampleList | None
    without: SampleList | None

    def cache_key(self) -> tuple[object, ...]:
        within = self.within.cache_key() if isinstance(self.within, Chosen) else self.within
        digests = [None if listed is None else listed.digest for listed in (self.only, self.without)]
        return "listed", self.version, self.limit, within, *digests

    def candidates(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        index = self.index
        with ExitStack() as stack:
            only = _Lookup(self.only, index, stack) if self.only else None
            without = _Lookup(self.without, index, stack) if self.without else None
            advance = stack.enter_context(progress("Matching the list", index.samples, "samples"))
            for start in range(0, index.samples, CHUNK):
                ids = np.arange(start, min(start + CHUNK, index.samples))
                keep, names = self.within.holds(ids), index.names(ids)
                if only:
                    keep &= only.find(ids, names)
                if without:
                    keep &= ~without.find(ids, names)
                advance(len(ids))
                yield ids[keep], as_shares(scramble(ids[keep].astype(np.uint64) + key("limit")))
            for lookup in filter(None, (only, without)):
                lookup.check_matches()


class _Lookup:
    """A list's entries as sorted hashes, in a temporary file, so that a list of any length takes little memory."""

    def __init__(self, listed: SampleList, index: Index, stack: ExitStack) -> None:
        from vitrail.pipeline.sources.sample_lists import read_list

        self._name, self._index, self._example, self._by_shard = storage.redact(listed.location), index, "", False
        if SampleList.at(listed.location) != listed:
            raise UserError(f"The list {self._name} has changed since the job started. Run the job again.")
        spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115  the stack closes it
        for names, shards in read_list(listed.location):
            self._example = self._example or names[0].as_py()
            self._by_shard = shards is not None
            spool.write((hash_names(names) + (scramble(hash_names(shards)) if shards is not None else 0)).tobytes())
        spool.flush()
        self._hashes: NDArray[np.uint64] = np.memmap(spool, np.uint64, "r+") if spool.tell() else np.empty(0, np.uint64)
        self._hashes.sort()
        self._matched = np.zeros(len(self._hashes), bool)

    def find(self, ids: NDArray[np.int64], names: "pa.Table") -> NDArray[np.bool_]:
        """Return which samples the list names, by their key or by their source path."""
        named = np.zeros(len(ids), bool)
        if not len(self._hashes):
            return named
        of_shard: Any = self._shard_hashes(ids) if self._by_shard else np.uint64(0)
        for column in ("key", "file"):
            if names[column].null_count < len(ids):
                hashes = hash_names(names[column].fill_null("").combine_chunks()) + of_shard
                places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
                is_listed = self._hashes[places] == hashes
                self._matched[places[is_listed]] = True
                named |= is_listed
        return named

    def check_matches(self) -> None:
        """Say how many entries name no sample, and refuse the list if they are most."""
        repeats = sum(
            int(np.count_nonzero(np.diff(self._hashes[start : start + CHUNK + 1]) == 0))
            for start in range(0, len(self._hashes), CHUNK)
        )
        entries = len(self._hashes) - repeats
        unmatched = entries - int(np.count_nonzero(self._matched))
        problem = f"{unmatched:,} of the {entries:,} entries of {self._name} name no sample"
        if 2 * unmatched > entries:
            ours = self._index.keys(range(1))[0]
            raise UserError(
                f"{problem}. They look like {storage.redact(self._example)!r}, and the dataset's keys like {ours!r}. "
                "Give this dataset's own keys or source paths."
            )
        if unmatched:
            logger.warning("%s.", problem)

    def _shard_hashes(self, ids: NDArray[np.int64]) -> NDArray[np.uint64]:
        import pyarrow as pa

        from vitrail.pipeline.sources.sample_lists import shard_stems

        shards, places = np.unique(self._index.locate(ids).shard, return_inverse=True)
        urls = pa.array([self._index.shard_url(int(shard)) for shard in shards])
        return scramble(hash_names(shard_stems(urls)))[places]
