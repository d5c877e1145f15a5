"""Reading one field of many samples, whether they lie in a store, a subset of it or several stores."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from snugbatch.core.caches import DropsCaches
from snugbatch.core.columns import merged
from snugbatch.core.problems import Problem
from snugbatch.core.ragged import offsets_of
from snugbatch.core.randomness import stream_key
from snugbatch.core.types import Array, Batch
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.tables import Table

T = TypeVar("T")


class Inset(NamedTuple):
    """An image that stands for some of an entry's ids. `picture` is as a preview's."""

    start: int
    end: int
    picture: Callable[[int], Any]


@dataclass(frozen=True)
class Preview:
    """What the report can show of one entry."""

    text: str | None = None
    #: Marked ids, and what spells a run of them.
    ids: Array | None = None
    spell: Callable[[Array], str] | None = None
    insets: Sequence[Inset] = ()
    #: Gives a Pillow image with no side above so many pixels, or raises a `DataError`.
    picture: Callable[[int], Any] | None = field(default=None, repr=False)
    #: Gives the samples of a sound.
    sound: Callable[[], Array] | None = field(default=None, repr=False)


class FieldReader(DropsCaches, ABC):
    """A field of an opened store. The batch plans that it gets have this field's sizes alone."""

    #: The names of the field's size columns, if it has any.
    size_names: tuple[str, ...] = ()
    #: Whether its sizes are a picture's, which aspect buckets resize.
    resizable = False
    truncatable = True
    #: How much of its size is a second, if it is sound.
    sample_rate: int | None = None
    #: Whether `sizes` depends on the seed and the epoch.
    draws = False
    #: Whether it alters samples by chance in a way that is for training only, and leaves their sizes.
    augments = False
    #: Readers with one key read alike and draw nothing, so one of them can read all their tables joined.
    join_key: Hashable | None = None

    def __init__(self, name: str, table: Table) -> None:
        self.name, self.table = name, table

    def __len__(self) -> int:
        return len(self.table)

    def column(self, part: str) -> str:
        """The name that shards have for one of the field's columns."""
        return f"{self.name}.{part}"

    @cached_property
    def stored_sizes(self) -> Array:
        """`[n]` or `[n, k]`, before any draw."""
        return np.empty((len(self), 0), np.int32)

    def sizes(self, seed: int, epoch: int) -> Array:
        return self.stored_sizes

    def groups(self) -> Array | None:
        """A number for each sample, if only those with equal numbers can share a batch."""
        return None

    def traits(self) -> dict[str, object]:
        """What the parts of a mix must agree on."""
        return {}

    def check_strategy(self, strategy: Strategy) -> None:
        """Raise a `ValueError` if the field cannot be batched that way."""

    @abstractmethod
    def read(self, batch: BatchPlan) -> Any:
        """A `Column` for the batch's entries: augmented, and cut as planned."""

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        """The field's keys in a batch. In a mix, the values are not all this reader's."""
        return {self.name: values}

    @abstractmethod
    def value(self, index: int) -> Any:
        """One sample's, whole and with no augmentation."""

    def stored(self, index: int) -> Any:
        """All that the store has of one sample, as arrays, bytes and plain values."""
        return self.value(index)

    def exported(self, index: int) -> Any:
        """As JSON that the same field would take back."""
        value = self.value(index)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def described(self, index: int) -> dict[str, Any]:
        """As JSON for people to read, without pixels or frames."""
        return {self.name: self.exported(index)}

    def summary(self) -> dict[str, Any]:
        """What the field adds to its store's summary."""
        return {}

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview()

    def linked(self, samples: range) -> Mapping[str, AbstractContextManager[bytes]]:
        """By name, what opens and checks each file of these samples that the store leaves outside."""
        return {}

    def check_files(self) -> list[Problem]:
        """What has become of content that the store leaves outside."""
        return []

    def select(self, indices: Array | None) -> Self:
        return self if indices is None else self._on(self.table.select(indices))

    @property
    def lead(self) -> "FieldReader":
        """Of the readers that hold the samples, the one that has the most to say of a batch."""
        return self

    def per_sample(self, read: Callable[[Any], Array]) -> Array:
        """`read(reader)`, an array with a row for each sample, of the readers that hold the samples."""
        return read(self)

    def per_entry(self, read: Callable[[Any, BatchPlan], T], batch: BatchPlan) -> T:
        """`read(reader, entries)`, a `Column` with one for each entry, of the readers that hold the entries."""
        return read(self, batch)

    def _on(self, table: Table) -> Self:
        reader = copy.copy(self)
        reader.table = table
        return reader


