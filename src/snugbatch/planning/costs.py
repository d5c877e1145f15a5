"""What a batch costs and how much it holds. Grouping, dealing and statistics all ask here."""

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.strategies import AspectBuckets, Padded, Strategy, column_caps

NO_CAP = 2**62


def padded_lengths(lengths: Array, strategy: Padded | AspectBuckets) -> Array:
    """The int64 lengths that these are padded to."""
    step = strategy.multiple_of if isinstance(strategy, Padded) else 1
    padded: Array = (lengths.astype(np.int64) + (step - 1)) // step * step
    return padded


def budgets(strategy: Padded, columns: int) -> Array:
    return np.array([budget or NO_CAP for budget in column_caps(strategy, "budget", columns)], np.int64)


def most_samples(shapes: Array, strategy: Padded | AspectBuckets) -> Array:
    """How many samples a batch of each shape holds. A length of 0 is charged as 1."""
    most = np.full(len(shapes), strategy.batch_size or NO_CAP, np.int64)
    if isinstance(strategy, Padded):
        for budget, lengths in zip(budgets(strategy, shapes.shape[1]), shapes.T, strict=True):
            if budget != NO_CAP:
                np.minimum(most, budget // np.maximum(lengths, 1), out=most)
    return most


def batch_costs(slots: Array, shapes: Array, strategy: Strategy) -> Array:
    """The area of batches with so many samples or rows of these shapes: pixels, or cells over all the columns."""
    each = shapes[:, 0] * shapes[:, 1] if isinstance(strategy, AspectBuckets) else shapes.sum(axis=1)
    costs: Array = slots * each.astype(np.float64)
    return costs
