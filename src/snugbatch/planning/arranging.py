"""From the pieces that an epoch delivers to its batches, in order.

Pieces go into bins, the bins are shuffled, and each `world_size × accumulation` batches in a row are an update. Only
the last step, which deals an update's batches to the ranks, sees the two factors apart.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.copies import kept_apart, parted_from_twins, with_rounds
from snugbatch.planning.layout import Layout, layout_of_batches, layout_of_rows
from snugbatch.planning.levelling import balanced_order, deal
from snugbatch.planning.loads import batch_loads, cost, row_loads
from snugbatch.planning.ordering import Shuffler, in_units, sort_into_runs, sorted_again
from snugbatch.planning.packing.lots import fit_new_rows
from snugbatch.planning.packing.rows import fit_rows
from snugbatch.planning.packing.trees import shared_rows
from snugbatch.planning.padding import group_equal, group_similar
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded, Strategy
from snugbatch.planning.unsorted import as_they_come


def arrange(
    pieces: Pieces, groups: Array | None, strategy: Strategy, world_size: int, accumulation: int, shuffler: Shuffler
) -> tuple[Pieces, Layout]:
    """The pieces, cut as the strategy needs, and their layout. `groups` has one for each piece."""
    pieces, bins = binned(with_rounds(pieces, shuffler), groups, strategy, world_size * accumulation, shuffler)
    return laid_out(pieces, bins, strategy, world_size, accumulation, shuffler)


def binned(
    pieces: Pieces,
    groups: Array | None,
    strategy: Strategy,
    per_update: int,
    shuffler: Shuffler,
    *,
    recurring: bool = True,
) -> tuple[Pieces, Bins]:
    """The pieces, cut as the strategy needs, in rows or padded batches. If `recurring`, they get new row-mates."""
    if strategy.packs:
        return _packed_rows(pieces, strategy, shuffler, fit_new_rows if recurring else fit_rows)
    return pieces, _padded_batches(pieces, groups, strategy, per_update, shuffler)


def laid_out(
    pieces: Pieces, bins: Bins, strategy: Strategy, world_size: int, accumulation: int, shuffler: Shuffler
) -> tuple[Pieces, Layout]:
    """The bins as updates, each dealt to the ranks. Where that splits a row, its second half shares less."""
    per_update = world_size * accumulation
    if strategy.packs:
        layout = _packed_updates(pieces, bins, strategy, per_update, shuffler)
    else:
        layout = _padded_updates(pieces, bins, strategy, per_update, shuffler)
    if world_size > 1 and accumulation > 1 and (shuffler.shuffle or strategy.balance):
        costs = cost(batch_loads(layout, pieces.computed(), strategy))
        hands = np.arange(0, len(layout) + 1, accumulation, dtype=np.int32)
        by_rank = deal(costs, hands, world_size, shuffler, "ranks").reshape(-1, world_size, accumulation)
        layout = layout.with_batches(by_rank.transpose(0, 2, 1).ravel())
    if pieces.shared is not None:
        pieces.shared[layout.bins.entries[layout.bins.offsets[:-1]]] = 0
    return pieces, layout


def _packed_rows(pieces: Pieces, strategy: Packed, shuffler: Shuffler, fit: Callable[..., Bins]) -> tuple[Pieces, Bins]:
    longest = int(strategy.length_limits(1)[0])
    if strategy.method == "concat":
        order = _by_round(shuffler.permutation("concat", len(pieces)), pieces.rounds)
        pieces, offsets = pieces.cut(order, longest=longest, every=strategy.capacity, step=strategy.multiple_of)
        return pieces, Bins(np.arange(len(pieces), dtype=np.int32), offsets)
    pieces = pieces.no_longer_than(longest)
    if not strategy.sort:
        order = _by_round(shuffler.permutation("unsorted", len(pieces)), pieces.rounds_at(longest))
        return pieces, as_they_come(pieces, order, None, strategy)
    if pieces.prefixes is None:
        return pieces, _fitted_rows(pieces, pieces.rounds_at(longest), strategy, shuffler, fit)
    apart = None
    if pieces.rounds is not None:
        apart = kept_apart(pieces, pieces.rounds, None, pieces.tree_sizes() / strategy.capacity)
    rows, shared = shared_rows(pieces, apart, strategy.capacity, shuffler)
    return replace(pieces, shared=shared), rows


def _packed_updates(pieces: Pieces, rows: Bins, strategy: Packed, per_update: int, shuffler: Shuffler) -> Layout:
    order = _shuffled(rows, pieces.rounds_at(int(strategy.length_limits(1)[0])), shuffler, "rows")
    if strategy.balance and per_update > 1:
        loads = row_loads(rows, pieces.computed())
        order = balanced_order(order, loads, per_update * strategy.rows, shuffler, padded=False)
    rows = rows.take(order)
    del order  # A plan's memory peaks next.
    layout = layout_of_rows(rows, strategy, per_update)
    if strategy.rows > 1 and per_update > 1 and (shuffler.shuffle or strategy.balance):
        assert layout.batch_rows is not None
        costs = cost(row_loads(layout.bins, pieces.computed()))
        layout = layout.with_rows(deal(costs, layout.batch_rows, per_update, shuffler, "batches"))
    return layout


def _padded_batches(
    pieces: Pieces, groups: Array | None, strategy: Padded | AspectBuckets, per_update: int, shuffler: Shuffler
) -> Bins:
    if strategy.pads and not strategy.sort:
        order = _by_round(shuffler.permutation("unsorted", len(pieces)), pieces.rounds)
        return as_they_come(pieces, order, groups, strategy)
    if strategy.pads and not strategy.same_size:
        apart = groups
        if pieces.rounds is not None:
            apart = kept_apart(
                pieces, pieces.rounds, groups, 1 / strategy.most_samples(strategy.padded(pieces.lengths))
            )
        batches = group_similar(pieces.lengths, apart, strategy, per_update, shuffler)
    else:
        batches = group_equal(pieces.lengths, groups, strategy, shuffler, pieces.rounds)
    return batches if pieces.rounds is None else parted_from_twins(batches, pieces, groups)


def _padded_updates(
    pieces: Pieces, batches: Bins, strategy: Padded | AspectBuckets, per_update: int, shuffler: Shuffler
) -> Layout:
    layout = layout_of_batches(batches, pieces.lengths, strategy, per_update)
    order = _shuffled(layout.bins, pieces.rounds, shuffler, "batches")
    if strategy.balance and per_update > 1:
        loads = batch_loads(layout, pieces.lengths, strategy)
        order = balanced_order(order, loads, per_update, shuffler, padded=True)
    return layout.with_batches(order)


def _fitted_rows(
    pieces: Pieces, rounds: Array | None, strategy: Packed, shuffler: Shuffler, fit: Callable[..., Bins]
) -> Bins:
    unit = strategy.multiple_of
    lengths, capacity = in_units(pieces.tokens(unit)[:, 0], unit), strategy.capacity // unit
    if rounds is None:
        return fit(lengths, capacity, shuffler, "ties")
    order, runs = sort_into_runs(kept_apart(pieces, rounds, None, lengths / capacity))
    parts = []
    for number, members in enumerate(np.split(order, runs[1:-1])):
        rows = fit(lengths[members], capacity, shuffler, f"round {number}")
        parts.append(Bins(members[rows.entries], rows.offsets))
    return Bins.joined(parts)


def _shuffled(bins: Bins, rounds: Array | None, shuffler: Shuffler, purpose: str) -> Array:
    """The bins in random order, each within the round of its first piece."""
    order = shuffler.permutation(purpose, len(bins))
    return order if rounds is None else _by_round(order, rounds[bins.entries[bins.offsets[:-1]]])


def _by_round(order: Array, rounds: Array | None) -> Array:
    return order if rounds is None else sorted_again(order, rounds[order])
