"""Each source's share of what is delivered, from the start of a run to its end."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from snugbatch.datasets.measures import delivered_counts
from snugbatch.datasets.mix import Mix
from snugbatch.planning.plan import Plan
from snugbatch.report.deliveries import deliveries

_STRETCHES = 40


@dataclass(frozen=True)
class Stretch:
    """The updates from `first` to `stop`, with a share for each source."""

    first: int
    stop: int
    shares: list[float]


def shares_over_epoch(data: object, plan: Plan) -> list[Stretch]:
    """Counted from the plan, in the mix's own measure."""
    if not isinstance(data, Mix) or not len(plan):
        return []
    (samples, counts), (pieces, batches) = delivered_counts(data, data.by, plan), deliveries(plan)
    updates, parts = len(plan) // plan.accumulation, len(data.parts)
    bounds = np.linspace(0, updates, min(updates, _STRETCHES) + 1).round().astype(np.int64)
    stretches = bounds.searchsorted(batches // (plan.world_size * plan.accumulation), "right") - 1
    cells = stretches * parts + data._parts_of(samples[pieces])
    amounts = np.bincount(cells, counts[pieces], (len(bounds) - 1) * parts).reshape(-1, parts)
    shares = amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1)
    return [Stretch(*ends, own) for ends, own in zip(pairwise(bounds.tolist()), shares.tolist(), strict=True)]
