"""Best fit decreasing: from the longest down, each sample goes into the fullest row that has room for it."""

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.types import Array
from snugbatch.planning.packing.placements import Histogram, Packing, collect, place


def best_fit(histogram: Histogram) -> Packing:
    # Rows that are filled alike stay together as one block. Each bar adds at most three blocks.
    blocks = min(3 * len(histogram.lengths), int(histogram.counts.sum())) + 2
    first_rows, heights, rooms, stack, heap = np.empty((5, blocks), np.int64)
    lengths, counts, capacity = histogram.lengths, histogram.counts, histogram.capacity
    return collect(
        histogram,
        lambda placements: _best_fit(lengths, counts, capacity, first_rows, heights, rooms, stack, heap, placements),
    )


@kernel
def _best_fit(
    lengths: Array,
    counts: Array,
    capacity: int,
    first_rows: Array,
    heights: Array,
    rooms: Array,
    stack: Array,
    heap: Array,
    placements: Array,
) -> tuple[int, int]:
    """Blocks with room for the current length are on a stack, the fullest on top. The others wait in a heap.

    Lengths only fall, so a block that leaves the heap has less room than any on the stack.
    """
    rows = made = blocks = stacked = waiting = 0
    for bar in range(len(lengths) - 1, 0, -1):
        length, left = lengths[bar], counts[bar]
        while waiting and rooms[heap[0]] >= length:
            stack[stacked] = heap[0]
            stacked, waiting, hole = stacked + 1, waiting - 1, 0
            while 2 * hole + 1 < waiting:
                child = 2 * hole + 1
                if child + 1 < waiting and rooms[heap[child + 1]] > rooms[heap[child]]:
                    child += 1
                if rooms[heap[child]] <= rooms[heap[waiting]]:
                    break
                heap[hole], hole = heap[child], child
            heap[hole] = heap[waiting]

        while left:
            if not stacked:
                first_rows[blocks], heights[blocks], rooms[blocks] = rows, -(-left // (capacity // length)), capacity
                stack[0], stacked, rows, blocks = blocks, 1, rows + heights[blocks], blocks + 1
            block = stack[stacked - 1]
            each = min(rooms[block] // length, left)
            height = min(heights[block], left // each)
            if height == heights[block]:
                stacked -= 1
            else:
                first_rows[blocks], heights[blocks], rooms[blocks] = first_rows[block], height, rooms[block]
                first_rows[block] += height
                heights[block] -= height
                block, blocks = blocks, blocks + 1
            made = place(placements, made, first_rows[block], height, bar, each)
            left -= height * each
            rooms[block] -= each * length

            if rooms[block] >= length:
                stack[stacked] = block
                stacked += 1
            elif rooms[block] >= lengths[1]:
                hole, waiting = waiting, waiting + 1
                while hole and rooms[heap[(hole - 1) >> 1]] < rooms[block]:
                    heap[hole], hole = heap[(hole - 1) >> 1], (hole - 1) >> 1
                heap[hole] = block
    return rows, made
