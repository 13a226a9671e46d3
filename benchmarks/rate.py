"""The steady speed of a loader."""

import time
from collections.abc import Iterable


def images_per_second(counts: Iterable[int], seconds: float, warm_up: float) -> float:
    """`counts` gives each batch's size. Loaders deliver in bursts, so the clock starts and stops where one begins."""
    first = began = None
    images, asked = 0, time.perf_counter()
    for count in counts:
        now = time.perf_counter()
        first = first or now
        burst_begins = now - asked > 0.004
        if began is None:
            if now - first > (warm_up if burst_begins else 2 * warm_up):
                began = now
        elif now - began > (seconds if burst_begins else 2 * seconds):
            return images / (now - began)
        images += count if began else 0
        asked = time.perf_counter()
    raise RuntimeError("the loader ran out")
