"""All that does not reach the model whole and exactly once, and what the build met on the way."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from snugbatch.core.problems import Problem
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.stored import StoredDataset
from snugbatch.planning.plan import Plan
from snugbatch.planning.shapes import crop_fractions
from snugbatch.planning.strategies import AspectBuckets
from snugbatch.report.verdict import not_drawn

_LISTED_SAMPLES = 10
_LISTED_PROBLEMS = 200


@dataclass(frozen=True)
class Example:
    sample: int
    size: list[int]
    place: str


@dataclass(frozen=True)
class Loss:
    name: str
    count: int
    meaning: str
    examples: list[Example]
    lost: bool
    """Is something never trained on?"""


@dataclass(frozen=True)
class BuildProblems:
    errors: int
    warnings: int
    first: list[Problem]


def losses(data: object, plan: Plan, found: dict[str, Any]) -> list[Loss]:
    """Each way that this plan could lose or repeat something, with its count even where that is 0."""

    def loss(name: str, meaning: str, which: Array | int, *, lost: bool = False) -> Loss:
        if isinstance(which, int):
            return Loss(name, which, meaning, [], lost)
        first = which[:_LISTED_SAMPLES].tolist()
        examples = [
            Example(sample, plan.sizes[sample].reshape(-1).tolist(), place_of(data, sample)) for sample in first
        ]
        return Loss(name, len(which), meaning, examples, lost)

    always = [loss("skipped", "too short or too long, and left out", plan.skipped, lost=True)]
    if plan.strategy.resizes:
        meaning = f"kept, though their bucket cuts away over {plan.strategy.max_crop:.0%}"
        always.append(loss("over max_crop", meaning, _over_max_crop(plan, plan.strategy), lost=True))
    else:
        meaning = f"cut off at the limit, losing {found['tokens_cut']:,} of their length"
        always.append(loss("truncated", meaning, plan.truncated, lost=True))
    always.append(loss("repeated", "come more than once in this epoch", plan.repeated))
    always.append(loss("fillers", "repeats that only fill a slot and carry no loss", plan.fillers))

    stores = list(stores_in(data))
    left_out = sum(store._store.manifest.info.get("left_out", 0) for store in stores)
    bad_records = sum(store._store.manifest.errors for store in stores)
    rarer = [
        loss("no target", "truncated so far that nothing is left to train on", found.get("no_target", 0), lost=True),
        loss("no difference", "truncated before their answers differ", found.get("no_difference", 0), lost=True),
        loss("split", "delivered in pieces, with no token lost", plan.split),
        loss("not drawn", "have repeats below 1, and sit this epoch out", not_drawn(plan)),
        loss("enlarged", "smaller than their bucket", found["enlarged"]),
        loss("squeezed", "wider than max_width, and narrowed to fit", found.get("squeezed", 0)),
        loss("left out", "in a folder whose multiply.txt says 0", left_out),
        loss("bad records", "skipped by the build; see its problems below", bad_records, lost=True),
    ]
    return always + [each for each in rarer if each.count]


def build_problems(data: object) -> BuildProblems | None:
    """`None` for data that no build made. Errors come first."""
    stores = list(stores_in(data))
    if not stores:
        return None
    problems = list(chain.from_iterable(store.problems for store in stores))
    errors, warnings = ([each for each in problems if each.severity == kind] for kind in ("error", "warning"))
    return BuildProblems(len(errors), len(warnings), list(islice(chain(errors, warnings), _LISTED_PROBLEMS)))


def stores_in(data: object) -> Iterator[StoredDataset]:
    """Each store once, though a mix may hold several subsets of it."""
    if isinstance(data, Mix):
        yield from {store.path: store for part in data.parts for store in stores_in(part)}.values()
    elif isinstance(data, StoredDataset):
        yield data


def place_of(data: object, sample: int) -> str:
    if not isinstance(data, BaseDataset):
        return ""
    file, line = data.place(sample)
    return file if line is None else f"{file}:{line}"


def _over_max_crop(plan: Plan, strategy: AspectBuckets) -> Array:
    assert plan.sample_shapes is not None
    over = crop_fractions(plan.sizes, plan.sample_shapes) > strategy.max_crop + 1e-9
    over[not_drawn(plan)] = False
    return np.flatnonzero(over)
