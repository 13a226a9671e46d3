"""A worker that is steadily slower than the rest. A step takes all as long, but the others spend it waiting."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable

from vitrail.jobs.task import Beat

BEATS = 10  # in a window
WINDOWS = 3  # in a row
OWN_RATIO, OWN_GAP = 1.5, 0.2  # of the share of time not spent waiting for others: sampled, so a small one is noise
GPU_RATIO = 1.25


class Stragglers:
    """Warns once of each worker that is slower than the median for several windows of heartbeats in a row."""

    def __init__(self, workers: int, warn: Callable[[str], None]) -> None:
        self._workers, self._warn = workers, warn
        self._window: dict[int, list[Beat]] = defaultdict(list)
        self._slow_windows: Counter[int] = Counter()
        self._warned_of: set[int] = set()

    def hear(self, beat: Beat) -> None:
        """Add a heartbeat to the window, and compare the workers once it is full."""
        self._window[beat.rank].append(beat)
        if len(self._window[beat.rank]) < BEATS:
            return
        window, self._window = self._window, defaultdict(list)
        if len(window) == self._workers > 1 and beat.batches > window[beat.rank][0].batches:
            self._judge(window)

    def _judge(self, window: dict[int, list[Beat]]) -> None:
        own_shares = {rank: statistics.fmean(beat.own_share for beat in beats) for rank, beats in window.items()}
        gpu_seconds = {rank: min(beat.gpu_seconds or 0 for beat in beats) for rank, beats in window.items()}
        usual, usual_gpu = statistics.median_low(own_shares.values()), statistics.median_low(gpu_seconds.values())
        for rank, beats in window.items():
            if usual_gpu and gpu_seconds[rank] > GPU_RATIO * usual_gpu:
                evidence = f"its GPU takes {gpu_seconds[rank] / usual_gpu:.1f} times as long over a matrix product"
            elif own_shares[rank] > max(OWN_RATIO * usual, usual + OWN_GAP):
                evidence = f"they wait {1 - usual:.0%} of the time, and it waits {1 - own_shares[rank]:.0%}"
                if 2 * sum(beat.doing == "data" for beat in beats) > len(beats):
                    evidence += ". Its readers do not keep up"
            else:
                self._slow_windows[rank] = 0
                continue
            self._slow_windows[rank] += 1
            if self._slow_windows[rank] >= WINDOWS and rank not in self._warned_of:
                self._warned_of.add(rank)
                self._warn(f"worker {rank} on {beats[0].host} is steadily slower than the others: {evidence}.")
