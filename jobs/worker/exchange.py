"""Reduces each step's metrics and votes across workers in the background, so that no step waits for them.

Steps are gathered into windows of about half a second. A thread reduces one window while the next is computed, and all
workers take its rows at the same step: where the next one ends. A window's length follows from the last one's reduced
time, so it too is the same everywhere.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from vitrail.model.training.distributed import Distributed

LONGEST_WINDOW = 64  # steps

Row = list[float]


class Exchange:
    """Sums some values over the workers and takes the maximum of others, for a window of steps at a time."""

    def __init__(self, world: Distributed, seconds: float, take: Callable[[Row, Row], None]) -> None:
        """`take` gets each step's sums and maxima, in order. With `seconds` of 0 it gets them at once."""
        self._world, self._seconds, self._take = world, seconds, take
        self._at_once = not seconds or (world.size == 1 and world.device.type == "cpu")
        self._sums: list[Sequence[float]] = []
        self._maxima: list[Sequence[float]] = []
        self._results: list[Tensor] = []
        self._window_steps = 0  # so that the first step is taken at once, for whoever is watching
        self._window_began = time.monotonic()
        self._thread = world.new_thread("vitrail-exchange")
        self._reducing: Future[tuple[list[Row], list[Row]]] | None = None

    def add(self, sums: Sequence[float], maxima: Sequence[float], result: Tensor | None = None) -> None:
        """Queue one step's values. `result` lies on the device, and its values follow `sums` in the summed row."""
        self._sums.append(sums)
        self._maxima.append(maxima)
        if result is not None:
            self._results.append(result)
        if self._at_once or not self._window_steps:
            self.settle()
        elif len(self._sums) >= self._window_steps:
            self._receive()
            self._reducing = self._thread.submit(self._close_window())

    def settle(self) -> None:
        """Wait until every step so far has been taken. All workers call this at the same steps."""
        self._receive()
        if self._sums:
            reduce = self._close_window()
            self._deliver(*reduce())

    def _close_window(self) -> Callable[[], tuple[list[Row], list[Row]]]:
        """Close the current window, and return the function that reduces it."""
        sums, maxima, results, now = self._sums, self._maxima, self._results, time.monotonic()
        step_seconds = (now - self._window_began) / len(sums)
        self._sums, self._maxima, self._results, self._window_began = [], [], [], now
        copied = torch.stack(results).to("cpu", non_blocking=True) if results else torch.empty(len(sums), 0)
        arrived = None
        if results and results[0].is_cuda:
            arrived = torch.cuda.Event(blocking=True)
            arrived.record()

        def reduce() -> tuple[list[Row], list[Row]]:
            if arrived:
                arrived.synchronize()
            summed = [[*own, *result] for own, result in zip(sums, copied.tolist(), strict=True)]
            return self._world.reduce_rows(summed, [[*own, step_seconds] for own in maxima])

        return reduce

    def _receive(self) -> None:
        """Wait for the window that the thread is reducing, if there is one, and deliver it."""
        reducing, self._reducing = self._reducing, None
        if reducing:
            self._deliver(*reducing.result())

    def _deliver(self, sums: list[Row], maxima: list[Row]) -> None:
        """Set the next window's length, and pass each reduced step to `take`."""
        slowest_step_seconds = maxima[0][-1]
        steps_that_fit = int(self._seconds / max(slowest_step_seconds, 1e-6))
        self._window_steps = max(1, min(steps_that_fit, 2 * self._window_steps, LONGEST_WINDOW))
        for summed, largest in zip(sums, maxima, strict=True):
            self._take(summed, largest[:-1])
