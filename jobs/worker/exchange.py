"""What the workers must agree on at each step, reduced late and together, so that no step waits for it.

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
    def __init__(self, world: Distributed, seconds: float, take: Callable[[Row, Row], None]) -> None:
        """`take` gets each step's sums and maxima, in order. With `seconds` of 0 it gets them at once."""
        self._world, self._seconds, self._take = world, seconds, take
        self._at_once = not seconds or (world.size == 1 and world.device.type == "cpu")
        self._sums: list[Sequence[float]] = []
        self._maxima: list[Sequence[float]] = []
        self._results: list[Tensor] = []
        self._length, self._began = 0, time.monotonic()  # the first step is taken at once, for whoever is watching
        self._thread = world.new_thread("vitrail-exchange")
        self._reducing: Future[tuple[list[Row], list[Row]]] | None = None

    def add(self, sums: Sequence[float], maxima: Sequence[float], result: Tensor | None = None) -> None:
        """One step's values. `result` lies on the device, and its values follow `sums` in the row."""
        self._sums.append(sums)
        self._maxima.append(maxima)
        self._results += [] if result is None else [result]
        if self._at_once or not self._length:
            self.settle()
        elif len(self._sums) >= self._length:
            self._receive()
            self._reducing = self._thread.submit(self._window())

    def settle(self) -> None:
        """Wait until every step so far has been taken. All workers call this at the same steps."""
        self._receive()
        if self._sums:
            self._deliver(*self._window()())

    def _window(self) -> Callable[[], tuple[list[Row], list[Row]]]:
        """Close the window. Returns what reduces it."""
        sums, maxima, results, now = self._sums, self._maxima, self._results, time.monotonic()
        step_seconds = (now - self._began) / len(sums)
        self._sums, self._maxima, self._results, self._began = [], [], [], now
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
        reducing, self._reducing = self._reducing, None
        if reducing:
            self._deliver(*reducing.result())

    def _deliver(self, sums: list[Row], maxima: list[Row]) -> None:
        fitting = int(self._seconds / max(maxima[0][-1], 1e-6))
        self._length = max(1, min(fitting, 2 * self._length, LONGEST_WINDOW))
        for summed, largest in zip(sums, maxima, strict=True):
            self._take(summed, largest[:-1])
