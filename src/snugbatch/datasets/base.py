"""What snugbatch's own datasets share: they are readers of fields, from which sizes, subsets and batches follow."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.caches import DropsCaches
from snugbatch.core.checks import position, whole_number
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import count, quote
from snugbatch.core.types import Array, Batch
from snugbatch.datasets import splitting
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.sequences import Sequences
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.shards import KEY, SUBJECT

NO_SHARING = "share is for Tokens and Preferences; leave it out"


class Cost(NamedTuple):
    """Something that a plan costs a kind of data: a figure for the report, and perhaps a warning before training."""

    name: str
    samples: int
    warning: str | None = None


class BaseDataset(DropsCaches, ABC):
    """Samples have an *index* in this dataset and a *row* in what it was selected from; at first the two are equal.

    A `Mix` has its parts' readers joined, and leaves the rest to its `_lead`. So the lead's methods are given the
    `data` to work on: itself, or the mix.
    """

    kind: str
    #: Names for the columns of `sizes()`, and those of them that a single budget or `max_length` covers.
    size_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    #: The readers that give those columns.
    _sized: tuple[str, ...]
    #: Whether it was computed from photos, and so counts in a mix as they do.
    _stands_for_photos = False
    #: Whether its samples have keys and subjects.
    _has_hashes = False

    def __init__(self, length: int, fingerprint: str) -> None:
        self._length = length
        self._selection: Array | None = None
        self.fingerprint = fingerprint
        #: By the seed and the `by` of the splits that it came from, the places that it covers.
        self._ranges: dict[tuple[int, object], splitting.Ranges] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._sample(position("sample", index, len(self)))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {count(len(self), 'sample')}>"

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """One size a sample, or one row of `size_columns`, after that epoch's draws."""
        return self._sizes(
            self._sized, (whole_number("seed", seed, minimum=None), whole_number("epoch", epoch, minimum=None))
        )

    def repeats(self) -> Array | None:
        """How often each sample appears in an epoch; `None` for once each."""
        return None

    def groups(self) -> Array | None:
        """A number for each sample, if not all can share a batch: only those with the same number do."""
        return self._groups

    def collate(self, batch: BatchPlan) -> Batch:
        """Read the samples that `batch` names and put them together."""
        return self._lead._collate(self, batch)

    def place(self, index: int) -> tuple[str, int | None]:
        """The file and line that a sample came from."""
        return self._place(position("sample", index, len(self)))

    def select(self, indices: ArrayLike) -> Self:
        """These samples, in this order, without copying them. A boolean mask works too."""
        chosen = _checked_indices(indices, len(self))
        return self._subset(chosen, chosen.astype("<i8"))

    def split(
        self, held_out: float, *, seed: int = 0, by: str | ArrayLike | None = None, augment: bool = False
    ) -> tuple[Self, Self]:
        """`(train, validation)`, where `held_out` is about the share of samples in the second, or their number.

        Samples of one subject, such as a photo or a prompt, stay together. Under a share, a subject is on the same side
        whatever is added, removed or mixed. `by` gives other subjects: a kept field's name, or one value a sample.
        The second part has no random changes, such as a flip, unless `augment` is set. Splitting a part again
        divides it further.
        """
        amount, seed = splitting.checked_amount(held_out, len(self)), whole_number("seed", seed, minimum=None)
        has_subjects = np.ones(len(self), bool) if by is not None else self._per_source(_has_subjects)
        if has_subjects.any():
            train, validation = self._split_by_subject(amount, seed, by, has_subjects)
        else:
            is_held_out = splitting.by_position(len(self), amount, seed)
            train, validation = self.select(~is_held_out), self.select(is_held_out)
        return train, validation if augment else validation._unaugmented()

    def overlap(self, other: "BaseDataset") -> Array:
        """The indices of the samples whose subject is also in `other`."""
        if not isinstance(other, BaseDataset):
            raise TypeError(f"overlap needs a store, a part of one or a Mix, not {quote(other)}")
        ours, theirs = self._subjects(), other._subjects()
        if ours is None or theirs is None:
            lacking = self if ours is None else other
            raise ValueError(f"{lacking!r} has samples without subjects; build a store of them into a new folder")
        return splitting.shared(ours, theirs)

    def column(self, name: str) -> Array:
        """A kept `Value` of all samples, for instance to `select` by."""
        return self._per_source(lambda source: source._column(name))

    @property
    @abstractmethod
    def _readers(self) -> dict[str, FieldReader]:
        """By name, for this dataset's samples, each field that its batches have."""

    @abstractmethod
    def _sample(self, index: int) -> Any:
        """What `data[i]` gives."""

    def _place(self, index: int) -> tuple[str, int | None]:
        return f"sample {self._row(index)}", None

    def _subset(self, chosen: Array, identity: Array) -> Self:
        subset = copy.copy(self)
        subset._length = len(chosen)
        subset._selection = chosen if self._selection is None else self._selection[chosen]
        subset.fingerprint = digest_bytes(self.fingerprint.encode(), identity)
        return subset

    def _split_by_subject(self, amount: float, seed: int, by: Any, has_subjects: Array) -> tuple[Self, Self]:
        """Each source of a mix that has no subjects is split by position, as it would be alone."""
        if by is None:
            subjects = self._per_source(_subjects_or_zeros)
        else:
            subjects = splitting.hash_values(self.column(by) if isinstance(by, str) else by, len(self))
        is_held_out, keyed = np.zeros(len(self), bool), slice(None) if has_subjects.all() else has_subjects
        if not has_subjects.all():
            sources, share = self._sources(), amount / len(self) if isinstance(amount, int) else amount
            for own in (sources == source for source in np.unique(sources[~has_subjects])):
                is_held_out[own] = splitting.by_position(int(own.sum()), share, seed)
        if isinstance(amount, int):
            amount = int(np.clip(amount - is_held_out.sum(), 0, has_subjects.sum()))

        def cite(index: int) -> str:
            return self._cited(int(np.flatnonzero(has_subjects)[index]))

        draw = seed, by if isinstance(by, str) else by is None
        ranges = self._ranges.get(draw, splitting.ALL_PLACES)
        is_held_out[keyed], *ranges_by_side = splitting.by_subject(subjects[keyed], amount, seed, ranges, cite)
        parts = [self._subset(np.flatnonzero(mask), np.packbits(mask)) for mask in (~is_held_out, is_held_out)]
        for part, own_ranges in zip(parts, ranges_by_side, strict=True):
            part._ranges = {**self._ranges, draw: own_ranges}
        return parts[0], parts[1]

    def _unaugmented(self) -> Self:
        """The same samples with no random change."""
        return self

    def _hashes(self, column: str) -> Array | None:
        """Each sample's key or subject, if all have one."""
        return None

    def _keys(self) -> Array | None:
        """For each sample, the hash of what is stored of it."""
        return self._hashes(KEY)

    def _subjects(self) -> Array | None:
        """For each sample, the hash of what a held-out one must not share with it."""
        return self._hashes(SUBJECT)

    def _column(self, name: str) -> Array:
        raise ValueError(f"{self!r} has no kept Value called {quote(name)}; build a store with keep=[{quote(name)}]")

    def _per_source(self, read: Callable[[Any], Array]) -> Array:
        """`read(source)`, an array with a row for each sample, of each dataset in this one that is no mix."""
        return read(self)

    def _sources(self) -> Array:
        """The number of each sample's source."""
        return np.zeros(len(self), np.int32)

    def _cited(self, index: int) -> str:
        """A sample as a warning names it."""
        file, line = self._place(index)
        return f"{file}:{line} (sample {index})"

    def _traits(self) -> dict[str, object]:
        """What the parts of a `Mix` must agree on."""
        own = (item for reader in self._readers.values() for item in reader.traits().items())
        return {"kind": self.kind, "fields": sorted(self._readers), **dict(own)}

    def _fit(self, data: "BaseDataset", strategy: Strategy) -> Strategy:
        """The strategy as this kind must have it, or a `ValueError`. Fitting it twice changes nothing."""
        for reader in data._readers.values():
            reader.check_strategy(strategy)
        return strategy

    def _sharing_obstacle(self) -> str | None:
        """Why these samples cannot be packed with `share`, and what to do; `None` if they can."""
        return NO_SHARING

    def _sequences(self, data: "BaseDataset", strategy: Strategy) -> Sequences:
        """For a kind that can be packed with `share`, or in pairs."""
        return Sequences()

    def _collate(self, data: "BaseDataset", batch: BatchPlan) -> Batch:
        return {**data._padded(batch, data._readers), **bookkeeping(batch)}

    def _costs(self, data: "BaseDataset", plan: Plan) -> list[Cost]:
        return []

    @property
    def _lead(self) -> "BaseDataset":
        return self

    @property
    def _rates(self) -> dict[str, int]:
        """The samples a second of each field of sound."""
        return {name: reader.sample_rate for name, reader in self._readers.items() if reader.sample_rate}

    def _row(self, index: int) -> int:
        return index if self._selection is None else int(self._selection[index])

    def _parts_of(self, indices: Array) -> Array:
        """Which part of a `Mix` each of these samples is from."""
        return np.zeros(len(indices), np.int64)

    def _planned(self, strategy: Strategy) -> Sequence[str]:
        """The readers whose sizes a strategy plans by. Aspect buckets know only the first picture's."""
        if strategy.resizes and len(self._sized) > 1:
            return [name for name in self._sized if self._readers[name].resizable][:1]
        return self._sized

    def _sizes(self, names: Sequence[str], draws: tuple[int, int] | None = None) -> Array:
        """Of those readers, under the draws of a seed and an epoch, or as they are stored."""
        readers = map(self._readers.__getitem__, names)
        sizes = [reader.stored_sizes if draws is None else reader.sizes(*draws) for reader in readers]
        return np.column_stack(sizes) if len(sizes) > 1 else sizes[0] if sizes else np.ones(len(self), np.int32)

    def _padded(self, batch: BatchPlan, names: Iterable[str]) -> Batch:
        """Those fields, each under its own keys."""
        padded: Batch = {}
        for name in names:
            reader, entries = self._readers[name], self._entries(batch, name)
            own = reader.pad(reader.read(entries), entries)
            padded |= {key: value for key, value in own.items() if key == name or key not in padded}
        return padded

    def _entries(self, batch: BatchPlan, name: str) -> BatchPlan:
        """The batch plan with one field's sizes alone. A field that was not planned by comes whole."""
        reader, planned = self._readers[name], self._planned(batch.strategy)
        if not reader.size_names or tuple(planned) == (name,) or (reader.resizable and batch.strategy.resizes):
            return batch
        if name in planned:
            first = sum(len(self._readers[other].size_names) for other in planned[: planned.index(name)])
            own = slice(first, first + len(reader.size_names))
            if not batch.strategy.pads or len(batch.shape) < own.stop:
                raise ValueError(
                    f"a batch of {self.kind} must be planned with Padded on {', '.join(self.size_columns)}"
                )
            return replace(batch, lengths=batch.lengths[:, own], sizes=batch.sizes[:, own], shape=batch.shape[own])
        sizes = reader.stored_sizes[batch.indices].astype(np.int64).reshape(-1, len(reader.size_names))
        shape, whole = tuple(sizes.max(axis=0, initial=0).tolist()), np.zeros(len(batch), bool)
        return replace(batch, lengths=sizes, sizes=sizes, shape=shape, truncated=whole, starts=None, row_offsets=None)

    @cached_property
    def _groups(self) -> Array | None:
        keys = (reader.groups() for reader in self._readers.values())
        varying = [key for key in keys if key is not None and (key != key[:1]).any()]
        return np.unique(np.column_stack(varying), axis=0, return_inverse=True)[1].reshape(-1) if varying else None


