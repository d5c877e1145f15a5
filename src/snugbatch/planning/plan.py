"""The plan of an epoch."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from snugbatch.core.caches import DropsCaches
from snugbatch.core.checks import position, whole_number
from snugbatch.core.ragged import offsets_of, ranges
from snugbatch.core.types import Array
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.entries import Entries, LazyBatchPlan
from snugbatch.planning.layout import Layout
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.shapes import pinned
from snugbatch.planning.stats import Stats, measure
from snugbatch.planning.strategies import Strategy

# A NumPy call costs more than the entries of a batch do, so `batches` looks up those of many steps at once.
_STEPS_AT_ONCE = 32
# A large update is counted in runs that stay in the processor's cache.
_ENTRIES_AT_ONCE = 1 << 15
# Workers that collate ahead are at several updates at once.
_UPDATES_REMEMBERED = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan(DropsCaches):
    """Every batch of one epoch, on every rank. `snugbatch.plan` makes it, and `len` is the steps of each rank."""

    strategy: Strategy
    world_size: int
    accumulation: int
    seed: int
    epoch: int
    shuffle: bool
    skipped: Array
    """The samples that are left out for being too short or too long."""

    _version: int
    _stretch: int
    _sizes: Array
    _groups: Array | None
    _sample_shapes: Array | None
    _pieces: Pieces
    _layout: Layout

    def __len__(self) -> int:
        return len(self._layout) // self.world_size

    def __repr__(self) -> str:
        return f"<Plan of {len(self):,} steps on {self.world_size:,} ranks, epoch {self.epoch}, {self.strategy}>"

    def batch(self, step: int, rank: int = 0) -> BatchPlan:
        """What that rank gets at that step. The time it takes does not depend on the size of the plan."""
        step, rank = position("step", step, len(self)), self._checked_rank(rank)
        number = step * self.world_size + rank
        return BatchPlan(
            **self._entries_of(number, number + 1).columns(), **self._frame(number, number + 1, step, rank)
        )

    def batches(self, rank: int = 0, *, start: int = 0) -> Iterator[BatchPlan]:
        """What that rank gets, in order, from the step `start` on."""
        rank, steps = self._checked_rank(rank), range(whole_number("start", start, minimum=0), len(self))
        runs = (steps[first : first + _STEPS_AT_ONCE] for first in range(0, len(steps), _STEPS_AT_ONCE))
        return chain.from_iterable(self._run_of_batches(run, rank) for run in runs)

    @property
    def sizes(self) -> Array:
        """The sizes that were planned: `[n]`, or `[n, k]` if there are several columns."""
        sizes = self._sizes[:, 0] if self._sizes.shape[1] == 1 else self._sizes[:]
        sizes.flags.writeable = False
        return sizes

    @cached_property
    def stats(self) -> Stats:
        counts = {name: len(getattr(self, name)) for name in ("skipped", "truncated", "split", "repeated", "fillers")}
        ranks, resumed = (self.accumulation, self.world_size), self._stretch > 0
        return measure(self.strategy, ranks, self._sizes, self._pieces, self._layout, resumed=resumed, **counts)

    @cached_property
    def sample_shapes(self) -> Array | None:
        """Under `AspectBuckets`, the (width, height) of each sample, `[n, 2]`."""
        return None if self._sample_shapes is None else self._sample_shapes.astype(np.int64)

    @cached_property
    def pinned_strategy(self) -> Strategy:
        """Under `AspectBuckets`, a strategy that keeps each of these images in its shape, whatever else is planned."""
        if not self.strategy.resizes or self.sample_shapes is None or not len(self._sizes):
            return self.strategy
        return pinned(self.strategy, self._sizes, self.sample_shapes)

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
        entries, filler = self._layout.bins.entries, self._layout.filler
        return np.sort(self._pieces.samples_of(entries[:0] if filler is None else entries[filler])).astype(np.int64)

    def _step_areas(self) -> Array:
        """`[steps, ranks]`: the area of each batch."""
        slots, shapes = self._layout.slots_and_shapes(self.strategy)
        areas: Array = slots * self.strategy.areas(shapes)
        return areas.reshape(-1, self.world_size)

    def _checked_rank(self, rank: int) -> int:
        if not 0 <= whole_number("rank", rank, minimum=None) < self.world_size:
            raise ValueError(f"rank must be from 0 to {self.world_size - 1}, not {rank}")
        return int(rank)

    def _samples_where(self, column: Array | None) -> Array:
        marked = np.zeros(len(self._sizes), bool)
        if column is not None:
            marked[self._pieces.samples_of(np.flatnonzero(column))] = True
        return np.flatnonzero(marked)

    def _update_batches(self, step: int) -> tuple[BatchPlan, ...]:
        first = step - step % self.accumulation
        steps = range(first, first + self.accumulation)
        return tuple(self.batch(each, rank) for each in steps for rank in range(self.world_size))

    def _whole_update(self, step: int, rank: int) -> BatchPlan:
        batches = self._batches_of_update(step)
        return self._as_one(batches.start, batches.stop, step, rank)

    def _count_update(self, step: int, key: Hashable, count: Callable[[BatchPlan], int]) -> int:
        """Threads that ask at once wait for the first. A forked process has none of them, and so counts anew."""
        counted, batches = self._counted_updates, self._batches_of_update(step)
        lock, found = counted.setdefault((os.getpid(), batches.start, key), (threading.Lock(), []))
        with lock:
            if not found:
                at_once = max(_ENTRIES_AT_ONCE * len(self._layout) // len(self._layout.bins.entries), 1)
                runs = pairwise([*batches[::at_once], batches.stop])
                found.append(sum(count(self._as_one(first, stop, step, 0)) for first, stop in runs))
                for old in list(counted)[:-_UPDATES_REMEMBERED]:
                    counted.pop(old, None)
        return found[0]

    def _batches_of_update(self, step: int) -> range:
        first = (step - step % self.accumulation) * self.world_size
        return range(first, first + self.accumulation * self.world_size)

    def _as_one(self, first: int, stop: int, step: int, rank: int) -> BatchPlan:
        return LazyBatchPlan.of(self._entries_of(first, stop), self._frame(first, stop, step, rank))

    @cached_property
    def _counted_updates(self) -> dict[Hashable, tuple[Any, list[int]]]:
        return {}

    def _entries_of(self, first: int, stop: int) -> Entries:
        """Those of consecutive batches of the layout."""
        return self._entries(slice(self._layout.first_entry(first), self._layout.first_entry(stop)))

    def _run_of_batches(self, steps: range, rank: int) -> list[BatchPlan]:
        numbers = np.array(steps) * self.world_size + rank
        firsts, stops = self._layout.first_entry(numbers), self._layout.first_entry(numbers + 1)
        columns, bounds = self._entries(ranges(firsts, stops - firsts)).columns(), offsets_of(stops - firsts).tolist()
        return [
            BatchPlan(
                **{name: column[start:end] for name, column in columns.items()},
                **self._frame(number, number + 1, step, rank),
            )
            for step, number, (start, end) in zip(steps, numbers.tolist(), pairwise(bounds), strict=True)
        ]

    def _entries(self, where: slice | Array) -> Entries:
        return Entries(self._layout, self._pieces, self._sizes, where, self.strategy)

    def _frame(self, first: int, stop: int, step: int, rank: int) -> dict[str, Any]:
        """The fields, other than its entries, of a batch plan for consecutive batches of the layout."""
        if (strategy := self.strategy).packs:
            row_offsets = self._layout.row_offsets(first, stop, strategy)
            shape: tuple[int, ...] = (len(row_offsets) - 1, strategy.capacity)
        else:
            row_offsets, shape = None, self._layout.shape(first, stop)
        return {
            "shape": shape,
            "strategy": strategy,
            "row_offsets": row_offsets,
            "seed": self.seed,
            "epoch": self.epoch,
            "step": step,
            "rank": rank,
            "world_size": self.world_size,
            "_plan": self,
        }
