"""The sources of a stream, and a few samples of each as one dataset."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from snugbatch.core.problems import DataError, quote, warn
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.epochs import epoch_sizes, strategy_for
from snugbatch.datasets.measures import counted
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.stored import StoredDataset
from snugbatch.loading.streaming.order import Order
from snugbatch.loading.streaming.phases import Phase
from snugbatch.loading.streaming.position import Cursor, Position
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.errors import OverlongError
from snugbatch.planning.limits import within_limits
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.strategies import Packed, Padded

_SURVEYED_AT_ONCE = 1 << 18
_NOTHING = np.empty(0, np.int64)


class Sources:
    """A stream's stores by name, each with its order."""

    def __init__(self, given: Mapping[str, StoredDataset]) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise TypeError(f"sources must be stores by name, as in {{'web': web, 'code': code}}, not {quote(given)}")
        for name, data in given.items():
            if not isinstance(data, StoredDataset):
                raise TypeError(
                    f"source {quote(name)} is {quote(data)}; it must be an opened store, or a subset of one"
                )
            _refuse_repeats(name, data)
        self.names = list(given)
        self.orders = {name: Order(data) for name, data in given.items()}
        self._empty = {name: data._excerpt(_NOTHING) for name, data in given.items()}
        try:
            #: An empty excerpt, which has the fields and options that the sources share.
            self.kind = self.excerpt({})
        except ValueError as error:
            named = re.sub(r"\bpart (\d+)", lambda part: quote(self.names[int(part[1])]), str(error))
            raise ValueError(named.replace("parts of a Mix", "sources of a Stream")) from None

    def excerpt(self, indices: Mapping[str, Array]) -> "Excerpt":
        parts = {name: self.orders[name].data._excerpt(own) for name, own in indices.items()}
        firsts = offsets_of([len(order.data) for order in self.orders.values()])
        return Excerpt(self._empty | parts, [indices.get(name, _NOTHING) for name in self.names], firsts)

    def fitted(self, phase: Phase) -> Packed | Padded:
        """The phase's strategy, adapted to this kind of data."""
        return cast(Packed | Padded, strategy_for(self.kind, phase.strategy))

    def survey(self, name: str, strategy: Packed | Padded, most: int | None = None) -> tuple[int, int]:
        """Count the tokens that a pass delivers and its samples, up to about `most`. Raises for an overlong one."""
        amount = samples = 0
        for indices in self.orders[name].in_runs(min(most or _SURVEYED_AT_ONCE, _SURVEYED_AT_ONCE)):
            data = self.excerpt({name: indices})
            sizes = data._sizes(data._sized).reshape(len(data), -1)
            lengths = data.within_limits(Pieces(sizes), sizes, strategy)[0].lengths
            samples, amount = samples + len(data), amount + int(counted(data, lengths).sum(dtype=np.int64))
            if amount and most and samples >= most:
                break
        return amount, samples

    def adopt(self, saved: Position, seed: int, shuffle_shards: int) -> Position:
        """Give a saved position a cursor for each of these sources. An absent source keeps its own for its return."""
        cursors = dict(saved.cursors)
        for name, order in self.orders.items():
            fingerprint = order.data._sharded_fingerprint
            if name not in cursors:
                absent = (other for other in cursors if other not in self.orders)
                renamed = next((other for other in absent if cursors[other].fingerprint == fingerprint), None)
                new = Cursor(fingerprint, len(order.data), name, amounts=(0,) * len(saved.stretches))
                cursors[name] = new if renamed is None else cursors.pop(renamed)
            if cursors[name].fingerprint != fingerprint:
                raise DataError(
                    f"source {quote(name)} has changed since the state was saved: its fingerprint was"
                    f" {quote(cursors[name].fingerprint)}, and is {quote(fingerprint)}; open the data as it was, and"
                    " build any new files into a store of their own, which a resume can add as a new source"
                )
            cursors[name] = cursors[name].shuffled_by(seed, shuffle_shards)
        return replace(saved, cursors=cursors)


def _refuse_repeats(name: str, data: StoredDataset) -> None:
    """A store of format 1 only gets a warning, since its runs must go on."""
    if (repeats := data.repeats()) is not None and len(np.unique(repeats)) > 1:
        message = (
            f"source {quote(name)} has repeats from {repeats.min():g} to {repeats.max():g}, but a stream gives each"
            " sample once a pass; use a Loader, or make each data.select(np.flatnonzero(data.repeats() == n)) a source"
            " with a weight of n times its tokens"
        )
        if data._store.manifest.version > 1:
            raise ValueError(message)
        warn(message)


class Excerpt(Mix):
    """Some samples of each source as one dataset. Its batches and messages give the sources' own sample numbers."""

    def __init__(self, parts: Mapping[str, StoredDataset], indices: list[Array], firsts: Array) -> None:
        super().__init__(parts, by="samples")
        #: For each sample, the number of its source, and its index there.
        self.sources = np.repeat(np.arange(len(parts)), list(map(len, indices)))
        self.indices = np.concatenate(indices)
        self._firsts = firsts

    def collate(self, batch: BatchPlan) -> Batch:
        collated = super().collate(batch)
        if isinstance(collated, dict) and "indices" in collated and np.array_equal(collated["indices"], batch.indices):
            collated["indices"] = self._firsts[self.sources[batch.indices]] + self.indices[batch.indices]
        return collated

    def drawn_sizes(self, strategy: Packed | Padded, seed: int, epoch: int) -> Array:
        """The sizes to plan from, `[n, k]`, with any random ones drawn for this seed and epoch."""
        sizes = epoch_sizes(self, strategy_for(self, strategy), seed=seed, epoch=epoch)
        return sizes.reshape(len(self), -1).astype(np.int32 if sizes.max() < 2**30 else np.int64)

    def within_limits(self, pieces: Pieces, sizes: Array, strategy: Packed | Padded) -> tuple[Pieces, Array]:
        """Fit pieces to the strategy's limits. An error lists the overlong samples of the first source with any."""
        try:
            return within_limits(pieces, sizes, strategy)
        except OverlongError as error:
            source = self.sources[error.samples[0]]
            samples = error.samples[self.sources[error.samples] == source]
        indices, firsts = np.unique(self.indices[samples], return_index=True)
        places = dict(zip(indices.tolist(), samples[firsts].tolist(), strict=True))
        named = OverlongError(indices, sizes[samples[firsts]], strategy)
        truncatable = all(self._readers[name].truncatable for name in self._sized)
        named.reword(lambda index: self.place(places[index]), self.size_columns, self._rates, truncatable=truncatable)
        named.add_note(f"They are of the source {quote(self.names[source])}, which may have more.")
        raise named

    def _cited(self, index: int) -> str:
        file, line = self._place(index)
        return f"{file}:{line} (sample {self.indices[index]} of {quote(self.names[self.sources[index]])})"

    def _describe_batch(self, batch: BatchPlan) -> str:
        first = f"sample {self.indices[batch.indices[0]]} of {quote(self.names[self.sources[batch.indices[0]]])}"
        return first if len(batch) == 1 else f"the batch that starts with {first}"
