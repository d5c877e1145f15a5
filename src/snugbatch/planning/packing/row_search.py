"""Packs one row at a time: take the longest sample left, and search for the others that fill the row best.

A row that is found is repeated for as long as its lengths last. Guides, where given, say how rows should begin.
"""

from dataclasses import dataclass, field

import numpy as np

from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.planning.packing.placements import Histogram, Packing, collect, place

# The search may take so many steps for each sample that it has placed, and no more than so many for one row.
_STEPS_A_SAMPLE = 16
_STEPS_A_ROW = 2048
# A row with less than one part in so many unused is as good as full.
_FULL_ENOUGH = 2**15


@dataclass(frozen=True, eq=False)
class Guides:
    """`rows[g]` rows should have a sample for each length in `slots[g]`: the longest one left that is no longer."""

    slots: Ragged = field(default_factory=lambda: Ragged.from_rows([], np.int64))
    rows: Array = field(default_factory=lambda: np.empty(0, np.int64))


def search_rows(histogram: Histogram, guides: Guides) -> Packing:
    lengths, slots = histogram.lengths, guides.slots

    def pack(placements: Array) -> tuple[int, int]:
        counts, lower = histogram.counts.copy(), np.arange(len(lengths))
        used = np.zeros(len(lengths), np.int64)
        trial, best = np.empty((2, len(lengths) + int(slots.lengths.max(initial=0)) + 1, 2), np.int64)
        return _search_rows(
            lengths, counts, histogram.capacity, slots.values, slots.offsets, guides.rows.copy(),
            lower, used, trial, best, placements,
        )  # fmt: skip

    return collect(histogram, pack)


@subroutine
def _longest_left(lengths: Array, counts: Array, lower: Array, top: int, room: int) -> int:
    """The highest bar up to `top` that has a sample left and fits in `room`, or 0.

    `lower` leads from each bar that has run out to one below it, and is shortened on the way.
    """
    bar = top
    if lengths[top] > room:
        bar = 0
        while top - bar > 1:
            middle = (bar + top) >> 1
            if lengths[middle] <= room:
                bar = middle
            else:
                top = middle
    while bar and not counts[bar]:
        if lower[bar] == bar:
            bar -= 1  # Only the row in hand has used this bar up.
        else:
            lower[bar] = lower[lower[bar]]
            bar = lower[bar]
    return bar


@kernel
def _search_rows(
    lengths: Array,
    counts: Array,
    capacity: int,
    slots: Array,
    slot_offsets: Array,
    guided_rows: Array,
    lower: Array,
    used: Array,
    trial: Array,
    best: Array,
    placements: Array,
) -> tuple[int, int]:
    """`trial` and `best` list a row as (bar, how many). `counts` leaves out what `trial` holds."""
    rows = made = guide = 0
    highest, shortest, credit = len(lengths) - 1, 1, 64 * _STEPS_A_ROW
    while True:
        while shortest <= highest and not counts[shortest]:
            shortest += 1
        if shortest > highest:
            return rows, made
        while guide < len(guided_rows) and not guided_rows[guide]:
            guide += 1
        guided = guide < len(guided_rows)

        # The row's fixed beginning: what the guide asks for, or the longest sample.
        room, fixed = capacity, 0
        for slot in range(slot_offsets[guide], slot_offsets[guide + 1]) if guided else range(1):
            bar = _longest_left(lengths, counts, lower, highest, min(room, slots[slot]) if guided else room)
            if bar:
                trial[fixed, 0], trial[fixed, 1] = bar, 1
                counts[bar] -= 1
                room, fixed = room - lengths[bar], fixed + 1

        # Depth first and longest first, so the first row tried is that of first fit decreasing.
        depth, top, ceiling = fixed, highest, room
        best_depth, best_room, steps = 0, capacity + 1, 1 if guided else min(credit, _STEPS_A_ROW)
        while True:
            credit, steps = credit - 1, steps - 1
            bar = _longest_left(lengths, counts, lower, top, ceiling)
            if bar and room - room // lengths[shortest] * min(lengths[bar], room) < best_room:
                each = min(counts[bar], room // lengths[bar])
                trial[depth, 0], trial[depth, 1] = bar, each
                counts[bar] -= each
                room, depth, top = room - each * lengths[bar], depth + 1, bar - 1
                ceiling = room
                continue
            if room < best_room:
                best_depth, best_room = depth, room
                for i in range(depth):
                    best[i, 0], best[i, 1] = trial[i, 0], trial[i, 1]
            if depth == fixed or steps <= 0 or best_room <= capacity // _FULL_ENOUGH:
                break
            # Put one sample back. It takes at least two shorter ones to do better.
            bar = trial[depth - 1, 0]
            counts[bar] += 1
            trial[depth - 1, 1] -= 1
            room, top = room + lengths[bar], bar - 1
            ceiling = room - lengths[shortest]
            if not trial[depth - 1, 1]:
                depth -= 1
        for i in range(depth):
            counts[trial[i, 0]] += trial[i, 1]

        height = guided_rows[guide] if guided else counts[best[0, 0]]
        for i in range(best_depth):
            used[best[i, 0]] += best[i, 1]
            height = min(height, counts[best[i, 0]] // used[best[i, 0]])
        for i in range(best_depth):
            bar, each = best[i, 0], best[i, 1]
            made = place(placements, made, rows, height, bar, each)
            used[bar] = 0
            counts[bar] -= height * each
            credit += _STEPS_A_SAMPLE * height * each
            if not counts[bar]:
                lower[bar] = bar - 1
        rows += height
        if guided:
            guided_rows[guide] -= height
