"""Planning an epoch of a dataset, or of bare sizes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.problems import warn
from snugbatch.core.types import Array
from snugbatch.datasets.base import NO_SHARING, BaseDataset
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.protocol import Dataset
from snugbatch.planning import planner, rehearsal
from snugbatch.planning.errors import OverlongError
from snugbatch.planning.plan import Plan
from snugbatch.planning.sequences import Sequences
from snugbatch.planning.strategies import AspectBuckets, Packed, Padded, Strategy, check_strategy

USUAL_BUCKETS = AspectBuckets(512, 32)
#: For what cannot be split.
USUAL_WHOLE_ROWS = Packed(8192)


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
        planned = planner.plan(sizes, strategy, repeats=repeats, **options)
        if len(planned.sizes) <= rehearsal.MOST_SAMPLES:
            rehearsal.rehearse(strategy.name)
        return planned

    data, strategy = sizes, strategy_for(sizes, strategy)
    return _reviewed_by(data, lambda: plan_epoch(data, strategy, repeats=repeats, **options))


def plan_epoch(
    data: Dataset,
    strategy: Strategy,
    *,
    seed: int = 0,
    epoch: int = 0,
    shuffle: bool = True,
    repeats: ArrayLike | None = None,
    head_starts: Sequence[float] = (),
    version: int = planner.PLANNER_VERSION,
    **ranks: int,
) -> Plan:
    """The planner's plan of what the dataset gives for this epoch. `repeats` take the place of its own."""
    is_own = repeats is None and shuffle
    return planner.plan(
        epoch_sizes(data, strategy, seed=seed, epoch=epoch),
        strategy,
        seed=seed,
        epoch=epoch,
        shuffle=shuffle,
        repeats=epoch_repeats(data, strategy, version) if is_own else repeats,
        phases=_phases(data, strategy, seed, epoch, head_starts) if is_own and version > 1 else None,
        groups=groups_of(data),
        sequences=sequences_of(data, strategy),
        version=version,
        **ranks,
    )


def check_epochs(
    data: Dataset, strategy: Strategy, *, world_size: int, accumulation: int, seed: int, shuffle: bool
) -> None:
    """Raises and warns as planning the epochs would, without planning one."""
    sizes = data._sizes(data._planned(strategy)) if isinstance(data, BaseDataset) else data.sizes(seed=seed, epoch=0)
    repeats = epoch_repeats(data, strategy) if shuffle else None
    ranks = {"world_size": world_size, "accumulation": accumulation}
    _reviewed_by(data, lambda: planner.plan_truncated(sizes, strategy, shuffle=shuffle, repeats=repeats, **ranks))


def _reviewed_by(data: Dataset, make_plan: Callable[[], Plan]) -> Plan:
    """The dataset names overlong samples by their place, and warns of what the plan costs it."""
    if not isinstance(data, BaseDataset):
        return make_plan()
    try:
        planned = make_plan()
    except OverlongError as error:
        truncatable = all(data._readers[name].truncatable for name in data._sized)
        error.reword(data.place, data.size_columns, data._rates, truncatable=truncatable)
        raise
    for cost in data._lead._costs(data, planned):
        if cost.warning:
            warn(cost.warning)
    if not planned.shuffle and any(reader.draws or reader.augments for reader in data._readers.values()):
        warn(
            "shuffle=False is for evaluation, but this data has augmentation, such as flip, dropout, variants or"
            " mask_prob, which is still drawn in each epoch; open the store without those options, and split or select"
            " it again if this is a part"
        )
    return planned


def strategy_for(data: Dataset, strategy: Strategy) -> Strategy:
    """The strategy with each cap spread over the dataset's columns, if it names them in `size_columns`."""
    strategy = check_strategy(strategy)
    if isinstance(data, BaseDataset):
        strategy = data._lead._fit(data, strategy)
    if strategy.shares and (obstacle := sharing_obstacle(data)):
        raise ValueError(obstacle)
    if strategy.pads and strategy.distinct and not (isinstance(data, BaseDataset) and data._has_hashes):
        raise ValueError(f"distinct needs subjects, which {data!r} lacks; build a store of it into a new folder")
    names = getattr(data, "size_columns", ())
    return strategy.for_columns(names, getattr(data, "text_columns", ()) or names) if names else strategy


