"""Random numbers that are a pure function of (seed, purpose, step, slot), so no generator has state to save."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key(*parts: int | str) -> np.uint64:
    """Return a 64-bit hash of `parts`, the same in every process and release."""
    text = "/".join(str(part) for part in parts)
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's finaliser: a bijection in which each input bit moves every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def uniform(seed: int, purpose: str, step: int, slots: ArrayLike, count: int) -> NDArray[np.float64]:
    """Return [len(slots), count] numbers in [0, 1). A slot's row does not depend on which others are asked for."""
    rows = scramble(key(seed, purpose, step) + np.asarray(slots, dtype=np.uint64) * _GOLDEN)
    bits = scramble(rows[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return (bits >> np.uint64(11)) * 2.0**-53
