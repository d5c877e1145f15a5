"""Bins samples into padded batches: put them in order of size, then cut wherever the next would not fit."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.randomness import draw
from snugbatch.core.types import Array
from snugbatch.planning.bins import Bins, cut_runs
from snugbatch.planning.layout import round_up
from snugbatch.planning.ordering import Shuffler, in_units, run_offsets, sort_by_columns
from snugbatch.planning.strategies import NO_CAP, AspectBuckets, Padded
from snugbatch.planning.strips import snake_order
from snugbatch.planning.tightening import tightened

# Shrunk budgets are counted in parts of the whole, and found to within one in _PRECISION.
_WHOLE_BUDGET = 2**30
_PRECISION = 1024
# Blurring one column also widens the strips of the others, which takes the rest of the slack.
_SHARE_BLURRED = 0.85
_LOW_BITS = 2**21 - 1


def group_equal(
    lengths: Array,
    groups: Array | None,
    strategy: Padded | AspectBuckets,
    shuffler: Shuffler,
    rounds: Array | None = None,
) -> Bins:
    """Batches of samples of the same lengths and the same group, filled round after round."""
    order, runs = sort_by_columns(_after(groups, lengths))
    ties = runs
    if rounds is not None:
        order, ties = sort_by_columns(_after(groups, np.column_stack([lengths, rounds])))
    shuffler.shuffle_runs("ties", order, ties)
    most = strategy.most_samples(strategy.padded(lengths[order[runs[:-1]]]))
    return Bins(order, cut_runs(runs, most))


def group_similar(lengths: Array, groups: Array | None, strategy: Padded, per_update: int, shuffler: Shuffler) -> Bins:
    """Batches of samples of similar lengths, each from one of `groups`."""
    # From here on, lengths and budgets count in units of multiple_of.
    unit = strategy.multiple_of
    units = in_units(lengths, unit)
    limits = strategy.budgets(lengths.shape[1])
    limits[limits != NO_CAP] //= unit
    most = strategy.batch_size or NO_CAP
    slack = strategy.slack if shuffler.shuffle else 0.0

    if units.shape[1] == 1:
        order, ties = sort_by_columns(_after(groups, _blurred(units, slack, shuffler)))
        shuffler.shuffle_runs("ties", order, ties)
        sorts = np.array([0, len(order)], np.int32) if groups is None else run_offsets(groups[order])
        return Bins(order, _cut(units.take(order, axis=0), sorts, limits, most, per_update))

    # A sort of sample is a group and a set of empty columns: a pair without video is never padded to the length of one.
    order, sorts = sort_by_columns(_after(groups, units > 0))
    shuffler.shuffle_runs("ties", order, sorts)
    weights = np.array([1 / max(int(column.sum(dtype=np.int64)), 1) for column in units.T])
    order = snake_order(_blurred(units, _SHARE_BLURRED * slack, shuffler), order, sorts, weights, limits, most)
    batches = Bins(order, _cut(units.take(order, axis=0), sorts, limits, most, per_update))
    return tightened(batches, units, weights, limits, most, groups)


def _after(groups: Array | None, keys: Array) -> Array:
    return keys if groups is None else np.column_stack([groups, keys])


def _blurred(units: Array, slack: float, shuffler: Shuffler) -> Array:
    """Each length plus a random amount, which is `slack` of the column's mean on average.

    A batch of neighbours in this order is padded to no more than its blurred lengths, so that is all that mixing costs.
    """
    if not slack:
        return units
    keys = np.empty_like(units)
    _blur(shuffler.key("blur"), units, slack, keys)
    return keys


def _cut(ordered: Array, sorts: Array, limits: Array, most: int, per_update: int) -> Array:
    """Offsets of batches that span no two `sorts`.

    Budgets shrink until the count divides among the ranks, which leaves them more level than splitting batches does.
    """
    longest = np.empty(len(limits), np.int64)

    def cut(share: int, offsets: Array) -> int:
        shrunk = np.array([limit if limit == NO_CAP else limit * share // _WHOLE_BUDGET for limit in limits.tolist()])
        return _cut_greedily(ordered, sorts, shrunk, most, longest, offsets)

    count_only = np.empty(0, np.int32)
    share, batches = _WHOLE_BUDGET, cut(_WHOLE_BUDGET, count_only)
    wanted = round_up(batches, per_update)
    if batches < wanted < _PRECISION * per_update and (limits != NO_CAP).any():
        too_small = 0
        while share - too_small > max(share // _PRECISION, 1):
            middle = (share + too_small) // 2
            if (found := cut(middle, count_only)) <= wanted:
                share, batches = middle, found
            else:
                too_small = middle
    offsets = np.zeros(batches + 1, np.int32)
    cut(share, offsets)
    return offsets


@kernel
def _blur(key: np.uint64, units: Array, slack: float, keys: Array) -> None:
    for column in range(units.shape[1]):
        total, present, longest = 0, 0, 0
        for i in range(len(units)):
            length = units[i, column]
            total, present, longest = total + length, present + (length > 0), max(longest, length)
        # Batches of short samples hold more, so short samples must spread twice as far to part from their mates.
        half_mean, short = total // (2 * max(present, 1)), 0
        for i in range(len(units)):
            short += 0 < units[i, column] <= half_mean
        width = 3 * slack * total / max(present + short, 1)
        for i in range(len(units)):
            bits = np.int64(draw(key, i, column) >> np.uint64(1))
            # The smaller of two draws averages a third, and mixes better than one draw. A third draw rounds it.
            share, rounding = min(bits >> 42, (bits >> 21) & _LOW_BITS), bits & _LOW_BITS
            length = units[i, column]
            blur = int((share * width * (1 + (length <= half_mean)) + rounding) / (_LOW_BITS + 1))
            keys[i, column] = min(length + blur, longest) if length else 0


@kernel
def _cut_greedily(ordered: Array, sorts: Array, limits: Array, most: int, longest: Array, offsets: Array) -> int:
    """Count the batches, and write where they end unless `offsets` is empty. A batch has at least one sample."""
    batches = 0
    for sort in range(len(sorts) - 1):
        end, stop = np.int64(sorts[sort]), sorts[sort + 1]
        while end < stop:
            start, room = end, most
            for column in range(len(limits)):
                longest[column] = 0
            while end < stop:
                for column in range(len(limits)):
                    length = max(ordered[end, column], 1)
                    if length > longest[column]:
                        longest[column] = length
                        room = min(room, limits[column] // length)
                if end > start and end - start >= room:
                    break
                end += 1
            batches += 1
            if len(offsets):
                offsets[batches] = end
    return batches
