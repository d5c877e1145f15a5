"""Which batch of a plan delivers what. Batches are numbered through the ranks, and then through the steps."""

import numpy as np

from snugbatch.core.types import Array
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan


def deliveries(plan: Plan) -> tuple[Array, Array]:
    """The piece and the batch of each entry that is no filler."""
    layout = plan._layout
    bounds = layout.first_entry(np.arange(len(layout) + 1))
    real = slice(None) if layout.filler is None else ~layout.filler
    return layout.bins.entries[real], np.repeat(np.arange(len(layout)), np.diff(bounds))[real]


def batch_at(plan: Plan, number: int) -> BatchPlan:
    return plan.batch(*divmod(number, plan.world_size))


def entries_of(plan: Plan, samples: Array) -> dict[int, BatchPlan]:
    """For each of these samples that is delivered, a batch plan of its first entry alone."""
    pieces, batches = deliveries(plan)
    owners, found = plan._pieces.samples_of(pieces), {}
    for sample in samples.tolist():
        if len(own := batches[owners == sample]):
            batch = batch_at(plan, int(own[0]))
            found[sample] = batch.take(np.flatnonzero((batch.indices == sample) & ~batch.filler)[:1])
    return found


def alone(plan: Plan) -> Array:
    """The image of each batch that holds no other, though its bucket could."""
    if not plan.strategy.resizes or plan.strategy.batch_size == 1:
        return np.empty(0, np.int64)
    pieces, batches = deliveries(plan)
    return plan._pieces.samples_of(pieces[np.bincount(batches)[batches] == 1])


def emptiest_batch(plan: Plan) -> int | None:
    """The batch that wastes the largest share on padding and fillers, if any wastes some."""
    pieces, batches = deliveries(plan)
    areas = plan._step_areas().ravel()
    wasted = areas - np.bincount(batches, plan.strategy.areas(plan._pieces.lengths[pieces]), len(areas))
    return int(np.argmax(wasted / np.maximum(areas, 1))) if wasted.any() else None