class Absent(FieldReader):
    """Stands in a mix for a field that one of its parts lacks. It has no size, and reads `None`."""

    def read(self, batch: BatchPlan) -> list[None]:
        return [None] * len(batch)

    def value(self, index: int) -> None:
        return None


def join(readers: Sequence[FieldReader]) -> FieldReader:
    """One reader for the samples of several, numbered through them in order."""
    first = readers[0]
    if first.join_key is not None and all(reader.join_key == first.join_key for reader in readers):
        return first._on(Table.joined([reader.table for reader in readers]))
    return _Dispatcher(readers)


def refuse_unplanned(name: str, found: Array, planned: Array) -> None:
    """For a field whose sizes are drawn."""
    if (wrong := found != planned).any():
        raise ValueError(
            f"this batch was planned with a size of {planned[wrong][0]} for the {name} of a sample that has"
            f" {found[wrong][0]}; plan it from this dataset, with the seed and epoch that its sizes were drawn for"
        )


def part_seed(seed: int, part: int) -> int:
    """Each part numbers its samples from 0, so under one seed the first samples of all would get the same draws."""
    return int(stream_key(seed, 0, f"mix part {part}")) >> 1


class _Dispatcher(FieldReader):
    """For readers with options or draws of their own: each reads its share of a batch in one go."""

    def __init__(self, readers: Sequence[FieldReader]) -> None:
        # Pairs without frames may mix with pairs that have them, and text with dialogues that have images.
        self._readers = readers
        self._lead = max(readers, key=lambda reader: (len(reader.size_names), len(reader.traits())))
        self._firsts = offsets_of([len(reader) for reader in readers])
        self._selection: Array | None = None
        self.name, self.size_names, self.resizable = self._lead.name, self._lead.size_names, self._lead.resizable
        self.truncatable, self.draws = self._lead.truncatable, any(reader.draws for reader in readers)
        self.sample_rate, self.augments = self._lead.sample_rate, any(reader.augments for reader in readers)

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._selection is None else len(self._selection)

    @cached_property
    def stored_sizes(self) -> Array:
        return self._joined_sizes([reader.stored_sizes for reader in self._readers])

    def sizes(self, seed: int, epoch: int) -> Array:
        if not self.draws:
            return self.stored_sizes
        return self._joined_sizes([reader.sizes(part_seed(seed, n), epoch) for n, reader in enumerate(self._readers)])

    def groups(self) -> Array | None:
        return None if self._lead.groups() is None else self.per_sample(lambda reader: reader.groups())

    def traits(self) -> dict[str, object]:
        return self._lead.traits()

    def check_strategy(self, strategy: Strategy) -> None:
        for reader in self._readers:
            reader.check_strategy(strategy)

    def read(self, batch: BatchPlan) -> Any:
        return self.per_entry(lambda reader, entries: reader.read(entries), batch)

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        return self._lead.pad(values, batch)

    def value(self, index: int) -> Any:
        row = index if self._selection is None else int(self._selection[index])
        part = int(self._firsts.searchsorted(row, "right")) - 1
        return self._readers[part].value(row - int(self._firsts[part]))

    def preview(self, entry: BatchPlan) -> Preview:
        previews: list[Preview] = self.per_entry(lambda reader, own: [reader.preview(own)], entry)
        return previews[0]

    def select(self, indices: Array | None) -> Self:
        subset = copy.copy(self)
        if indices is not None:
            subset._selection = indices if self._selection is None else self._selection[indices]
        return subset

    @property
    def lead(self) -> FieldReader:
        return self._lead.lead

    def per_sample(self, read: Callable[[Any], Array]) -> Array:
        return self._joined([reader.per_sample(read) for reader in self._readers])

    def per_entry(self, read: Callable[[Any, BatchPlan], T], batch: BatchPlan) -> T:
        rows = batch.indices if self._selection is None else self._selection[batch.indices]
        parts = self._firsts.searchsorted(rows, "right") - 1
        runs, places = [], []
        for part in np.unique(parts).tolist() or [0]:
            places.append(own := np.flatnonzero(parts == part))
            entries = replace(batch.take(own, rows[own] - self._firsts[part]), seed=part_seed(batch.seed, part))
            runs.append(self._readers[part].per_entry(read, entries))
        values: T = merged(runs, places)
        return values

    def _joined_sizes(self, sizes: list[Array]) -> Array:
        """A part that lacks the field has a size of 0."""
        lacking = bool(self.size_names)
        return self._joined([np.zeros(len(own), np.int32) if lacking and not own.size else own for own in sizes])

    def _joined(self, arrays: list[Array]) -> Array:
        whole = np.concatenate([array for array in arrays if len(array)] or arrays[:1])
        return whole if self._selection is None else whole[self._selection]
