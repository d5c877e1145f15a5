"""The shape that each image is trained at.

Shapes depend on sizes and strategy alone, and images of one ratio share a shape. Only arithmetic that IEEE 754 fixes
is used (no logarithms, no pairwise sums), so that every machine chooses alike.
"""

import math
from dataclasses import replace

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.ordering import run_offsets
from snugbatch.planning.strategies import AspectBuckets

# What the choice of shapes weighs, on a scale where cropping all of one image away costs 1.
_EMPTY_SLOT_COST = 0.25
_UNUSED_AREA_COST = 0.1
_SHAPE_COST = 0.02

# As shares of the limit. Shapes go down to the second only where the grid is too coarse to meet max_crop otherwise.
_LEAST_AREA = 0.8
_LEAST_AREA_IN_GAPS = 0.7

# These bound the work, however many images there are and however fine the grid of sides is.
_MOST_CUTS = 1024
_MOST_CANDIDATES = 512
_LONG_SIDES_TRIED = 32


def assign_shapes(sizes: Array, strategy: AspectBuckets) -> tuple[Array, Array]:
    """The shapes in use, `[s, 2]`, and each image's row among them, `[n]`. Sizes are positive (width, height)."""
    if not len(sizes):
        return np.empty((0, 2), np.int64), np.empty(0, np.int64)
    if strategy.shapes is None:
        shapes, choices = _suited_shapes(_ratios(sizes), strategy)
    else:
        shapes = np.array(strategy.shapes, np.int64)
        if strategy.ratio_bounds is None:
            choices = _nearest_shapes(sizes, shapes)
        else:
            choices = np.searchsorted(strategy.ratio_bounds, _ratios(sizes), side="right")
    used = np.bincount(choices, minlength=len(shapes)) > 0
    return shapes[used], (np.cumsum(used) - 1)[choices]


def pinned(strategy: AspectBuckets, sizes: Array, sample_shapes: Array) -> AspectBuckets:
    """The strategy with the shapes and the bounds between them that give each of these images its shape."""
    ratios, images = np.unique(_ratios(sizes), return_index=True)
    firsts = run_offsets(sample_shapes[images])[:-1]
    return replace(strategy, shapes=sample_shapes[images[firsts]].tolist(), ratio_bounds=ratios[firsts[1:]].tolist())


def crop_fractions(sizes: Array, sample_shapes: Array) -> Array:
    """The share of each image that is cut away to give it its shape's ratio."""
    image = sizes[:, 0] * sample_shapes[:, 1].astype(np.float64)
    shape = sizes[:, 1] * sample_shapes[:, 0].astype(np.float64)
    fractions: Array = np.abs(image - shape) / np.maximum(image, shape)
    return fractions


def _ratios(sizes: Array) -> Array:
    ratios: Array = np.divide(sizes[:, 0], sizes[:, 1], dtype=np.float64)
    return ratios


def _nearest_shapes(sizes: Array, shapes: Array) -> Array:
    """For each image, the shape whose width / height differs least from its own; on a tie, the earlier."""
    ratios, earliest = np.unique(_ratios(shapes), return_index=True)
    above = np.searchsorted(ratios, _ratios(sizes))
    narrower, wider = earliest[np.maximum(above - 1, 0)], earliest[np.minimum(above, len(ratios) - 1)]

    def difference(choices: Array) -> Array:
        # Times the image's height: one division of whole numbers, so a true tie is a tie in floats too.
        widths, heights = shapes[choices].T
        scaled: Array = np.abs(sizes[:, 0] * heights - sizes[:, 1] * widths) / heights
        return scaled

    first, second = np.minimum(narrower, wider), np.maximum(narrower, wider)
    return np.where(difference(first) <= difference(second), first, second)


def _suited_shapes(ratios: Array, strategy: AspectBuckets) -> tuple[Array, Array]:
    """Candidate shapes and each image's choice: the sorted ratios are cut into runs, with one shape a run."""
    ordered = np.sort(ratios)
    shapes = _candidates(strategy, ordered[0], ordered[-1])
    shape_ratios = _ratios(shapes)

    # Shape s is the nearest for the images from nearest[s] to nearest[s + 1], and may take those from first to last.
    halfway = np.sqrt(shape_ratios[:-1] * shape_ratios[1:])
    nearest = np.concatenate([[0], np.searchsorted(ordered, halfway), [len(ordered)]])
    kept = 1 - strategy.max_crop + 1e-12  # Rounding must not let an image past max_crop.
    first = np.minimum(np.searchsorted(ordered, shape_ratios * kept), nearest[:-1])
    last = np.maximum(np.searchsorted(ordered, shape_ratios / kept), nearest[1:])

    cuts = np.union1d(_spread_cuts(ordered), nearest)
    unused_area = 1 - shapes.prod(axis=1) / strategy.resolution**2
    costs = _crop_before(cuts, ordered, shape_ratios) + _UNUSED_AREA_COST * unused_area * cuts[:, None]
    starts, run_shapes = _cheapest_runs(cuts, costs, first, last, strategy.batch_size)
    return shapes, run_shapes[np.searchsorted(ordered[starts[1:]], ratios, side="right")]


