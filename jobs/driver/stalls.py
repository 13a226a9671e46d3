"""Whether a group has stalled, and whose fault that is, from its workers' heartbeats."""

import time
from collections.abc import Callable, Collection

from vitrail.cluster.ray.health import naming_seconds
from vitrail.errors import WorkersLost
from vitrail.jobs.task import Beat, beat_seconds

START_SECONDS = 300  # the least that workers get to start, and to take their first step
BUSY_SECONDS = 3600  # the least for which work that finishes no batch is believed to be getting somewhere
PROBE_EVERY = 10
TOGETHER = 10  # a step in which all workers are in the network's own code may take so many times the limit


class Stalled(WorkersLost):
    """The workers are alive, but have made no progress for too long."""

    def __init__(self, message: str, is_slow_step: bool = False) -> None:
        super().__init__(message)
        self.is_slow_step = is_slow_step  # perhaps: no worker was waiting for anything of ours


class StallWatch:
    """Watches the heartbeats of one task's workers for a stall.

    Its clock runs only while `check` is being called, so a driver that was suspended sees no stall.
    """

    def __init__(
        self,
        seconds: float,
        workers: int,
        arrived: Collection[int],
        warn: Callable[[str], None],
        silent_storage: Callable[[], str | None],
        step_seconds: float = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`step_seconds` is how long a step is known to be able to take while using no CPU."""
        self._seconds, self._workers, self._arrived = max(seconds, 4 * beat_seconds(workers)), workers, arrived
        self._warn, self._silent_storage, self._clock = warn, silent_storage, clock
        self.step_seconds = step_seconds
        self._asked_at, self._now = clock(), 0.0
        self._advanced_at = self._active_at = self._probed_at = 0.0
        self._outage: str | None = None  # a location that did not answer when last tried
        self._beats: dict[int, Beat] = {}
        self._heard_at: dict[int, float] = {}
        self._advances, self._has_warned = 0, False

    def hear(self, beat: Beat) -> None:
        """Record a worker's heartbeat, and whether it shows progress or CPU use."""
        previous = self._beats.get(beat.rank)
        if previous and beat.batches != previous.batches:
            if all(latest.doing == "own" for latest in self._beats.values()):
                self.step_seconds = max(self.step_seconds, self._now - self._active_at)
            self._advanced_at = self._now
            if beat.rank == 0:
                self._advances += 1
        elif not previous:
            self._advanced_at = self._now
        if beat.busy or not previous or beat.batches != previous.batches:
            self._active_at = self._now
        self._beats[beat.rank], self._heard_at[beat.rank] = beat, self._now

    def check(self) -> None:
        """Warn once of each stall, and raise when it has lasted long enough."""
        asked_before, self._asked_at = self._asked_at, self._clock()
        self._now += min(self._asked_at - asked_before, max(2, min(5, self._seconds / 4)))
        for rank in self._arrived:
            if rank not in self._heard_at:
                self._heard_at[rank] = self._active_at = self._advanced_at = self._now
        silence = self._now - min(self._heard_at.values(), default=self._now)
        warn_after = naming_seconds(self._seconds)
        self._probe_storage(warn_after)
        quiet = max(silence, self._now - (self._advanced_at if self._outage else self._active_at))  # retries use CPU
        if self._now - self._advanced_at > max(BUSY_SECONDS, 12 * self._seconds):
            raise Stalled(f"the workers have been busy for {self._now - self._advanced_at:.0f} s without ending a step")
        if quiet < warn_after:
            if self._has_warned:
                self._warn("the stall is over.")
            self._has_warned = False
            return
        silent = [rank for rank, at in sorted(self._heard_at.items()) if self._now - at >= warn_after / 2]
        is_slow_step = not silent and self._are_all("own")
        limit = self._limit(is_slow_step) if silence < self._seconds else self._seconds
        if quiet >= limit:
            raise Stalled(f"nothing has moved for {quiet:.0f} s: {self._culprit(silent)}", is_slow_step)
        is_expected = is_slow_step and quiet < 2 * self.step_seconds
        is_starting = not silent and len(self._heard_at) < self._workers and quiet < naming_seconds(limit)
        if not (self._has_warned or is_expected or is_starting):
            self._has_warned = True
            culprit = self._culprit(silent)
            self._warn(f"nothing has moved for {quiet:.0f} s: {culprit}. The workers restart at {limit:.0f} s.")

    def _probe_storage(self, after: float) -> None:
        if self._now - self._advanced_at < after:
            self._outage = None
        elif self._now - self._probed_at >= min(PROBE_EVERY, after):
            is_awaited = any(beat.doing in ("data", "storage") for beat in self._beats.values())
            self._outage = self._silent_storage() if is_awaited else None
            self._probed_at = self._now

    def _are_all(self, doing: str) -> bool:
        return len(self._beats) == self._workers and all(beat.doing == doing for beat in self._beats.values())

    def _limit(self, is_slow_step: bool) -> float:
        """Return the seconds without activity after which the workers are restarted."""
        if len(self._heard_at) < self._workers or (is_slow_step and self._advances < 2):
            return max(self._seconds, START_SECONDS, 3 * self.step_seconds)
        if is_slow_step:
            return max(self._seconds * (TOGETHER if self._workers > 1 else 1), 3 * self.step_seconds)
        return self._seconds

    def _culprit(self, silent: list[int]) -> str:
        """Return the likeliest cause of the stall, in words. `silent` are the ranks that send no heartbeat."""
        if len(silent) == self._workers > 1:
            return "no worker answers, so their node or Ray is at fault"
        if silent:
            return f"{self._names(silent)} {'does' if len(silent) == 1 else 'do'} not answer"
        if missing := [rank for rank in range(self._workers) if rank not in self._heard_at]:
            return f"{self._names(missing)} {'has' if len(missing) == 1 else 'have'} not started"
        ranks: dict[str, list[int]] = {doing: [] for doing in ("data", "storage", "own", "peers")}
        for rank, beat in sorted(self._beats.items()):
            ranks[beat.doing].append(rank)
            if beat.stopped_readers:
                return f"a reader (process {beat.stopped_readers[0]} on {beat.host}) is stopped"
        if self._outage:
            return f"the storage at {self._outage} does not answer"
        if ranks["data"]:
            return f"the readers of {self._names(ranks['data'])} deliver no images"
        if ranks["storage"]:
            return f"storage is holding up {self._names(ranks['storage'])}"
        if ranks["own"] and ranks["peers"]:
            return f"the others wait for {self._names(ranks['own'])}"
        if ranks["own"]:
            return f"the step of {self._names(ranks['own'])} uses no CPU and does not end"
        least = min((beat.batches for beat in self._beats.values()), default=0)
        behind = [rank for rank, beat in sorted(self._beats.items()) if beat.batches == least]
        last = f", and {self._names(behind)} came to it last" if len(behind) < self._workers else ""
        return f"a collective does not end{last}"

    def _names(self, ranks: list[int]) -> str:
        def name(rank: int) -> str:
            beat = self._beats.get(rank)
            return f"worker {rank}" + (f" (process {beat.pid} on {beat.host})" if beat else "")

        return ", ".join(map(name, ranks[:3])) + (f" and {len(ranks) - 3} more" if len(ranks) > 3 else "")
