"""One span of a remote shard on its way to a reader: what the node's cache has of it, and requests for the rest."""

import threading
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

from vitrail.cluster import storage
from vitrail.pipeline.loading.shard_cache import BLOCK, ShardCache


class Download:
    """Fetches the `holes` of a span, and stores each in the cache as it arrives. It then gives up its `claim`."""

    def __init__(
        self, shard: str, span: range, holes: list[range], cache: ShardCache | None, claim: ExitStack | None = None
    ) -> None:
        self.span, self.missing_bytes = span, sum(map(len, holes))
        self._shard, self._cache, self._claim = shard, cache, claim or ExitStack()
        self._requests: dict[range, Future[bytes]] = {}
        self._stored = {hole: threading.Event() for hole in holes}
        self._lock = threading.Lock()
        try:
            for hole in holes:
                self._requests[hole] = storage.begin_read(shard, hole.start, hole.stop)
                self._requests[hole].add_done_callback(partial(self._store, hole))
        except BaseException:
            self.cancel()
            self._release()
            raise

    @property
    def uses_cache(self) -> bool:
        """Whether some of its bytes come from the cache, and so may be stale."""
        return self.missing_bytes < len(self.span)

    def wait(self) -> None:
        """Return when all the holes have arrived and been stored, or raise the store's error."""
        for hole, request in self._requests.items():
            request.result()
            self._stored[hole].wait()

    def result(self) -> bytes | bytearray:
        """Return the span's bytes, once they have arrived."""
        self.wait()
        if self.span in self._requests:
            return self._requests[self.span].result()
        assert self._cache
        if not self._requests:
            return self._cache.read(self._shard, self.span)
        joined = bytearray(self._cache.read(self._shard, self.span).ljust(len(self.span), b"\0"))
        for hole, request in self._requests.items():  # the cache may have had no room for them
            start, data = hole.start - self.span.start, request.result()
            joined[start : start + len(data)] = data
        return joined

    def cancel(self) -> None:
        """End the requests that are still under way."""
        for request in self._requests.values():
            request.cancel()

    def _store(self, hole: range, request: Future[bytes]) -> None:
        """Keep a hole's bytes. This runs in the thread that received them, so others need not wait for this reader."""
        try:
            if self._cache and not request.cancelled() and not request.exception():
                self._cache.keep(self._shard, hole.start, request.result())
        finally:
            self._stored[hole].set()
            if all(stored.is_set() for stored in self._stored.values()):
                self._release()

    def _release(self) -> None:
        with self._lock:
            self._claim.close()


def begin_unless_claimed(cache: ShardCache, shard: str, span: range) -> Download | None:
    """Begin to fetch what the cache lacks of a span. Return None if another reader is fetching some of that."""
    holes = cache.holes(shard, span)
    if not holes:
        return Download(shard, span, [], cache)
    claim = cache.claim(shard, range(holes[0].start, holes[-1].stop))
    if claim is None:
        return None
    holes = cache.holes(shard, span)  # another reader may have finished just before the claim
    if not holes:
        claim.close()
    return Download(shard, span, holes, cache, claim)


def whole_blocks(start: int, end: int, shard_size: int) -> range:
    """Return the span of the cache's blocks that hold these bytes. The last block of a shard is short."""
    return range(start // BLOCK * BLOCK, max(end, min(-(-end // BLOCK) * BLOCK, shard_size)))