def usual_strategies(data: BaseDataset) -> list[Strategy]:
    """One of each sort that the data's fields allow, with common settings, the most apt first."""
    has_lengths = any(data._readers[name].truncatable and not data._readers[name].resizable for name in data._sized)
    budget = "120s" if any(data._readers[name].sample_rate for name in data._sized) else 4096
    allowed: dict[str, Strategy] = {}
    for strategy in (
        USUAL_BUCKETS,
        Packed(2048, overlong="split"),
        USUAL_WHOLE_ROWS,
        Padded(budget) if has_lengths else Padded(batch_size=32),
    ):
        with suppress(ValueError):
            data._lead._fit(data, strategy)
            allowed.setdefault(strategy.name, strategy)
    return list(allowed.values())


def epoch_repeats(data: Dataset, strategy: Strategy, version: int = planner.PLANNER_VERSION) -> Array | None:
    """The dataset's repeats. Since planner 2, those of a mix make up for what the strategy cuts and skips."""
    return data._repeats_under(strategy) if isinstance(data, Mix) and version > 1 else data.repeats()


def passes_an_epoch(data: Dataset, strategy: Strategy) -> tuple[float, ...]:
    """How often an epoch goes through each source of a mix. Other data has none."""
    return tuple(data._passes_an_epoch(strategy)) if isinstance(data, Mix) else ()


def _phases(data: Dataset, strategy: Strategy, seed: int, epoch: int, head_starts: Sequence[float]) -> Array | None:
    """For a mix, the planner's `phases`. `head_starts` are the passes that other weights have put each source ahead."""
    if not isinstance(data, Mix):
        return None
    rates = np.array(data._passes_an_epoch(strategy))
    if abs(rates - rates.round()).max() < 1e-12 and data._own_repeats() is None:
        return None  # Whole passes give each sample the same from any phase.
    return data._phases(seed, rates * epoch + head_starts if head_starts else rates * epoch)


def groups_of(data: Dataset) -> Array | None:
    """A whole number for each sample, if the dataset has `groups()`: only samples of one group share a batch."""
    return data.groups() if callable(getattr(type(data), "groups", None)) else None  # type: ignore[attr-defined]


def sharing_obstacle(data: object) -> str | None:
    """Why this data cannot be packed with `share`, and what to do; `None` if it can."""
    return data._sharing_obstacle() if isinstance(data, BaseDataset) else NO_SHARING


def sequences_of(data: Dataset, strategy: Strategy) -> Sequences:
    """What that strategy must know of the samples besides their sizes."""
    if not isinstance(data, BaseDataset):
        return Sequences()
    if strategy.packs and (strategy.share or strategy.sides > 1):
        return data._lead._sequences(data, strategy)
    return Sequences(subjects=data._subjects() if strategy.pads and strategy.distinct else None)


def draws_sizes(data: Dataset) -> bool:
    """Whether `epoch_sizes` makes draws, which fall back under a strategy whose limits they would break."""
    return isinstance(data, BaseDataset) and any(reader.draws for reader in data._readers.values())


def epoch_sizes(data: Dataset, strategy: Strategy, *, seed: int, epoch: int) -> Array:
    """The dataset's sizes for one epoch. Whether a sample is overlong never depends on a draw."""
    if not isinstance(data, BaseDataset):
        return data.sizes(seed=seed, epoch=epoch)
    planned = data._planned(strategy)
    if not draws_sizes(data):
        return data.sizes(seed=seed, epoch=epoch) if planned == data._sized else data._sizes(planned)
    sizes, undrawn, strategy = data.sizes(seed=seed, epoch=epoch), data._sizes(planned), strategy_for(data, strategy)
    return np.where(strategy.overlong_cells(sizes) | strategy.overlong_cells(undrawn), undrawn, sizes)
