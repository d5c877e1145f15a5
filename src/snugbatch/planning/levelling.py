"""Keeps ranks from waiting for each other: by dealing an update out well, and on request by making it of like costs."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.loads import cost
from snugbatch.planning.ordering import Shuffler

# `balance` sorts stretches of at least so many updates, and of under twice as many. Waiting falls with their length.
_UPDATES_SORTED = 128
# A padded batch with at least this share of the largest area counts as full.
_FULL = 0.8


def balanced_order(order: Array, loads: Array, per_update: int, shuffler: Shuffler, *, padded: bool) -> Array:
    """`order` changed so that each `per_update` in a row cost alike. What is left over at the end costs least.

    Full padded batches go by their length first, which keeps them level however much attention weighs in a model.
    """
    costs = keys = cost(loads)
    if padded:
        areas, squares = loads.T
        keys = np.where(areas >= _FULL * areas.max(), costs.max() + squares / np.maximum(areas, 1), costs)
    updates = len(order) // per_update
    stretches = max(updates // _UPDATES_SORTED, 1)
    bounds = (np.arange(stretches + 1) * updates // stretches).astype(np.int32)
    parts = np.split(order, bounds[1:-1].astype(np.int64) * per_update)
    order = np.concatenate([part[np.argsort(-keys[part], kind="stable")] for part in parts])
    if padded:
        pairs = np.concatenate([np.arange(len(part)) % (2 * per_update) == 0 for part in parts]).cumsum()
        order = order[np.lexsort((-costs[order], pairs))]

    shuffler.shuffle_runs("within updates", order, np.arange(0, len(order) + 1, per_update).astype(np.int32))
    places, whole = np.arange(updates, dtype=np.int32), order[: updates * per_update].reshape(updates, per_update)
    shuffler.shuffle_runs("updates", places, bounds)
    whole[:] = whole[places]
    return order


def deal(costs: Array, offsets: Array, hands: int, shuffler: Shuffler, purpose: str) -> Array:
    """An order of the cards in which the hands of each deal cost about the same.

    Hand `h` is the places `offsets[h]:offsets[h + 1]`, and each `hands` in a row share out the cards at their places.
    Costs 9, 8, 2, 1 and offsets 0, 2, 4 give two hands the cards 0, 3 and 1, 2.
    """
    bounds = offsets[::hands]
    # All deals but the last two are of one size, and sort as the rows of one array.
    size = int(bounds[1])
    regular = int(np.count_nonzero(np.diff(bounds)[:-2] == size))
    dearest_first = np.empty(len(costs), np.int32)
    by_row = np.argsort(-costs[: regular * size].reshape(regular, size), axis=1, kind="stable")
    dearest_first[: regular * size] = (by_row + bounds[:regular, None]).ravel()
    for start, stop in zip(bounds[regular:-1], bounds[regular + 1 :], strict=True):
        dearest_first[start:stop] = start + np.argsort(-costs[start:stop], kind="stable")
    order = np.empty(len(costs), np.int32)
    # Hands take their first cards in random order, or rank 0, whose loss is the one logged, would get the dearest.
    turns, order = np.arange(len(offsets) - 1, dtype=np.int32), np.empty(len(costs), np.int32)
    shuffler.shuffle_runs(purpose, turns, np.arange(0, len(offsets), hands, dtype=np.int32))
    _deal(costs, dearest_first, offsets, turns.reshape(-1, hands), np.zeros(len(turns)), offsets.copy(), order)
    return order


@kernel
def _deal(costs: Array, cards: Array, offsets: Array, heaps: Array, sums: Array, ends: Array, order: Array) -> None:
    """Each card goes to the cheapest hand that has room. A deal's hands with room are a heap, the cheapest on top."""
    hands = heaps.shape[1]
    for number in range(len(heaps)):
        waiting = hands
        for i in range(offsets[number * hands], offsets[(number + 1) * hands]):
            hand = heaps[number, 0]
            order[ends[hand]] = cards[i]
            ends[hand] += 1
            sums[hand] += costs[cards[i]]
            if ends[hand] == offsets[hand + 1]:
                waiting -= 1
                hand = heaps[number, waiting]
            hole = 0
            while 2 * hole + 1 < waiting:
                child = 2 * hole + 1
                child += child + 1 < waiting and sums[heaps[number, child + 1]] < sums[heaps[number, child]]
                if sums[hand] <= sums[heaps[number, child]]:
                    break
                heaps[number, hole], hole = heaps[number, child], child
            heaps[number, hole] = hand
