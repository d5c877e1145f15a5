"""Several datasets as one, each with a share of the epoch."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from snugbatch.core.checks import one_of, real_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote, warn
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.measures import delivered_counts, first_phases, measure
from snugbatch.datasets.splitting import ALL_PLACES
from snugbatch.fields.ids import first_with_id_from
from snugbatch.fields.readers import FieldReader, join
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

    `parts` and `weights` may be mappings by name. The weights hold for what a strategy delivers, after its cuts and
    skips; `repeats()` and `shares` know no strategy, and give the values for whole samples.
    """

    def __init__(
        self,
        parts: Iterable[BaseDataset] | Mapping[str, BaseDataset],
        weights: Iterable[float] | Mapping[str, float] | None = None,
        *,
        by: str = "size",
        total: float | None = None,
    ) -> None:
        self.parts = _alike(parts.values() if isinstance(parts, Mapping) else parts)
        #: Those given, or else each store's path.
        self.names = _names(parts if isinstance(parts, Mapping) else None, self.parts)
        self.by = one_of("by", by, ("size", "samples"))
        if any(part._stands_for_photos for part in self.parts):
            self._stands_for_photos, self.by = True, "samples"
        # Pairs without frames may mix with pairs that have them, so the first part with all the columns collates.
        self._lead_part = lead = max(self.parts, key=lambda part: len(part.size_columns))
        self.kind, self.size_columns, self.text_columns = lead.kind, lead.size_columns, lead.text_columns
        self._sized = lead._sized
        self._first_rows = offsets_of([len(part) for part in self.parts])
        # Without the weights, which a resume may change between epochs.
        super().__init__(int(self._first_rows[-1]), digest_json([part.fingerprint for part in self.parts]))
        self._has_hashes = all(part._has_hashes for part in self.parts)
        for draw in {draw for part in self.parts for draw in part._ranges}:
            self._ranges[draw] = {own for part in self.parts for own in part._ranges.get(draw, ALL_PLACES)}

        self._amounts = amounts = [_amount(measure(part, self.by), part.repeats()) for part in self.parts]
        #: The two options as they were given, checked.
        self.weights = None if weights is None else _checked_weights(weights, self.names, amounts)
        self.total = None if total is None else real_number("total", total)
        if self.total == 0 and any(amounts):
            raise ValueError("total must be above 0")
        total = sum(amounts) if self.total is None else self.total
        #: One for each part, for reports.
        self.shares = [
            Share(name, len(part), share, share and share * total / amount)
            for name, part, share, amount in zip(
                self.names, self.parts, _fractions(self.weights or amounts), amounts, strict=True
            )
        ]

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
        return first_with_id_from(self._readers["tokens"], limit)

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        joined = (join([part._readers[name] for part in self.parts]) for name in self._lead_part._readers)
        return dict(zip(self._lead_part._readers, (reader.select(self._selection) for reader in joined), strict=True))

    @property
    def _lead(self) -> BaseDataset:
        return self._lead_part._lead

    def _sample(self, index: int) -> Any:
        part, own = self._find(index)
        return part._sample(own)

    def _place(self, index: int) -> tuple[str, int | None]:
        part, own = self._find(index)
        return part._place(own)

    def _traits(self) -> dict[str, object]:
        return {name: value for part in self.parts for name, value in part._traits().items()}

    def _hashes(self, column: str) -> Array | None:
        return self._per_source(lambda source: source._hashes(column)) if self._has_hashes else None

    def _per_source(self, read: Callable[[Any], Array]) -> Array:
        return self._joined(part._per_source(read) for part in self.parts)

    def _unaugmented(self) -> Self:
        plain = copy.copy(self)
        plain.parts = tuple(part._unaugmented() for part in self.parts)
        plain._lead_part = self._lead_part._unaugmented()
        return plain

    def _sharing_obstacle(self) -> str | None:
        return next(filter(None, (part._sharing_obstacle() for part in self.parts)), None)

    def _parts_of(self, indices: Array) -> Array:
        rows = indices if self._selection is None else self._selection[indices]
        return self._first_rows.searchsorted(rows, "right") - 1

    def _find(self, index: int) -> tuple[BaseDataset, int]:
        row = self._row(index)
        number = int(self._first_rows.searchsorted(row, "right")) - 1
        return self.parts[number], row - int(self._first_rows[number])

    def _joined(self, each: Iterable[Array]) -> Array:
        whole = np.concatenate(list(each))
        return whole if self._selection is None else whole[self._selection]

    def _shares_under(self, strategy: Strategy) -> list[Share]:
        """`shares`, corrected for what the strategy cuts and skips."""
        if strategy not in self._corrected_shares:
            amounts = [
                _amount(measure(part, self.by, strategy, len(self.size_columns)), _repeats(part, strategy))
                for part in self.parts
            ]
            self._corrected_shares[strategy] = self.shares if amounts == self._amounts else self._corrected(amounts)
        return self._corrected_shares[strategy]

    def _corrected(self, amounts: list[float]) -> list[Share]:
        weights = [weight * bool(amount) for weight, amount in zip(self.weights or amounts, amounts, strict=True)]
        total = sum(amounts) if self.total is None else self.total
        shares = []
        for whole, share, amount in zip(self.shares, _fractions(weights), amounts, strict=True):
            if self.weights and whole.share and not amount:
                warn(f"all of {whole.name} is skipped for its length, so its weight goes to the other parts")
            # A part that delivers nothing is still drawn, so that the plan lists it as skipped.
            shares.append(replace(whole, share=share, repeats=share * total / amount if amount else whole.repeats))
        return shares

    @cached_property
    def _corrected_shares(self) -> dict[Strategy, list[Share]]:
        return {}

    def _repeats_under(self, strategy: Strategy) -> Array:
        """`repeats()`, such that the weights hold for what the strategy delivers."""
        return self._joined(
            _repeats(part, strategy) * share.repeats
            for part, share in zip(self.parts, self._shares_under(strategy), strict=True)
        )

    def _passes_an_epoch(self, strategy: Strategy) -> list[float]:
        """Over each source: each dataset in it that is not itself a mix."""
        return [
            share.repeats * passes
            for part, share in zip(self.parts, self._shares_under(strategy), strict=True)
            for passes in (part._passes_an_epoch(strategy) if isinstance(part, Mix) else [1.0])
        ]

    def _phases(self, seed: int, passes: Array) -> Array:
        """How far each sample has come towards its next copy, from 0 to 1, after so many passes over each source."""
        sources, own = self._sources(), self._own_repeats()
        phases = first_phases(self, sources, seed)
        phases += passes[sources] if own is None else passes[sources] * own
        phases -= np.floor(phases)
        return phases

    def _sources(self) -> Array:
        """Each sample's, numbered as in `_passes_an_epoch`."""
        firsts = offsets_of([_count_sources(part) for part in self.parts]).tolist()
        return self._joined(first + part._sources() for part, first in zip(self.parts, firsts, strict=False))

    def _own_repeats(self) -> Array | None:
        """Those that the sources give their samples, before any weight."""
        each = [part._own_repeats() if isinstance(part, Mix) else part.repeats() for part in self.parts]
        if all(own is None for own in each):
            return None
        return self._joined(
            np.ones(len(part)) if own is None else own for part, own in zip(self.parts, each, strict=True)
        )

    def _delivered_by(self, plan: Plan) -> list[float]:
        """Each part's share of that very plan."""
        samples, counts = delivered_counts(self, self.by, plan)
        return _fractions(np.bincount(self._parts_of(samples), counts, len(self.parts)).tolist())


