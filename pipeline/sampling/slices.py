"""Which samples a slice keeps: by their position in the index, or by a hash of their names or content."""

import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.progress import progress
from vitrail.pipeline.rng import key, scramble
from vitrail.pipeline.sampling.groups import CONTENT, SUBFOLDER, group_places
from vitrail.pipeline.sampling.order import permute

if TYPE_CHECKING:
    import pyarrow as pa

POSITION, KEY = "position", "key"
CHUNK = 2**16  # samples looked at together: few enough to stay in the CPU's cache
_HELD_IN_MEMORY = 2**18  # a larger index's names are hashed once on each node, and the result is kept in its cache


@dataclass(frozen=True)
class Blocks:
    """The blocks of neighbours that one fixed permutation sends into `kept`. There are at most 2^21 blocks."""

    total: int
    size: int
    count: int
    kept: range

    @classmethod
    def of(cls, total: int, bounds: tuple[float, float]) -> "Blocks":
        """Return the slice of `total` samples between two bounds in [0, 1]."""
        size = max(1, total // 2**20)
        count = -(-total // size)
        return cls(total, size, count, range(*(round(bound * count) for bound in bounds)))

    @functools.cached_property
    def samples(self) -> int:
        """The number of samples kept. The index's last block may be short."""
        last_is_kept = self.holds(np.array([self.total - 1]))[0]
        return len(self.kept) * self.size - (self.count * self.size - self.total if last_is_kept else 0)

    def holds(self, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return which of these ids are kept."""
        rank = permute(ids // self.size, self.count, key("slice"))
        return (self.kept.start <= rank) & (rank < self.kept.stop)

    def ids(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the ids of the kept samples at these positions."""
        if self.samples == self.total:
            return positions
        block, within = np.divmod(positions, self.size)
        return np.asarray(_stored_order(self)[block].astype(np.int64) * self.size + within)


@functools.lru_cache(maxsize=16)
def _stored_order(blocks: Blocks) -> NDArray[np.int32]:
    chunks = (np.arange(start, min(start + CHUNK, blocks.count)) for start in range(0, blocks.count, CHUNK))
    return np.concatenate([chunk[blocks.holds(chunk * blocks.size)].astype(np.int32) for chunk in chunks])


@dataclass(frozen=True)
class Chosen:
    """Samples that it takes a pass over the index to find. Each node makes that pass once."""

    index: Index
    version: str  # of the index's files, since its digest leaves the names out
    limit: int | None  # with one, only the samples of the lowest ranks are kept

    def candidates(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        """Yield the samples' ids in stored order, a few at a time, each with its rank."""
        raise NotImplementedError

    def cache_key(self) -> tuple[object, ...]:
        """Return all that decides the choice."""
        raise NotImplementedError

    @property
    def samples(self) -> int:
        """The number of samples kept."""
        return len(_kept(self))

    def holds(self, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return which of these ids are kept."""
        kept = _kept(self)
        return np.asarray(kept.take(np.searchsorted(kept, ids.astype(kept.dtype)), mode="clip") == ids)

    def ids(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the ids of the kept samples at these positions."""
        return np.asarray(_kept(self)[positions], np.int64)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the kept ids."""
        return hashlib.sha256(_kept(self).data).hexdigest()


@dataclass(frozen=True)
class Hashed(Chosen):
    """The samples that hash into `bounds`."""

    by: str  # KEY, CONTENT, SUBFOLDER or a regular expression
    bounds: tuple[float, float]

    def cache_key(self) -> tuple[object, ...]:
        return 1, self.version, self.by, self.bounds, self.limit

    def candidates(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        index, (low, high) = self.index, self.bounds
        places = group_places(index, self.by) if self.by in (CONTENT, SUBFOLDER) else None
        with progress("Slicing", index.samples, "samples") as advance:
            for start in range(0, index.samples, CHUNK):
                ids = np.arange(start, min(start + CHUNK, index.samples))
                shares = as_shares(hash_names(_names(index.names(ids), self.by))) if places is None else places[ids]
                inside = (low <= shares) & (shares < high)
                advance(len(ids))
                yield ids[inside], shares[inside]


def check_slice_by(text: str) -> str:
    """Return `text` if it is a valid value of `slice_by`, or raise ValueError."""
    try:
        if text in (POSITION, KEY, CONTENT, SUBFOLDER) or re.compile(text).groups:
            return text
        problem = "has no group in brackets"
    except (re.error, RecursionError, OverflowError) as error:
        problem = f"is no regular expression ({error})"
    raise ValueError(
        f"{text[:60]!r} {problem}. Give position, key, content, subfolder, or a pattern whose first group names what "
        "must stay together, such as '(patient\\d+)'"
    )


@functools.lru_cache(maxsize=16)
def _kept(chosen: Chosen) -> NDArray[np.unsignedinteger[Any]]:
    """Return the ids, in stored order."""
    kind = np.dtype("<u4" if chosen.index.samples < 2**32 else "<u8")
    if chosen.index.samples <= _HELD_IN_MEMORY:
        return np.concatenate(list(_within_limit(chosen))).astype(kind)
    name = hashlib.sha256(repr(chosen.cache_key()).encode()).hexdigest()[:32]
    path = storage.cache_folder() / f"slice-{name}"
    if not path.exists():
        with storage.staged(str(path)) as draft, draft.open("wb") as file:
            file.writelines(ids.astype(kind).tobytes() for ids in _within_limit(chosen))
    return np.memmap(path, kind, "r") if path.stat().st_size else np.empty(0, kind)


def _within_limit(chosen: Chosen) -> Iterator[NDArray[np.int64]]:
    if chosen.limit is None:
        yield from (ids for ids, _ in chosen.candidates())
        return
    lowest, ranks = np.empty(0, np.int64), np.empty(0)
    for ids, their_ranks in chosen.candidates():
        lowest, ranks = np.append(lowest, ids), np.append(ranks, their_ranks)
        if len(ranks) > 2 * chosen.limit:
            best = np.argsort(ranks, kind="stable")[: chosen.limit]
            lowest, ranks = lowest[best], ranks[best]
    yield np.sort(lowest[np.argsort(ranks, kind="stable")[: chosen.limit]])


def _names(table: "pa.Table", by: str) -> "pa.Array":
    """Return what is hashed of each sample: its source path, else its key; or a pattern's first group in that."""
    import pyarrow as pa
    import pyarrow.compute as pc

    keys = table["key"]
    if pc.any(pc.match_substring(keys, "~")).as_py():  # `pack` numbers a repeated key by its place in the shard
        keys = pc.replace_substring_regex(keys, r"(~\d+)+$", "")
    names = pc.coalesce(table["file"], keys).combine_chunks()
    if by == KEY:
        return names
    matches = map(re.compile(by).search, names.to_pylist())
    groups = [match[1] if match else None for match in matches]
    if not all(groups):
        name = names[next(place for place, group in enumerate(groups) if not group)].as_py()
        raise UserError(f"the pattern {by!r} finds no group in the sample {name!r}. It must fit every sample.")
    return pa.array(groups, pa.string())


def as_shares(hashes: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each hash."""
    return np.asarray((hashes >> np.uint64(11)) * 2.0**-53)


def hash_names(names: "pa.Array") -> NDArray[np.uint64]:
    """Return a hash of each name: the sum of a hash of each byte with its place, hashed again.

    Slices that users have stored results for follow from this, so it never changes.
    """
    _, offsets, text = names.buffers()
    ends = np.frombuffer(offsets, np.int32)[names.offset : names.offset + len(names) + 1].astype(np.int64)
    data = np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]]
    ends -= ends[0]
    places = np.arange(len(data)) - np.repeat(ends[:-1], np.diff(ends))
    terms = scramble((places << 8 | data).view(np.uint64) + key("slice_by"))
    sums = np.diff(np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])[ends])
    return scramble(sums)
