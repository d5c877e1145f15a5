"""Slow, plain versions of how shapes are chosen."""

from fractions import Fraction
from itertools import combinations, pairwise

from snugbatch.planning import shapes as weights


def nearest_shape(size, shapes):
    return min(shapes, key=lambda shape: abs(Fraction(*shape) - Fraction(*size)))


def crop(size, shape):
    ratios = sorted([Fraction(*size), Fraction(*shape)])
    return float(1 - ratios[0] / ratios[1])


def bucket_cost(sizes, shape, strategy):
    unused_area = 1 - shape[0] * shape[1] / strategy.resolution**2
    return (
        sum(crop(size, shape) + weights._UNUSED_AREA_COST * unused_area for size in sizes)
        + weights._EMPTY_SLOT_COST * (-len(sizes) % strategy.batch_size)
        + weights._SHAPE_COST
    )


def least_cost(sizes, candidates, strategy):
    """Over every way to cut the images, in order of ratio, into buckets. No crop is too large."""
    ordered = sorted(sizes, key=lambda size: Fraction(*size))
    places = [i for i in range(1, len(ordered)) if Fraction(*ordered[i - 1]) != Fraction(*ordered[i])]
    best = {
        (start, stop): min(bucket_cost(ordered[start:stop], shape, strategy) for shape in candidates)
        for start, stop in combinations([0, *places, len(ordered)], 2)
    }
    return min(
        sum(best[run] for run in pairwise([0, *cuts, len(ordered)]))
        for number in range(len(places) + 1)
        for cuts in combinations(places, number)
    )