def _amount(counts: Array, repeats: Array | None) -> float:
    return float(counts.sum(dtype=np.int64) if repeats is None else (counts * repeats).sum())


def _count_sources(data: BaseDataset) -> int:
    return sum(map(_count_sources, data.parts)) if isinstance(data, Mix) else 1


def _names(given: Iterable[object] | None, parts: Sequence[BaseDataset]) -> tuple[str, ...]:
    usual = (getattr(part, "path", f"part {number}") for number, part in enumerate(parts))
    return tuple(map(str, usual if given is None else given))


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
        for name, value in part._traits().items():
            first, expected = firsts.setdefault(name, (number, value))
            if value != expected:
                raise ValueError(
                    f"the parts of a Mix must have the same {name}, but part {first} has {quote(expected)}"
                    f" and part {number} has {quote(value)}"
                )
    return parts


def _checked_weights(
    given: Iterable[float] | Mapping[str, float], names: Sequence[str], amounts: list[float]
) -> list[float]:
    if isinstance(given, Mapping):
        by_name = {str(name): weight for name, weight in given.items()}
        if sorted(by_name) != sorted(names):
            raise ValueError(f"weights names {quote(list(by_name))}, but the parts are {quote(list(names))}")
        given = [by_name[name] for name in names]
    weights = [real_number(f"the weight of part {number}", weight) for number, weight in enumerate(given)]
    if len(weights) != len(amounts):
        raise ValueError(f"there are {len(weights)} weights for {len(amounts)} parts; give one for each")
    if not any(weights):
        raise ValueError("at least one weight must be above 0")
    for number, (weight, amount) in enumerate(zip(weights, amounts, strict=True)):
        if weight and not amount:
            raise ValueError(f"part {number} is empty, so it cannot fill a weight of {weight:g}; give it 0")
    return weights


def _fractions(weights: list[float]) -> list[float]:
    return [weight and weight / sum(weights) for weight in weights]


def _repeats(part: BaseDataset, strategy: Strategy | None = None) -> Array:
    repeats = part._repeats_under(strategy) if strategy and isinstance(part, Mix) else part.repeats()
    return np.broadcast_to(1.0, len(part)) if repeats is None else repeats
