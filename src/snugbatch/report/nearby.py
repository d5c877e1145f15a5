"""A few settings near the given ones, each planned in full, and the best of them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.epochs import epoch_sizes, plan_epoch, sharing_obstacle, strategy_for, usual_strategies
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.protocol import Dataset
from snugbatch.planning import planner
from snugbatch.planning.loads import USUAL_CROSSOVER
from snugbatch.planning.plan import Plan
from snugbatch.planning.stats import Stats
from snugbatch.planning.strategies import (
    AspectBuckets,
    Packed,
    Padded,
    Strategy,
)
from snugbatch.report.commands import plan_options
from snugbatch.report.samples import sound_column

# A smaller gain is not worth a change of settings.
_LEAST_GAIN = 0.02
_MOST_EXTRA_STEPS = 0.1
_LARGER, _SMALLER = "larger batches", "smaller batches"


@dataclass(frozen=True)
class Setting:
    strategy: Strategy
    stats: Stats
    idle: float
    price: str = ""
    """What the change costs, beside what the figures show."""
    eligible: bool = True

    @property
    def waste(self) -> float:
        """Padding, crop and waiting together."""
        return 1 - self.stats.fill * (1 - self.stats.crop) * (1 - self.idle)


def nearby_settings(data: object, plan: Plan) -> list[Setting]:
    """The plan's own setting, and then each neighbour that its samples fit into."""
    settings = [Setting(plan.strategy, plan.stats, idle_of(data, plan.stats))]
    if not len(plan) or plan._stretch:
        return settings
    can_pack = isinstance(data, BaseDataset) and usual_strategies(data)[0].packs
    for strategy, price in _neighbours(plan, can_pack=can_pack):
        with suppress(ValueError):  # The data, or the planner's own limits, may rule a neighbour out.
            strategy = strategy_for(data, strategy) if isinstance(data, Dataset) else strategy
            if all(strategy != known.strategy for known in settings) and (stats := replanned(data, plan, strategy)):
                drawback = _drawback(stats, plan.stats, price)
                settings.append(Setting(strategy, stats, idle_of(data, stats), drawback or price, not drawback))
    return settings


def replanned(data: object, plan: Plan, strategy: Strategy) -> Stats | None:
    """Of the same epoch under another strategy; `None` if that refuses a sample."""
    options = {"repeats": _given_repeats(data, plan), **plan_options(plan)}
    if not isinstance(data, Dataset):
        return None if _refuses(strategy, plan.sizes) else planner.plan(plan.sizes, strategy, **options).stats
    sizes = epoch_sizes(data, strategy, seed=plan.seed, epoch=plan.epoch)
    return None if _refuses(strategy, sizes) else plan_epoch(data, strategy, **options).stats


def with_sharing(data: object, plan: Plan) -> tuple[Packed, Stats] | None:
    """The packing nearest to the plan's that has `share`, and its stats, if the plan lacks that and could have it."""
    own = plan.strategy
    if own.resizes or own.shares or plan._stretch or not isinstance(data, Dataset) or sharing_obstacle(data):
        return None
    if not _has_prompts(data):
        return None  # Nothing could be shared, and a corpus may be too large to plan twice.
    packed = own if own.packs else _as_packed(own, plan)
    if packed is None or not packed.sort or packed.method == "concat" or packed.multiple_of > 1 or len(plan.split):
        return None
    shared = replace(packed, share=True, overlong="error" if packed.splits else packed.overlong)
    stats = replanned(data, plan, strategy_for(data, shared))
    return None if stats is None else (shared, stats)


def idle_of(data: object, stats: Stats) -> float:
    """With attention counted, except for sound: a model makes one frame of hundreds of its samples."""
    return stats.idle if sound_column(data) else stats.idle_at(USUAL_CROSSOVER)


def best_of(settings: list[Setting]) -> Setting:
    """Of those that keep the batch size and give nothing up: the one that loses, alters and wastes least, in turn."""

    def merit(setting: Setting) -> tuple[int, int, bool, float]:
        stats, own = setting.stats, settings[0].stats
        alters_much = 2 * (stats.split + stats.over_max_crop) > own.split + own.over_max_crop
        return stats.skipped, stats.tokens_cut, alters_much, setting.waste - _LEAST_GAIN * (setting is settings[0])

    return min((setting for setting in settings if setting.eligible), key=merit)


def _has_prompts(data: Any) -> bool:
    """Whether some of the ids, in a store or in a mix of stores, carry no loss."""
    return any(map(_has_prompts, data.parts)) if isinstance(data, Mix) else data._store.fields[0].info["masked"]


