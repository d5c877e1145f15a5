"""The plan of an epoch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from snugbatch.core.checks import position, whole_number
from snugbatch.core.types import Array
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.dealing import Layout
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.stats import Stats, measure
from snugbatch.planning.strategies import Packed, Strategy


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """Every batch of one epoch, on every rank. `snugbatch.plan` makes it, and `len` is the steps of each rank."""

    strategy: Strategy
    world_size: int
    accumulation: int
    seed: int
    epoch: int
    shuffle: bool
    skipped: Array
    """The samples that are left out for being too short or too long."""

    _stretch: int
    _sizes: Array
    _sample_shapes: Array | None
    _pieces: Pieces
    _layout: Layout

    def __len__(self) -> int:
        return len(self._layout) // self.world_size

    def __repr__(self) -> str:
        return f"<Plan of {len(self):,} steps on {self.world_size:,} ranks, epoch {self.epoch}, {self.strategy}>"

    def batch(self, step: int, rank: int = 0) -> BatchPlan:
        """What that rank gets at that step. The time it takes does not depend on the size of the plan."""
        step = position("step", step, len(self))
        if not 0 <= whole_number("rank", rank, minimum=None) < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {rank}")
        batch = step * self.world_size + int(rank)
        return self._entries(batch, batch + 1, step, int(rank))

    @property
    def sizes(self) -> Array:
        """The sizes that were planned: `[n]`, or `[n, k]` if there are several columns."""
        sizes = self._sizes[:, 0] if self._sizes.shape[1] == 1 else self._sizes[:]
        sizes.flags.writeable = False
        return sizes

    @cached_property
    def stats(self) -> Stats:
        return measure(self, self._sizes, self._pieces, self._layout)

    @cached_property
    def sample_shapes(self) -> Array | None:
        """Under `AspectBuckets`, the (width, height) of each sample, `[n, 2]`."""
        return None if self._sample_shapes is None else self._sample_shapes.astype(np.int64)

    @cached_property
    def truncated(self) -> Array:
        """The samples whose tail is cut off."""
        return self._samples_where(self._pieces.truncated)

    @cached_property
    def truncated_lengths(self) -> Array:
        """What is kept of each sample in `truncated`, shaped like its size."""
        pieces, kept = self._pieces, np.zeros((len(self.truncated), self._sizes.shape[1]), np.int64)
        if pieces.truncated is not None:
            cut = np.flatnonzero(pieces.truncated)
            ends = pieces.lengths[cut] + (0 if pieces.starts is None else pieces.starts[cut, None])
            kept[np.searchsorted(self.truncated, pieces.samples_of(cut))] = ends
        return kept[:, 0] if kept.shape[1] == 1 else kept

    @cached_property
    def split(self) -> Array:
        """The samples that come in several pieces."""
        return self._samples_where(self._pieces.starts)

    @cached_property
    def repeated(self) -> Array:
        """The samples that come more than once for their repeats."""
        return self._samples_where(self._pieces.copies)

    @cached_property
    def fillers(self) -> Array:
        """For each filler, the sample that it repeats."""
        entries, filler = self._layout.groups.entries, self._layout.filler
        return np.sort(self._pieces.samples_of(entries[:0] if filler is None else entries[filler])).astype(np.int64)

    def _samples_where(self, column: Array | None) -> Array:
        marked = np.zeros(len(self._sizes), bool)
        if column is not None:
            marked[self._pieces.samples_of(np.flatnonzero(column))] = True
        return np.flatnonzero(marked)

    def _update_batches(self, step: int) -> tuple[BatchPlan, ...]:
        first = step - step % self.accumulation
        steps = range(first, first + self.accumulation)
        return tuple(self.batch(each, rank) for each in steps for rank in range(self.world_size))

    def _update_entries(self, step: int, rank: int) -> BatchPlan:
        first = (step - step % self.accumulation) * self.world_size
        return self._entries(first, first + self.accumulation * self.world_size, step, rank)

    def _entries(self, first: int, stop: int, step: int, rank: int) -> BatchPlan:
        """Consecutive batches as one."""
        layout, pieces, strategy = self._layout, self._pieces, self.strategy
        where = slice(layout.first_entry(first), layout.first_entry(stop))
        chosen = layout.groups.entries[where].astype(np.int64)

        def column(values: Array | None, dtype: type) -> Array:
            return np.zeros(len(chosen), dtype) if values is None else values[chosen].astype(dtype)

        indices = chosen if pieces.samples is None else column(pieces.samples, np.int64)
        lengths = pieces.lengths.take(chosen, axis=0).astype(np.int64)
        sizes = lengths.copy() if pieces.lengths is self._sizes else self._sizes.take(indices, axis=0).astype(np.int64)
        starts = row_offsets = None
        if isinstance(strategy, Packed):
            lengths, sizes, starts = lengths[:, 0], sizes[:, 0], column(pieces.starts, np.int64)
            row_offsets = layout.row_offsets(first, stop, strategy)
            shape: tuple[int, ...] = (len(row_offsets) - 1, strategy.capacity)
        else:
            shape = layout.shape(first, stop)
        return BatchPlan(
            indices=indices,
            copies=column(pieces.copies, np.int64),
            filler=np.zeros(len(chosen), bool) if layout.filler is None else layout.filler[where].copy(),
            truncated=column(pieces.truncated, bool),
            shape=shape,
            lengths=lengths,
            sizes=sizes,
            strategy=strategy,
            starts=starts,
            row_offsets=row_offsets,
            seed=self.seed,
            epoch=self.epoch,
            step=step,
            rank=rank,
            world_size=self.world_size,
            _plan=self,
        )
