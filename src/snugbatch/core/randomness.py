"""All of snugbatch's randomness: one counter-based hash of (seed, epoch, purpose, sample, copy).

There is no state, so a draw is the same whoever makes it and in whatever order. Saved loader states replay these
draws: the arithmetic here must never change.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.types import Array


def stream_key(seed: int, epoch: int, purpose: str) -> np.uint64:
    """Names one stream of draws. Seed and epoch stay apart, so seed 1 does not replay seed 0 an epoch later."""
    digest = hashlib.blake2b(f"{seed}/{epoch}/{purpose}".encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def draws(key: np.uint64, samples: ArrayLike, copies: ArrayLike = 0) -> Array:
    """64 random bits for each (sample, copy). The two broadcast against each other."""
    sample_grid, copy_grid = np.broadcast_arrays(np.asarray(samples, np.int64), np.asarray(copies, np.int64))
    bits = np.empty(sample_grid.shape, np.uint64)
    _draw_each(np.uint64(key), sample_grid.flatten(), copy_grid.flatten(), bits.reshape(-1))
    return bits


def uniforms(key: np.uint64, samples: ArrayLike, copies: ArrayLike = 0) -> Array:
    """A float in [0, 1) for each (sample, copy)."""
    return (draws(key, samples, copies) >> np.uint64(11)) * 2.0**-53


def permutation(key: np.uint64, length: int) -> Array:
    """The numbers below `length` in random order."""
    order = np.arange(length, dtype=np.int64)
    _shuffle(np.uint64(key), order)
    return order


@subroutine
def mix(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which each input bit flips half the output bits."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@subroutine
def draw(key: np.uint64, sample: int, copy: int) -> np.uint64:
    """64 random bits. The result may serve as the key of a stream of its own, for many draws within one sample."""
    bits = mix(key + np.uint64(sample) * np.uint64(0x9E3779B97F4A7C15))
    return mix(bits + (np.uint64(copy) + np.uint64(1)) * np.uint64(0xD1B54A32D192ED03))


@subroutine
def uniform(bits: np.uint64) -> float:
    """Random bits as a float in [0, 1)."""
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53


@subroutine
def below(bits: np.uint64, bound: int) -> int:
    """Random bits as a whole number in [0, bound)."""
    return int(uniform(bits) * bound)


@kernel
def _draw_each(key: np.uint64, samples: Array, copies: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = draw(key, samples[i], copies[i])


@kernel
def _shuffle(key: np.uint64, items: Array) -> None:
    for i in range(len(items) - 1, 0, -1):
        j = below(draw(key, i, 0), i + 1)
        items[i], items[j] = items[j], items[i]