def _candidates(strategy: AspectBuckets, lowest: float, highest: float) -> Array:
    """Shapes near the area limit that images of ratios from `lowest` to `highest` could use, in order of ratio."""
    cells = strategy.resolution**2 / strategy.multiple_of**2
    shapes = _fill_gaps(_grid_shapes(cells, _LEAST_AREA), _grid_shapes(cells, _LEAST_AREA_IN_GAPS), strategy.max_crop)
    shapes = _largest_of_each(shapes, _ratios(shapes)) * strategy.multiple_of
    # A shape beyond the data's ratios may be worth some crop for its larger area, but no more than that area is worth.
    reach = 1 + _UNUSED_AREA_COST
    start, stop = np.searchsorted(_ratios(shapes), [lowest / reach, highest * reach])
    shapes = shapes[max(start - 1, 0) : stop + 1]
    step = 1.001
    while len(shapes) > _MOST_CANDIDATES:
        ratios, edges = _ratios(shapes), [1.0]
        while edges[-1] < ratios[-1] / ratios[0]:
            edges.append(edges[-1] * step)
        shapes = _largest_of_each(shapes, np.searchsorted(edges, ratios / ratios[0]))
        step *= step
    return shapes


def _grid_shapes(cells: float, least_area: float) -> Array:
    """Whole (width, height) of at most `cells` in area: those near it, and those that cannot grow on either side."""
    short_sides = np.arange(1, math.isqrt(int(cells)) + 1)[:, None]
    long_sides = int(cells) // short_sides - np.arange(_LONG_SIDES_TRIED)
    short, long = (sides.ravel() for sides in np.broadcast_arrays(short_sides, long_sides))
    area = short * long
    wanted = (long >= short) & ((area >= least_area * cells) | (area + short > cells))
    wide = np.column_stack([long[wanted], short[wanted]])
    return np.concatenate([wide, wide[:, ::-1]])


def _fill_gaps(shapes: Array, spare: Array, max_crop: float) -> Array:
    """Add the spare shapes that lie between two neighbours too far apart for an image halfway to fit either."""
    ratios = np.unique(_ratios(shapes))
    gaps = np.flatnonzero(np.sqrt(ratios[:-1] / ratios[1:]) < 1 - max_crop)
    return np.concatenate([shapes, spare[np.isin(np.searchsorted(ratios, _ratios(spare)) - 1, gaps)]])


def _largest_of_each(shapes: Array, groups: Array) -> Array:
    """The largest shape of each group, in the order of the groups."""
    largest_first = np.argsort(-shapes.prod(axis=1), kind="stable")
    _, chosen = np.unique(groups[largest_first], return_index=True)
    return shapes[largest_first[chosen]]


def _spread_cuts(ordered: Array) -> Array:
    """Places where the ratio changes: all of them, or an even spread."""
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    return changes[:: len(changes) // _MOST_CUTS + 1]


def _crop_before(cuts: Array, ordered: Array, shape_ratios: Array) -> Array:
    """`[cut, shape]`: the summed crop of the images before the cut, were they all given that shape."""
    ratio_sums = np.concatenate([[0.0], np.cumsum(ordered)])
    inverse_sums = np.concatenate([[0.0], np.cumsum(1 / ordered)])
    ends = cuts[:, None]
    narrower = np.minimum(ends, np.searchsorted(ordered, shape_ratios))
    kept = ratio_sums[narrower] / shape_ratios + (inverse_sums[ends] - inverse_sums[narrower]) * shape_ratios
    crop: Array = ends - kept
    return crop


def _cheapest_runs(cuts: Array, costs: Array, first: Array, last: Array, batch_size: int) -> tuple[Array, Array]:
    """Where each run starts, and its shape, by dynamic programming.

    A run from cut i to cut j with shape s costs `costs[j, s] - costs[i, s]` plus the empty slots of its last batch.
    It must lie between `first[s]` and `last[s]`, which both rise with s.
    """
    # openings[i, s] is the least cost of all runs before cut i, less costs[i, s].
    openings = np.where(cuts[:, None] >= first, -costs, np.inf)
    lowest_shapes, shape_stops = np.searchsorted(last, cuts), np.searchsorted(first, cuts)
    earliest_cuts = np.searchsorted(cuts, first[lowest_shapes])
    last_runs = [(0, 0)]
    for end in range(1, len(cuts)):
        starts, shapes = slice(earliest_cuts[end], end), slice(lowest_shapes[end], shape_stops[end])
        empty_slots = (cuts[starts] - cuts[end]) % batch_size
        totals = openings[starts, shapes] + costs[end, shapes] + _EMPTY_SLOT_COST * empty_slots[:, None]
        start, shape = divmod(int(totals.argmin()), totals.shape[1])
        openings[end] += totals[start, shape] + _SHAPE_COST
        last_runs.append((starts.start + start, shapes.start + shape))

    runs = [last_runs[-1]]
    while runs[-1][0]:
        runs.append(last_runs[runs[-1][0]])
    run_cuts, run_shapes = np.array(runs[::-1]).T
    return cuts[run_cuts], run_shapes
