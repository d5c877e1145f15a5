"""What goes into one batch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array
from snugbatch.planning.strategies import Strategy


class Updates(Protocol):
    """Where a batch finds the others of its optimizer update."""

    @property
    def accumulation(self) -> int: ...

    def _update_batches(self, step: int) -> tuple["BatchPlan", ...]: ...

    def _whole_update(self, step: int, rank: int) -> "BatchPlan": ...

    def _count_update(self, step: int, key: Hashable, count: Callable[["BatchPlan"], int]) -> int: ...


@dataclass(eq=False, kw_only=True, slots=True)
class BatchPlan:
    """The `m` entries of one batch. An entry is a sample, or under `Packed` a piece of one."""

    indices: Array
    """int64 `[m]`: sample numbers."""
    copies: Array
    """int64 `[m]`: which repeat of its sample each entry is."""
    filler: Array
    """bool `[m]`: a repeat that only fills a slot, and carries no loss."""
    truncated: Array
    """bool `[m]`: the sample's tail is cut off after this entry."""
    shape: tuple[int, ...]
    """Packed: (rows, capacity). Padded: one length a column. AspectBuckets: (width, height)."""
    lengths: Array
    """int64: what is kept of each sample. Packed `[m]`, Padded `[m, k]`; AspectBuckets `[m, 2]`, the shape."""
    sizes: Array
    """int64, shaped like `lengths`: the whole size of each entry's sample."""
    strategy: Strategy
    starts: Array | None = None
    """Packed, int64 `[m]`: where in its sample each piece starts."""
    shared: Array | None = None
    """Under `share`, int64 `[m]`: how many of its first tokens each entry takes from the one before it in its row."""
    row_offsets: Array | None = None
    """Packed, int64 `[rows + 1]`: row `r` is the entries `row_offsets[r]:row_offsets[r + 1]`."""
    seed: int = 0
    epoch: int = 0
    step: int = 0
    rank: int = 0
    world_size: int = 1
    _plan: Updates | None = field(default=None, repr=False)
    """The plan that made this batch. Without one, the batch is an update of its own."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def own_lengths(self) -> Array:
        """int64 `[m]`, in a plan of one column: `lengths` without what is `shared`."""
        return self.lengths.ravel() if self.shared is None else self.lengths - self.shared

    @property
    def row_positions(self) -> Array:
        """int64 `[m]`: where in its row each entry starts. Unless it is packed, that is 0. It is not for pairs."""
        if self.row_offsets is None:
            return np.zeros(len(self), np.int64)
        starts = offsets_of(self.own_lengths + -self.own_lengths % self.strategy.multiple_of)
        positions: Array = starts[:-1] - np.repeat(starts[self.row_offsets[:-1]], np.diff(self.row_offsets))
        return positions

    @property
    def update(self) -> tuple["BatchPlan", ...]:
        """The batch plans of the same optimizer update on all ranks, by step and then by rank."""
        return (self,) if self._plan is None else self._plan._update_batches(self.step)

    def whole_update(self) -> "BatchPlan":
        """The entries of all of `update` as one batch plan, fillers included. For counting, not collating."""
        if self._plan is None or self.world_size * self._plan.accumulation == 1:
            return self
        return self._plan._whole_update(self.step, self.rank)

    def _partial_entries(self) -> Array:
        """Those that are less than their sample, in a plan of one column."""
        return np.flatnonzero(self.lengths != self.sizes)

    def _update_total(self, key: Hashable, count: Callable[["BatchPlan"], int], *, own: int) -> int:
        """The sum of `count` over the update's entries, worked out once for each `key`. This batch's share is `own`."""
        if self._plan is None or self.world_size * self._plan.accumulation == 1:
            return own
        return self._plan._count_update(self.step, key, count)

    def take(self, where: ArrayLike, indices: ArrayLike | None = None) -> "BatchPlan":
        """The entries that a mask or rising positions pick, in the same shape; `indices` gives them new numbers.

        The result is an update of its own.
        """
        chosen = np.arange(len(self))[np.asarray(where)]
        return replace(
            self,
            indices=self.indices[chosen] if indices is None else np.asarray(indices, np.int64),
            copies=self.copies[chosen],
            filler=self.filler[chosen],
            truncated=self.truncated[chosen],
            lengths=self.lengths[chosen],
            sizes=self.sizes[chosen],
            starts=None if self.starts is None else self.starts[chosen],
            shared=self._shared_among(chosen),
            row_offsets=None if self.row_offsets is None else np.searchsorted(chosen, self.row_offsets),
            _plan=None,
        )

    def _shared_among(self, chosen: Array) -> Array | None:
        """Two entries share the least that any neighbours between them do. The first of a row shares nothing."""
        if self.shared is None:
            return None
        shared = np.zeros(len(chosen), np.int64)
        shared[1:] = np.minimum.reduceat(np.append(self.shared, 0), chosen + 1)[:-1]
        return shared
