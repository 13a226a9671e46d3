"""Which sample fills which slot of which step: pure arithmetic, with no table and no state.

Saved runs resume through these functions. A change to any result here needs a new `VERSION`.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vitrail.pipeline.rng import key, scramble

VERSION = 1
LONGEST_RUN = 32
RUN_BYTES = 2 * 2**20

Slots = range | NDArray[np.int64]

_ROUND_KEYS = [(key("feistel", i, "row"), key("feistel", i, "column")) for i in range(4)]


def permute(values: ArrayLike, sizes: ArrayLike, keys: ArrayLike) -> NDArray[np.int64]:
    """Return where the permutation of range(size) that a key picks sends each value. Sizes and keys broadcast.

    A Feistel network shuffles the smallest near-square grid that holds the range. A value that lands past the range's
    end goes through again (cycle walking), which on such a grid is rare.
    """
    shape = np.shape(values)
    value = np.array(values, dtype=np.uint64).ravel()
    size = np.broadcast_to(np.asarray(sizes, dtype=np.uint64), shape).ravel()
    secret = np.broadcast_to(np.asarray(keys, dtype=np.uint64), shape).ravel()
    value = _feistel(value, size, secret)
    while (outside := np.flatnonzero(value >= size)).size:
        value[outside] = _feistel(value[outside], size[outside], secret[outside])
    return value.astype(np.int64).reshape(shape)


def _feistel(value: NDArray[np.uint64], size: NDArray[np.uint64], secret: NDArray[np.uint64]) -> NDArray[np.uint64]:
    columns = np.ceil(np.sqrt(size)).astype(np.uint64)
    rows = (size + columns - np.uint64(1)) // columns
    row, column = np.divmod(value, columns)
    half = np.uint64(32)  # halved hashes leave room for the sums
    for row_key, column_key in _ROUND_KEYS:
        row = (row + (scramble((secret ^ row_key) + column) >> half)) % rows
        column = (column + (scramble((secret ^ column_key) + row) >> half)) % columns
    return np.asarray(row * columns + column)


def default_read_run(samples: int, mean_bytes: float, batch_size: int, class_sorted: bool) -> int:
    """Return how many neighbours one read takes: enough to spare requests, few enough to leave an epoch 16 groups."""
    if class_sorted:
        return 1
    return max(1, min(LONGEST_RUN, int(RUN_BYTES // max(mean_bytes, 1)), samples // (16 * batch_size)))


def run_starts(places: NDArray[np.int64], samples: int, run: int, secret: np.uint64) -> NDArray[np.int64]:
    """Return the first sample of the run at each place. A run is R neighbours, among N samples.

    Epoch e permutes runs ceil(eN/R) to ceil((e+1)N/R) - 1.
    """
    epoch = places * run // samples
    first, end = -(-epoch * samples // run), -(-(epoch + 1) * samples // run)
    runs = first + permute(places - first, end - first, scramble(secret + epoch.astype(np.uint64)))
    return runs * run % samples


def positions(steps: range, slots: Slots, *, batch_size: int, samples: int, run: int, seed: int) -> NDArray[np.int64]:
    """Return the position in a dataset of each slot's sample, [steps, slots].

    With runs of R and batches of B, slot j of step s+1 takes sample s mod R of the run at place (s // R) B + j.
    """
    group, within = np.divmod(np.asarray(steps, dtype=np.int64) - 1, run)
    groups, row = np.unique(group, return_inverse=True)
    starts = run_starts(groups[:, None] * batch_size + np.asarray(slots, np.int64), samples, run, key(seed, "order"))
    return np.asarray((starts[row] + within[:, None]) % samples)


def mixed_positions(
    steps: range,
    slots: Slots,
    *,
    batch_size: int,
    samples: Sequence[int],
    runs: Sequence[int],
    weights: Sequence[float],
    seed: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each slot's dataset in a weighted mix, and its position in that dataset, both [steps, slots].

    Each run must divide the longest. For a group of max(runs) steps, a slot is a lane that belongs to one dataset.
    Lanes are dealt out by weight, and each dataset goes through its own epochs on the lanes it gets.
    """
    length = max(runs)
    group, within = np.divmod(np.asarray(steps, dtype=np.int64) - 1, length)
    groups, row = np.unique(group, return_inverse=True)
    before = np.array([_deal(int(number) * batch_size, weights) for number in groups])  # [groups, datasets]
    lanes = np.array([_deal((int(number) + 1) * batch_size, weights) for number in groups]) - before
    ends = lanes.cumsum(axis=1)
    # Shuffled, so that every worker's slice and every mixup pair draws on the whole mix.
    grid = np.broadcast_to(np.asarray(slots, dtype=np.int64), (len(groups), len(slots)))
    lane = permute(grid, batch_size, scramble(key(seed, "lanes") + groups.astype(np.uint64))[:, None])
    owner = (lane[:, :, None] >= ends[:, None, :]).sum(axis=2)[row]
    sample_positions = np.empty_like(owner)
    for dataset, (size, run) in enumerate(zip(samples, runs, strict=True)):
        step, slot = np.nonzero(owner == dataset)
        at = row[step]
        turn, offset = np.divmod(within[step], run)
        rank = lane[at, slot] - (ends - lanes)[at, dataset]
        places = before[at, dataset] * (length // run) + turn * lanes[at, dataset] + rank
        sample_positions[step, slot] = (run_starts(places, size, run, key(seed, "order", dataset)) + offset) % size
    return owner, sample_positions


def _deal(lanes: int, weights: Sequence[float]) -> list[int]:
    """Return each dataset's count among the first `lanes` lanes. They sum to `lanes`, and none falls as it grows."""
    shares = [Fraction(weight) for weight in weights]
    counts = []
    for i, share in enumerate(shares):
        counts.append(int(lanes * share / sum(shares[i:]) + Fraction(1, 2)))
        lanes -= counts[-1]
    return counts


def worker_slots(batch_size: int, rank: int, workers: int) -> range:
    """Return a worker's slice of the global batch: contiguous, in whole mixup pairs, and perhaps uneven or empty."""
    pairs, extra = divmod((batch_size + 1) // 2, workers)
    start, end = (2 * (pairs * i + min(i, extra)) for i in (rank, rank + 1))
    return range(start, max(start, min(end, batch_size)))
