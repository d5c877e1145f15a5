"""Groups samples into padded batches: put them in order of size, then cut wherever the next would not fit."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.randomness import draw
from snugbatch.core.types import Array
from snugbatch.planning.costs import NO_CAP, budgets, most_samples, padded_lengths
from snugbatch.planning.dealing import round_up
from snugbatch.planning.groups import Groups, cut_runs
from snugbatch.planning.ordering import Chance, sort_by_columns, sort_into_runs
from snugbatch.planning.strategies import AspectBuckets, Padded
from snugbatch.planning.strips import snake_order

# Budgets are shrunk in steps of one part in so many.
_BUDGET_STEPS = 1024


def group_equal(lengths: Array, strategy: Padded | AspectBuckets, chance: Chance) -> tuple[Groups, Array]:
    """Batches of samples whose lengths are the same, and the lengths in the order of the entries."""
    order, runs = sort_by_columns(lengths)
    chance.shuffle_runs("ties", order, runs)
    distinct = lengths[order[runs[:-1]]]
    most = most_samples(padded_lengths(distinct, strategy), strategy)
    return Groups(order, cut_runs(runs, most)), np.repeat(distinct, np.diff(runs), axis=0)


def group_similar(lengths: Array, strategy: Padded, per_update: int, chance: Chance) -> tuple[Groups, Array]:
    """Batches of samples of similar lengths, and the lengths in the order of the entries."""
    # From here on, lengths and budgets count in units of multiple_of.
    unit = strategy.multiple_of
    units = lengths if unit == 1 else _in_units(lengths, unit)
    limits = budgets(strategy, lengths.shape[1])
    limits[limits != NO_CAP] //= unit
    most = strategy.batch_size or NO_CAP

    order, sorts = _order(units, limits, most, strategy.slack if chance.shuffle else 0.0, chance)
    del units
    ordered = np.take(lengths, order, axis=0)
    offsets = _cut(ordered if unit == 1 else _in_units(ordered, unit), sorts, limits, most, per_update)
    return Groups(order, offsets), ordered


def _in_units(lengths: Array, unit: int) -> Array:
    units: Array = -(-lengths // min(unit, np.iinfo(lengths.dtype).max))
    return units


def _order(units: Array, limits: Array, most: int, slack: float, chance: Chance) -> tuple[Array, Array]:
    """An order in which neighbours are alike, and the offsets in it of the sorts that must not share a batch."""
    if units.shape[1] == 1:
        order, ties = sort_into_runs(_blurred(units, slack, chance)[:, 0])
        chance.shuffle_runs("ties", order, ties)
        return order, np.array([0, len(order)], np.int32)

    # A sort is a set of empty columns: a pair without video is never padded to the length of one.
    order, sorts = sort_by_columns((units > 0).astype(np.int32))
    chance.shuffle_runs("ties", order, sorts)
    weights = np.count_nonzero(units, axis=0) / np.maximum(units.sum(axis=0, dtype=np.int64), 1)
    keys = _blurred(units, slack, chance)
    return snake_order(keys, order, sorts, weights, limits, most), sorts


def _blurred(units: Array, slack: float, chance: Chance) -> Array:
    """Each length plus a random amount, which is `slack` of the column's mean on average.

    A batch of neighbours in this order is padded to no more than its blurred lengths, so that is all that mixing costs.
    """
    if not slack:
        return units
    totals = [int(column.sum(dtype=np.int64)) / max(np.count_nonzero(column), 1) for column in units.T]
    widths = np.array([_blur_width(slack * mean) for mean in totals])
    longest = np.array([column.max() for column in units.T], np.int64)
    keys = np.empty_like(units)
    _blur(chance.key("blur"), units, widths, longest, keys)
    return keys


def _blur_width(mean: float) -> float:
    """The w for which the whole part of w × min(u, v) has this mean, where u and v are uniform in [0, 1)."""
    low, high = 1.0, 3 * mean + 2
    for _ in range(30):
        width = (low + high) / 2
        top = int(width)
        reached = top - top * (top + 1) / width + top * (top + 1) * (2 * top + 1) / (6 * width * width)
        low, high = (width, high) if reached <= mean else (low, width)
    return low


def _cut(ordered: Array, sorts: Array, limits: Array, most: int, per_update: int) -> Array:
    """Offsets of the batches. Budgets shrink until the count divides among the ranks, which beats splitting batches."""
    longest = np.empty(len(limits), np.int64)

    def cut(share: int, offsets: Array) -> int:
        shrunk = np.array([limit if limit == NO_CAP else limit * share // _BUDGET_STEPS for limit in limits.tolist()])
        return _cut_greedily(ordered, sorts, shrunk, most, longest, offsets)

    count_only = np.empty(0, np.int32)
    share, batches = _BUDGET_STEPS, cut(_BUDGET_STEPS, count_only)
    wanted = round_up(batches, per_update)
    if batches < wanted < _BUDGET_STEPS * per_update and (limits != NO_CAP).any():
        too_small = 0
        while share - too_small > 1:
            middle = (share + too_small) // 2
            if (found := cut(middle, count_only)) <= wanted:
                share, batches = middle, found
            else:
                too_small = middle
    offsets = np.zeros(batches + 1, np.int32)
    cut(share, offsets)
    return offsets


@kernel
def _blur(key: np.uint64, units: Array, widths: Array, longest: Array, keys: Array) -> None:
    for column in range(units.shape[1]):
        scale = widths[column] * 2.0**-32
        for i in range(len(units)):
            bits = draw(key, i, column)
            # The smaller of two draws: for the same mean, a falling density mixes better than a flat one.
            smaller = min(np.int64(bits >> np.uint64(32)), np.int64(bits & np.uint64(0xFFFFFFFF)))
            length = units[i, column]
            keys[i, column] = min(length + int(smaller * scale), longest[column]) if length else 0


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
                    length = max(np.int64(ordered[end, column]), 1)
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
