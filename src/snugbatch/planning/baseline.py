"""What plain random batches would waste, to set a plan's figures against."""

import numpy as np

from snugbatch.planning.bins import Bins
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.plan import Plan


def random_batch_fill(plan: Plan) -> float:
    """The fill of the same samples in as many batches, drawn at random and each padded to its longest.

    Under `AspectBuckets`, each batch is padded to its widest and its tallest image.
    """
    pieces = plan._pieces
    if not len(pieces):
        return 1.0
    order = Shuffler(plan.seed, plan.epoch, shuffle=True).permutation("baseline", len(pieces))
    batches = min(len(plan) * plan.world_size, len(pieces))
    offsets = np.arange(batches + 1) * len(pieces) // batches
    area = float((np.diff(offsets) * plan.strategy.areas(Bins(order, offsets).longest(pieces.lengths))).sum())
    area *= plan.strategy.sides if plan.strategy.packs else 1
    return plan.stats.tokens / area if area else 1.0
