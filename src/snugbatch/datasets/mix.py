"""Several datasets as one, each with a share of the epoch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugbatch.core.checks import one_of, real_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.core.ragged import offsets_of
from snugbatch.core.randomness import stream_key
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.base import BaseDataset
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy


@dataclass(frozen=True)
class Share:
    """What one part of a mix contributes to an epoch."""

    name: str
    samples: int
    share: float  # of the epoch, by the mix's measure
    repeats: float  # passes over the part in each epoch


class Mix(BaseDataset):
    """Samples are numbered through the parts in order, and the weights become repeats.

    With `by="size"`, weights of 0.7 and 0.3 give the parts 70% and 30% of the epoch's tokens; with `by="samples"`, of
    its samples. `total` is the epoch's length in that measure, by default that of the parts together. Without weights
    each part keeps its natural share. Repeats are exact over epochs: at 0.25, a sample comes once in every four.
    """

    def __init__(
        self,
        parts: Iterable[BaseDataset],
        weights: Iterable[float] | None = None,
        *,
        by: str = "size",
        total: float | None = None,
    ) -> None:
        self.parts = _alike(parts)
        self.by = one_of("by", by, ("size", "samples"))
        # Pairs without frames may mix with pairs that have them, so the first part with all the columns collates.
        self._lead = lead = max(self.parts, key=lambda part: len(part.size_columns))
        self.kind, self.size_columns, self.text_columns = lead.kind, lead.size_columns, lead.text_columns
        self._truncatable = lead._truncatable
        self._first_rows = offsets_of([len(part) for part in self.parts])
        # Without the weights, which a resume may change between epochs.
        super().__init__(int(self._first_rows[-1]), digest_json([part.fingerprint for part in self.parts]))

        amounts = [self._amount(part) for part in self.parts]
        #: The two options as they were given, checked.
        self.weights = None if weights is None else _checked_weights(weights, amounts)
        self.total = None if total is None else real_number("total", total)
        total = sum(amounts) if self.total is None else self.total
        if not total and any(amounts):
            raise ValueError("total must be above 0")
        fractions = _fractions(self.weights or amounts)
        #: One for each part, for reports.
        self.shares = [
            Share(str(getattr(part, "path", f"part {number}")), len(part), share, share and share * total / amount)
            for number, (part, share, amount) in enumerate(zip(self.parts, fractions, amounts, strict=True))
        ]

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        return self._joined(part.sizes(seed=_own_seed(seed, n), epoch=epoch) for n, part in enumerate(self.parts))

    def repeats(self) -> Array:
        return self._joined(_repeats(part) * share.repeats for part, share in zip(self.parts, self.shares, strict=True))

    @property
    def max_id(self) -> int:
        """In a mix of `Tokens`: the highest id in any part."""
        return int(max(part.max_id for part in self.parts))  # type: ignore[attr-defined]

    @property
    def pad_id(self) -> int:
        """In a mix of `Tokens`: the first part's, which pads every batch."""
        return int(self.parts[0].pad_id)  # type: ignore[attr-defined]

    def first_sample_with_id_from(self, limit: int) -> int | None:
        """In a mix of `Tokens`: the first sample with an id of `limit` or more."""
        found = []
        for number, places, indices in self._shared_out(np.arange(len(self))):
            first = self.parts[number].select(indices).first_sample_with_id_from(limit)  # type: ignore[attr-defined]
            if first is not None:
                found.append(int(places[first]))
        return min(found, default=None)

    def _amount(self, part: BaseDataset) -> float:
        repeats = part.repeats()
        if self.by == "samples":
            return float(len(part) if repeats is None else repeats.sum())
        sizes = part._mix_sizes()
        return float(sizes.sum(dtype=np.int64) if repeats is None else (sizes * repeats).sum())

    def _joined(self, arrays: Iterable[Array]) -> Array:
        width = len(self.size_columns)
        widened = [
            np.pad(each, [(0, 0), (0, width - each.shape[1])]) if each.ndim == 2 and each.shape[1] < width else each
            for each in arrays
        ]
        return self._selected(np.concatenate(widened))

    def _find(self, row: int) -> tuple[BaseDataset, int]:
        number = int(self._first_rows.searchsorted(row, "right")) - 1
        return self.parts[number], row - int(self._first_rows[number])

    def _shared_out(self, indices: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each part with some of the samples: its number, their places in `indices`, and their indices in it."""
        rows = self._rows(indices)
        numbers = self._first_rows.searchsorted(rows, "right") - 1
        for number in np.unique(numbers).tolist():
            places = np.flatnonzero(numbers == number)
            yield number, places, rows[places] - self._first_rows[number]

    def _per_entry(self, read: Callable[[Any, BatchPlan], Any], batch: BatchPlan) -> list[Any]:
        items: list[Any] = [None] * len(batch)
        for number, places, indices in self._shared_out(batch.indices):
            entries = batch.take(places, indices)
            entries.seed = _own_seed(batch.seed, number)
            for place, item in zip(places.tolist(), self.parts[number]._per_entry(read, entries), strict=True):
                items[place] = item
        return items

    def _sample(self, row: int) -> Any:
        part, index = self._find(row)
        return part[index]

    def _place(self, row: int) -> tuple[str, int | None]:
        part, index = self._find(row)
        return part.place(index)

    def _gather(self, batch: BatchPlan) -> Any:
        return self._per_entry(lambda part, entries: part._gather(entries), batch)

    def _assemble(self, batch: BatchPlan, samples: Any) -> Batch:
        return self._lead._assemble(batch, samples)

    def _collate_from(self, source: BaseDataset, batch: BatchPlan) -> Batch:
        return self._lead._collate_from(source, batch)

    def _likeness(self) -> dict[str, object]:
        return self._lead._likeness()

    def _undrawn_sizes(self) -> Array | None:
        undrawn = [part._undrawn_sizes() for part in self.parts]
        if all(sizes is None for sizes in undrawn):
            return None
        return self._joined(part.sizes() if own is None else own for part, own in zip(self.parts, undrawn, strict=True))

    def _mix_sizes(self) -> Array:
        return self._joined(part._mix_sizes() for part in self.parts)

    def _check_strategy(self, strategy: Strategy) -> None:
        self._lead._check_strategy(strategy)

    def _fitted_strategy(self, strategy: Strategy) -> Strategy:
        return self._lead._fitted_strategy(strategy)

    def _check_plan(self, plan: Plan, source: BaseDataset | None = None) -> None:
        self._lead._check_plan(plan, self if source is None else source)

    def _plan_figures(self, plan: Plan, source: BaseDataset | None = None) -> dict[str, int]:
        return self._lead._plan_figures(plan, self if source is None else source)


def _alike(given: Iterable[BaseDataset]) -> tuple[BaseDataset, ...]:
    if isinstance(given, BaseDataset):
        raise TypeError("parts must be a list of datasets, as in Mix([a, b], weights=[0.7, 0.3])")
    parts = tuple(given)
    if not parts:
        raise ValueError("a Mix needs at least one part")
    firsts: dict[str, tuple[int, object]] = {}
    for number, part in enumerate(parts):
        if not isinstance(part, BaseDataset):
            raise TypeError(f"part {number} is {quote(part)}; open a store, or pass other data through snugbatch.wrap")
        for name, value in {"kind": part.kind, **part._likeness()}.items():
            first, expected = firsts.setdefault(name, (number, value))
            if value != expected:
                raise ValueError(
                    f"the parts of a Mix must have the same {name}, but part {first} has {quote(expected)}"
                    f" and part {number} has {quote(value)}"
                )
    return parts


def _checked_weights(given: Iterable[float], amounts: list[float]) -> list[float]:
    weights = [real_number(f"the weight of part {number}", weight) for number, weight in enumerate(given)]
    if len(weights) != len(amounts):
        raise ValueError(f"there are {len(weights)} weights for {len(amounts)} parts; give one for each")
    if not any(weights):
        raise ValueError("at least one weight must be above 0")
    for number, (weight, amount) in enumerate(zip(weights, amounts, strict=True)):
        if weight and not amount:
            raise ValueError(f"part {number} is empty, so it cannot fill a weight of {weight:g}; give it 0")
    return weights


def _own_seed(seed: int, part: int) -> int:
    """Each part numbers its samples from 0, so under one seed the first samples of all would get the same draws."""
    return int(stream_key(seed, 0, f"mix part {part}")) >> 1


def _fractions(weights: list[float]) -> list[float]:
    return [weight and weight / sum(weights) for weight in weights]


def _repeats(part: BaseDataset) -> Array:
    repeats = part.repeats()
    return np.ones(len(part)) if repeats is None else repeats
