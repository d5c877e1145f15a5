"""Sound is planned in samples, and shown in seconds."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from snugbatch.datasets.base import BaseDataset
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy, is_time

#: By their number, the size columns that are sound, with their samples a second.
Rates: TypeAlias = Mapping[int, int]


def sound_rates(data: object) -> Rates:
    if not isinstance(data, BaseDataset):
        return {}
    return {column: data._rates[name] for column, name in enumerate(data.size_columns) if name in data._rates}


def sizes_in_words(sizes: Iterable[int], rates: Rates) -> list[str]:
    return [f"{size / rates[at]:,.2f} s" if at in rates else f"{size:,}" for at, size in enumerate(sizes)]


def loss_in_words(lost: Iterable[int], rates: Rates) -> str:
    """What truncation takes from each column, in sum: the seconds of sound, and all else."""
    amounts = list(enumerate(lost))
    seconds = sum(amount / rates[at] for at, amount in amounts if at in rates)
    others = sum(amount for at, amount in amounts if at not in rates)
    return f"{seconds:,.2f} s" + f" and {others:,}" * bool(others) if seconds else f"{others:,}"


def total_loss_in_words(plan: Plan, rates: Rates) -> str:
    """Over the epoch, so a sample counts as often as it comes."""
    pieces = plan._pieces
    if not rates or pieces.truncated is None:
        return f"{plan.stats.tokens_cut:,}"
    cut = np.flatnonzero(pieces.truncated)
    return loss_in_words((plan._sizes[pieces.samples_of(cut)] - pieces.lengths[cut]).sum(axis=0).tolist(), rates)


def as_times(caps: Iterable[Any], rates: Rates) -> tuple[Any, ...]:
    """A cap for each column, with those on sound as the shortest times that give the same samples."""

    def as_time(samples: int, rate: int) -> int | str:
        times = (f"{samples / rate:.{digits}f}" for digits in range(10))
        exact = next(time for time in times if round(float(time) * rate) == samples) + "s"
        return exact if is_time(exact) else samples

    return tuple(as_time(cap, rates[at]) if cap and at in rates else cap for at, cap in enumerate(caps))


def with_times(strategy: Strategy, rates: Rates) -> Strategy:
    """The same strategy, as a user would write it."""
    if not rates or not strategy.pads:
        return strategy
    caps = {"budget": strategy.budget, "max_length": strategy.max_length}
    times: dict[str, Any] = {name: as_times(own, rates) for name, own in caps.items() if isinstance(own, tuple)}
    return replace(strategy, **times)
