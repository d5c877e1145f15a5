"""What a strategy may need to know of samples besides their sizes."""

from dataclasses import dataclass

import numpy as np

from snugbatch.core.types import Array


@dataclass(frozen=True, eq=False)
class Prefixes:
    """For each sample, the hashes of some ever longer starts of it, all of which carry no loss."""

    bounds: Array
    """int64 `[n, 2]`: where each sample's hashes start and stop."""
    hashes: Array
    depths: Array
    """For each hash, how many tokens it covers."""
    closing: int = 1
    """So many of a piece's last tokens stay its own, since truncation may write over them."""

    def longest(self, samples: Array) -> Array:
        """How many tokens each of these samples could share at most."""
        starts, stops = self.bounds[samples].T
        depths = np.zeros(len(samples), np.int64)
        depths[stops > starts] = self.depths[stops[stops > starts] - 1]
        return depths


@dataclass(frozen=True, eq=False)
class Sequences:
    prefixes: Prefixes | None = None
    """For `share`. Both sequences of a pair start with all of them."""
    shorter: Array | None = None
    """For pairs of sequences, whose size is that of the longer: the length of the other."""
    subjects: Array | None = None
    """For `distinct`."""
