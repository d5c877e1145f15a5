"""An epoch's bins as whole updates: equal step counts, and no empty batch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugbatch.core.ragged import ranges
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.checks import check_entry_count
from snugbatch.planning.ordering import offsets32
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded, Strategy


@dataclass(frozen=True, eq=False)
class Layout:
    """An epoch in the order of delivery. Batch `step * world_size + rank` is a slice of it, and so is an update."""

    bins: Bins
    filler: Array | None = None
    """One flag an entry; None if there is no filler."""
    batch_rows: Array | None = None
    """Packed: batch `b` is the bins `batch_rows[b]:batch_rows[b + 1]`. Otherwise a bin is a batch."""
    shapes: Array | None = None
    """Unless Packed: `[batches, k]`."""

    def __len__(self) -> int:
        return len(self.bins) if self.batch_rows is None else len(self.batch_rows) - 1

    def with_batches(self, order: Array) -> "Layout":
        """The same batches in another order."""
        if self.batch_rows is None:
            assert self.shapes is not None
            return replace(self.with_rows(order), shapes=self.shapes[order])
        counts = np.diff(self.batch_rows)[order]
        return replace(self.with_rows(ranges(self.batch_rows[order], counts)), batch_rows=offsets32(counts))

    def with_rows(self, order: Array) -> "Layout":
        """The bins in another order, with as many in each batch as before."""
        if self.filler is None:
            return replace(self, bins=self.bins.take(order))
        filler = Bins(self.filler.astype(np.int32), self.bins.offsets).take(order).entries.astype(bool)
        return replace(self, bins=self.bins.take(order), filler=filler)

    def first_entry(self, batch: int | Array) -> Any:
        """Where a batch starts among the entries, or where each of many does."""
        return self.bins.offsets[batch if self.batch_rows is None else self.batch_rows[batch]]

    def row_offsets(self, first: int, stop: int, strategy: Packed) -> Array:
        """Where the rows of consecutive batches start among their entries. Empty rows come last."""
        assert self.batch_rows is not None
        offsets = self.bins.offsets[self.batch_rows.item(first) : self.batch_rows.item(stop) + 1].astype(np.int64)
        offsets -= offsets[0]
        missing = (stop - first) * strategy.rows + 1 - len(offsets) if strategy.tail == "fill" else 0
        return np.append(offsets, np.full(missing, offsets[-1])) if missing else offsets

    def slots_and_shapes(self, strategy: Strategy) -> tuple[Array, Array]:
        """For each batch, how many rows or samples it has, and the shape of one of them."""
        if not strategy.packs:
            assert self.shapes is not None
            return self.bins.counts, self.shapes
        assert self.batch_rows is not None
        rows = np.diff(self.batch_rows) if strategy.tail == "short" else np.full(len(self), strategy.rows)
        return rows, np.full((len(rows), 1), strategy.capacity)

    def shape(self, first: int, stop: int) -> tuple[int, ...]:
        """The shape that holds each of these batches."""
        assert self.shapes is not None
        return tuple((self.shapes[first] if stop == first + 1 else self.shapes[first:stop].max(axis=0)).tolist())


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def layout_of_rows(rows: Bins, strategy: Packed, per_update: int) -> Layout:
    """Batches of consecutive rows. All are full but those of the last update, or of the last two."""
    batches = round_up(-(-len(rows) // strategy.rows), per_update)
    check_entry_count(batches)
    rows, filler = rows.split_to(batches, from_the_end=True), None
    if len(rows) < batches:
        starts, counts = _with_empty_bins(rows, batches)
        rows, filler = _with_fillers(rows, starts, counts, np.maximum(counts, 1))
    if len(rows) == batches:
        return Layout(rows, filler, batch_rows=np.arange(batches + 1, dtype=np.int32))

    # The last update takes the rows left over. Where those are under one a batch, it shares with the one before.
    last = per_update if len(rows) - (batches - per_update) * strategy.rows >= per_update else 2 * per_update
    each, extra = divmod(len(rows) - (batches - last) * strategy.rows, last)
    counts = np.repeat([strategy.rows, each + 1, each], [batches - last, extra, last - extra])
    return Layout(rows, filler, batch_rows=offsets32(counts))


def layout_of_batches(batches: Bins, lengths: Array, strategy: Padded | AspectBuckets, per_update: int) -> Layout:
    """The batches in their order, the largest halved until they make whole updates. `lengths` has a row a piece."""
    wanted = round_up(len(batches), per_update)
    check_entry_count(wanted)
    batches = batches.split_to(wanted, from_the_end=False)
    shapes = strategy.padded(batches.longest(lengths))
    if len(batches) == wanted and strategy.tail == "short":
        return Layout(batches, shapes=shapes)
    starts, counts = _with_empty_bins(batches, wanted)
    if len(batches) < wanted:
        shapes = shapes[starts]  # Each batch has one entry.
    slots = strategy.most_samples(shapes) if strategy.tail == "fill" else np.maximum(counts, 1)
    return Layout(*_with_fillers(batches, starts, counts, slots), shapes=shapes)


def _with_empty_bins(bins: Bins, wanted: int) -> tuple[Array, Array]:
    """Starts and counts of `wanted` bins. Those that are added have no entry, and start at one to repeat."""
    missing = wanted - len(bins)
    starts = np.append(bins.offsets[:-1], np.arange(missing, dtype=np.int32) % len(bins.entries))
    return starts, np.append(bins.counts, np.zeros(missing, np.int32))


def _with_fillers(bins: Bins, starts: Array, counts: Array, slots: Array) -> tuple[Bins, Array | None]:
    """The bins with their spare slots taken by their own entries again, and which entries those are."""
    filled = bins.resized(starts, counts, slots)
    if len(filled.entries) == len(bins.entries):
        return filled, None
    stretches = np.column_stack([counts, slots - counts]).ravel()
    return filled, np.repeat(np.tile([False, True], len(counts)), stretches)
