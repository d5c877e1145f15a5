"""Planner 1's order of batches, frozen. It serves only to finish an epoch that a saved state began under it."""

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins
from snugbatch.planning.layout import Layout, layout_of_batches, layout_of_rows
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.packing.rows import fit_rows
from snugbatch.planning.padding import group_equal, group_similar
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.strategies import Packed, Strategy

# Batches that cost at least this share of the dearest count as full.
_FULL = 0.8
# Full batches of similar length are sorted by cost over this many steps.
_STEPS_LEVELLED = 2


def knows(strategy: Strategy) -> bool:
    """Whether the strategy does without the options that came later."""
    is_later_packing = strategy.packs and (strategy.share or strategy.multiple_of > 1)
    return strategy.sort and not (strategy.balance or is_later_packing)


def arrange(
    pieces: Pieces, groups: Array | None, strategy: Strategy, world_size: int, accumulation: int, shuffler: Shuffler
) -> tuple[Pieces, Layout]:
    per_update = world_size * accumulation
    if strategy.packs:
        pieces, rows = _rows(pieces, strategy, shuffler)
        return pieces, layout_of_rows(rows, strategy, per_update)
    if strategy.pads and not strategy.same_size:
        batches = group_similar(pieces.lengths, groups, strategy, per_update, shuffler)
    else:
        batches = group_equal(pieces.lengths, groups, strategy, shuffler)
    layout = layout_of_batches(batches, pieces.lengths, strategy, per_update)
    order = shuffler.permutation("batches", len(layout))
    if world_size > 1:
        order = _in_level_steps(order, layout, strategy, world_size)
        shuffler.shuffle_runs("ranks", order, np.arange(0, len(order) + 1, world_size, dtype=np.int32))
        order = order.reshape(-1, world_size)[shuffler.permutation("steps", len(order) // world_size)].ravel()
    return pieces, layout.with_batches(order)


def _rows(pieces: Pieces, strategy: Packed, shuffler: Shuffler) -> tuple[Pieces, Bins]:
    longest = int(strategy.length_limits(1)[0])
    if strategy.method == "concat":
        order = shuffler.permutation("concat", len(pieces))
        pieces, offsets = pieces.cut(order, longest=longest, every=strategy.capacity)
        return pieces, Bins(np.arange(len(pieces), dtype=np.int32), offsets)
    pieces = pieces.no_longer_than(longest)
    rows = fit_rows(pieces.lengths[:, 0], strategy.capacity, shuffler, "ties")
    return pieces, rows.take(shuffler.permutation("rows", len(rows)))


def _in_level_steps(order: Array, layout: Layout, strategy: Strategy, world_size: int) -> Array:
    """Reorder the batches so that each `world_size` in a row cost about the same. Full batches go by length."""
    slots, shapes = layout.slots_and_shapes(strategy)
    costs = slots * strategy.areas(shapes)
    keys = np.where(costs >= _FULL * costs.max(), costs.max() + strategy.areas(shapes), costs)
    order = order[np.argsort(-keys[order], kind="stable")]
    neighbourhoods = np.arange(len(order)) // (_STEPS_LEVELLED * world_size)
    return order[np.lexsort((-costs[order], neighbourhoods))]