def _given_repeats(data: object, plan: Plan) -> Array | None:
    """A plan does not keep them, so this is how often it drew each sample. `None` if the data has its own."""
    pieces = plan._pieces
    if pieces.samples is None or pieces.copies is None or (isinstance(data, Dataset) and data.repeats() is not None):
        return None
    drawn = np.zeros(len(plan.sizes), np.int32)
    np.maximum.at(drawn, pieces.samples, pieces.copies + 1)
    drawn[plan.skipped] = 1
    return drawn


def _refuses(strategy: Strategy, sizes: Array) -> bool:
    """Asking is quicker than waiting for an error that names every overlong sample."""
    if strategy.resizes or strategy.splits:
        return False
    return strategy.overlong == "error" and bool(strategy.overlong_cells(sizes).any())


def _drawback(stats: Stats, own: Stats, price: str) -> str:
    if price in (_LARGER, _SMALLER):
        return price
    if stats.skipped > own.skipped or stats.tokens_cut > own.tokens_cut:
        return "loses more"
    if stats.split > own.split:
        return "splits more samples"
    if stats.over_max_crop > own.over_max_crop:
        return "more images over max_crop"
    # Steps that go to tokens which were lost before are no drawback.
    return "more steps" if stats.steps * own.tokens > own.steps * stats.tokens * (1 + _MOST_EXTRA_STEPS) else ""


def _neighbours(plan: Plan, *, can_pack: bool) -> Iterator[tuple[Strategy, str]]:
    own = plan.strategy
    if own.packs:
        changes = _packed_changes(own)
    elif own.pads:
        changes = _padded_changes(own)
        if can_pack and (packed := _as_packed(own, plan)):
            yield packed, "the model must keep packed samples apart"
    else:
        changes = _bucket_changes(own)
    if plan.world_size > 1 and not own.resizes:
        changes.append(({"balance": not own.balance}, "" if own.balance else "updates are less mixed"))
    if own.tail == "fill":
        changes.append(({"tail": "short"}, "some batches are short"))
    for change, price in changes:
        with suppress(ValueError):
            yield replace(own, **change), price


def _packed_changes(own: Packed) -> list[tuple[dict[str, Any], str]]:
    longer = "longer rows" if own.rows > 1 else _LARGER
    changes: list[tuple[dict[str, Any], str]] = [
        ({"capacity": own.capacity // 2, "rows": own.rows * 2}, "shorter rows"),
        ({"capacity": own.capacity * 2, "rows": max(own.rows // 2, 1)}, longer),
    ]
    if own.method == "fit":
        return [*changes, ({"method": "concat"}, "")]
    return [*changes, ({"method": "fit", "overlong": "split"}, "")]


def _padded_changes(own: Padded) -> list[tuple[dict[str, Any], str]]:
    def scaled(cap: Any, factor: float) -> Any:
        return tuple(scaled(each, factor) for each in cap) if isinstance(cap, tuple) else cap and int(cap * factor)

    changes = [
        ({"budget": scaled(own.budget, factor), "batch_size": scaled(own.batch_size, factor)}, price)
        for factor, price in ((0.5, _SMALLER), (2, _LARGER))
    ]
    if own.same_size:
        changes.append(({"same_size": False}, "sizes are mixed"))
    elif own.slack and own.sort:
        changes.append(({"slack": 0.0}, "batch-mates change less between epochs"))
    if own.multiple_of > 1:
        changes.append(({"multiple_of": 1}, "more shapes"))
    return changes


def _as_packed(own: Padded, plan: Plan) -> Packed | None:
    """Rows that hold the longest sample, and together no more than the budget."""
    budget = own.caps("budget", 1)[0]
    if budget is None or not own.sort:
        return None
    limit, longest = int(own.length_limits(1)[0]), int(plan.sizes.max(initial=1))
    capacity = own.sides * min(limit, 1 << (longest - 1).bit_length())
    return Packed(capacity, rows=budget // capacity, min_length=own.min_length, overlong=own.overlong, tail=own.tail)


def _bucket_changes(own: AspectBuckets) -> list[tuple[dict[str, Any], str]]:
    changes: list[tuple[dict[str, Any], str]] = [
        ({"batch_size": own.batch_size // 2}, _SMALLER),
        ({"batch_size": own.batch_size * 2}, _LARGER),
    ]
    if own.shapes is not None:
        return [*changes, ({"shapes": None, "ratio_bounds": None}, "other shapes than yours")]
    if own.multiple_of % 16 == 0:
        step = own.multiple_of // 2
        changes.append(({"multiple_of": step}, f"the model must take sides that are multiples of {step}"))
    return changes
