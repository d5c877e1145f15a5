"""Plans a given number of full updates from the head of a queue of pieces, where an epoch plans all that it has."""

from dataclasses import dataclass

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.arranging import binned, laid_out
from snugbatch.planning.bins import Bins
from snugbatch.planning.checks import checked_groups
from snugbatch.planning.loads import row_loads
from snugbatch.planning.ordering import Shuffler, in_units
from snugbatch.planning.packing.trees import depth_first
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.plan import Plan
from snugbatch.planning.planner import PLANNER_VERSION
from snugbatch.planning.strategies import Packed, Padded

_MOST_TRIES = 8


@dataclass(frozen=True, eq=False)
class Queue:
    """`pieces`, which fit the strategy, are taken in `order`. Those after `bin_shares` are by sample."""

    pieces: Pieces
    order: Array
    bin_shares: Array
    sizes: Array
    groups: Array | None
    #: Left over before, and so not again if that can be helped.
    overdue: Array
    #: Whether much the same samples will be planned together again.
    recurring: bool


def bins_a_batch(strategy: Packed | Padded) -> int:
    return strategy.rows if strategy.packs else 1


def bin_shares(pieces: Pieces, strategy: Packed | Padded) -> Array:
    """What each piece takes up of a row, or of a padded batch. No choice of pieces takes less than its sum."""
    if not strategy.packs:
        return 1 / strategy.most_samples(strategy.padded(pieces.lengths))
    unit = strategy.multiple_of
    room = in_units(pieces.tokens(unit)[:, 0], unit)
    if strategy.share and len(pieces):  # Each node of the trees is charged to one piece.
        order, common = depth_first(pieces, None, Shuffler(0, 0, shuffle=False))
        room = pieces.tree_sizes()
        room[order] -= common
    shares: Array = room / (strategy.capacity // unit)
    return shares


def plan_updates(
    queue: Queue,
    strategy: Packed | Padded,
    updates: int,
    shuffler: Shuffler,
    *,
    spare: float,
    world_size: int,
    accumulation: int,
) -> tuple[Plan, Array]:
    """The plan, and which of the pieces were taken for it. The queue's `bin_shares` must cover the updates.

    Pieces that take up the bins in theory fill somewhat more of them, and the emptiest are left over. If those would
    make more than `spare` updates, fewer pieces are taken. The plan's own pieces are all that were taken.
    """
    bins_an_update = world_size * accumulation * bins_a_batch(strategy)
    wanted, most_spare = updates * bins_an_update, max(int(spare * bins_an_update), 1)
    groups = None if queue.groups is None else checked_groups(queue.groups, len(queue.sizes), strategy)
    filled = np.cumsum(queue.bin_shares[queue.order])

    def attempt(count: int) -> tuple[Array, Pieces, Bins]:
        taken = np.bincount(queue.order[:count], minlength=len(queue.pieces)) > 0
        pieces = queue.pieces.take(np.flatnonzero(taken))
        pieces = pieces.joined() if strategy.packs and strategy.method == "concat" else pieces
        of_pieces = None if groups is None else groups[pieces.samples]
        return taken, *binned(pieces, of_pieces, strategy, 1, shuffler, recurring=queue.recurring)

    too_few, enough = 0, min(int(filled.searchsorted(wanted - 1e-6)) + 1, len(filled))
    taken, pieces, bins = attempt(count := enough)
    found = len(bins)
    for _ in range(_MOST_TRIES):
        if len(bins) - wanted <= most_spare or enough - too_few < 2:
            break
        aimed = int(filled.searchsorted(filled[count - 1] * (wanted + most_spare / 2) / found)) + 1
        count = aimed if too_few < aimed < enough else (too_few + enough) // 2
        if (found := len((tried := attempt(count))[2])) < wanted:
            too_few = count
        else:
            enough, (taken, pieces, bins) = count, tried

    # Bins come in order of their lengths, so ties are broken at random, or the same lengths would always wait.
    ranked = np.lexsort((shuffler.permutation("left over", len(bins)), -_claims(bins, pieces, queue, strategy)))
    pieces, layout = laid_out(pieces, bins.take(np.sort(ranked[:wanted])), strategy, world_size, accumulation, shuffler)
    plan = Plan(
        strategy=strategy,
        world_size=world_size,
        accumulation=accumulation,
        seed=shuffler.seed,
        epoch=shuffler.epoch,
        shuffle=True,
        skipped=np.empty(0, np.int64),
        _version=PLANNER_VERSION,
        _stretch=0,
        _sizes=queue.sizes,
        _groups=groups,
        _sample_shapes=None,
        _pieces=pieces,
        _layout=layout,
    )
    return plan, taken


def _claims(bins: Bins, pieces: Pieces, queue: Queue, strategy: Packed | Padded) -> Array:
    """Each bin's claim to be delivered: how full it is; or above that, how early in the queue an overdue piece is."""
    if strategy.packs:
        fill = row_loads(bins, pieces.computed())[:, 0] / strategy.capacity
    else:
        fill = bins.counts / strategy.most_samples(strategy.padded(bins.longest(pieces.lengths)))
    urgency = np.zeros(len(queue.sizes))
    np.maximum.at(urgency, queue.pieces.samples_of(queue.order), np.arange(len(queue.order), 0, -1.0) + 1)
    most_urgent = np.maximum.reduceat((urgency * queue.overdue)[pieces.samples_of(bins.entries)], bins.offsets[:-1])
    claims: Array = np.maximum(fill, most_urgent)
    return claims
