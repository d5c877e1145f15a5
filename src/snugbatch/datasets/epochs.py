"""Planning an epoch of a dataset, or of bare sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.protocol import Dataset
from snugbatch.planning import planner
from snugbatch.planning.errors import OverlongError
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy, check_strategy


def plan(
    sizes: ArrayLike | Dataset,
    strategy: Strategy,
    *,
    world_size: int = 1,
    accumulation: int = 1,
    seed: int = 0,
    epoch: int = 0,
    shuffle: bool = True,
    repeats: ArrayLike | None = None,
) -> Plan:
    """Plan one epoch: which samples each rank gets at each step. No sample is read.

    `sizes` has one size a sample, or one row of sizes. A dataset in its place gives its own sizes and repeats.

    Every rank gets `len(plan)` batches, a multiple of `accumulation`. `repeats` says how often each sample appears:
    2.5 means 2 or 3 times in an epoch, and 2.5 in the long run. `shuffle=False` is for evaluation: it gives one plan
    for every seed and epoch, with each sample once.
    """
    options: dict[str, Any] = {
        "world_size": world_size,
        "accumulation": accumulation,
        "seed": seed,
        "epoch": epoch,
        "shuffle": shuffle,
    }
    if not isinstance(sizes, Dataset):
        return planner.plan(sizes, strategy, repeats=repeats, **options)

    data, strategy = sizes, strategy_for(sizes, strategy)
    drawn = epoch_sizes(data, strategy, seed=seed, epoch=epoch)
    repeats = data.repeats() if repeats is None else repeats
    return _reviewed_by(data, lambda: planner.plan(drawn, strategy, repeats=repeats, groups=groups_of(data), **options))


def check_epochs(
    data: Dataset, strategy: Strategy, *, world_size: int, accumulation: int, seed: int, shuffle: bool
) -> None:
    """Raises and warns as planning the epochs would, without planning one."""
    undrawn = data._undrawn_sizes() if isinstance(data, BaseDataset) else None
    sizes = data.sizes(seed=seed, epoch=0) if undrawn is None else undrawn
    repeats = data.repeats() if shuffle else None
    ranks = {"world_size": world_size, "accumulation": accumulation}
    _reviewed_by(data, lambda: planner.plan_truncated(sizes, strategy, shuffle=shuffle, repeats=repeats, **ranks))


def _reviewed_by(data: Dataset, make_plan: Callable[[], Plan]) -> Plan:
    """The dataset names overlong samples by their place, and warns of what the plan costs it."""
    if not isinstance(data, BaseDataset):
        return make_plan()
    try:
        planned = make_plan()
    except OverlongError as error:
        error.reword(data.place, data.size_columns, truncatable=data._truncatable)
        raise
    data._check_plan(planned)
    return planned


def strategy_for(data: Dataset, strategy: Strategy) -> Strategy:
    """The strategy with each cap spread over the dataset's columns, if it names them in `size_columns`."""
    strategy = check_strategy(strategy)
    if isinstance(data, BaseDataset):
        data._check_strategy(strategy)
        strategy = data._fitted_strategy(strategy)
    names = getattr(data, "size_columns", ())
    return strategy.for_columns(names, getattr(data, "text_columns", ()) or names) if names else strategy


def groups_of(data: Dataset) -> Array | None:
    """A whole number for each sample, if the dataset has `groups()`: only samples of one group share a batch."""
    return data.groups() if callable(getattr(type(data), "groups", None)) else None  # type: ignore[attr-defined]


def draws_sizes(data: Dataset) -> bool:
    """Whether `epoch_sizes` makes draws, which fall back under a strategy whose limits they would break."""
    return isinstance(data, BaseDataset) and data._undrawn_sizes() is not None


def epoch_sizes(data: Dataset, strategy: Strategy, *, seed: int, epoch: int) -> Array:
    """The dataset's sizes for one epoch. Whether a sample is overlong never depends on a draw."""
    sizes = data.sizes(seed=seed, epoch=epoch)
    undrawn = data._undrawn_sizes() if isinstance(data, BaseDataset) else None
    if undrawn is None:
        return sizes
    strategy = strategy_for(data, strategy)
    return np.where(strategy.overlong_cells(sizes) | strategy.overlong_cells(undrawn), undrawn, sizes)
