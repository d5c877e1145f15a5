"""Several datasets as one, each with a share of the epoch."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from snugbatch.core.checks import one_of, real_number
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array
from snugbatch.datasets.base import BaseDataset
from snugbatch.fields.ids import first_with_id_from
from snugbatch.fields.readers import FieldReader, join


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
        self._lead_part = lead = max(self.parts, key=lambda part: len(part.size_columns))
        self.kind, self.size_columns, self.text_columns = lead.kind, lead.size_columns, lead.text_columns
        self._sized = lead._sized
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

    def repeats(self) -> Array:
        each = [_repeats(part) * share.repeats for part, share in zip(self.parts, self.shares, strict=True)]
        repeats = np.concatenate(each)
        return repeats if self._selection is None else repeats[self._selection]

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
        return self._lead_part._traits()

    def _parts_of(self, indices: Array) -> Array:
        rows = indices if self._selection is None else self._selection[indices]
        return self._first_rows.searchsorted(rows, "right") - 1

    def _find(self, index: int) -> tuple[BaseDataset, int]:
        row = self._row(index)
        number = int(self._first_rows.searchsorted(row, "right")) - 1
        return self.parts[number], row - int(self._first_rows[number])

    def _amount(self, part: BaseDataset) -> float:
        repeats = part.repeats()
        # Whatever a photo's own size, it is trained on at about the same area.
        if self.by == "samples" or any(part._readers[name].resizable for name in part._sized):
            return float(len(part) if repeats is None else repeats.sum())
        sizes = part._sizes(part._sized)
        if sizes.ndim == 2:
            counted = [part.size_columns.index(name) for name in part.text_columns] or slice(None)
            sizes = sizes[:, counted].sum(axis=1, dtype=np.int64)
        return float(sizes.sum(dtype=np.int64) if repeats is None else (sizes * repeats).sum())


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


def _fractions(weights: list[float]) -> list[float]:
    return [weight and weight / sum(weights) for weight in weights]


def _repeats(part: BaseDataset) -> Array:
    repeats = part.repeats()
    return np.ones(len(part)) if repeats is None else repeats