def truncation_cost(data: BaseDataset, name: str, samples: Array, effect: str, noun: str = "sample") -> Cost:
    """`effect` says how truncation leaves those samples, as in "with no target"."""
    if not len(samples):
        return Cost(name, 0)
    warning = (
        f"truncation leaves {count(len(samples), noun)} {effect}, the first at {data._cited(int(samples[0]))};"
        f" raise the length limit, or leave such {noun}s out with overlong='skip'"
    )
    return Cost(name, len(samples), warning)


def bookkeeping(batch: BatchPlan) -> Batch:
    """The keys that say which samples a batch holds, and which of them count."""
    return {"indices": batch.indices.astype(np.int64), "loss_weights": (~batch.filler).astype(np.float32)}


def kept_keys(collated: Batch, names: Iterable[str]) -> Batch:
    """Those fields' keys, for a layout that renames the others."""
    return {key: collated[key] for name in names for key in (name, f"{name}_lengths") if key in collated}


def _has_subjects(source: BaseDataset) -> Array:
    return np.full(len(source), source._has_hashes)


def _subjects_or_zeros(source: BaseDataset) -> Array:
    subjects = source._subjects()
    return np.zeros(len(source), np.uint64) if subjects is None else subjects


def _checked_indices(indices: ArrayLike, length: int) -> Array:
    chosen = np.asarray(indices)
    if chosen.dtype == bool and chosen.shape == (length,):
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(f"indices must be a list of whole numbers or a mask of {length:,}, not {quote(indices)}")
    outside = (chosen < -length) | (chosen >= length)
    if outside.any():
        raise IndexError(f"sample {chosen[outside][0]} is out of range: there are {length:,}")
    return chosen.astype(np.int64) % max(length, 1)
