"""A source's endless order. Saved positions count in it, so it must never change.

In each pass the shards come in a random order. They are cut into *groups* of about equal size and at most
`shuffle_shards`, and the samples of a group come in a random order.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.arrays import narrowest
from snugbatch.core.ragged import offsets_of, ranges
from snugbatch.core.randomness import permutation, stream_key
from snugbatch.core.types import Array
from snugbatch.datasets.stored import StoredDataset
from snugbatch.loading.streaming.position import Cursor

# Of passes, and of groups: a window may span two, and what it carries may lie in a third.
_REMEMBERED = 3


class Group(NamedTuple):
    """Shards whose samples are mixed. These take the places from `first` to `stop`."""

    first: int
    stop: int
    shards: Array
    key: np.uint64


class Order:
    """Takes memory for a few groups, however large the source."""

    def __init__(self, data: StoredDataset) -> None:
        self.data = data
        self._offsets, self._by_shard = data._table.by_shard()
        self._counts = np.diff(self._offsets)
        #: The numbers of those that hold any of the samples.
        self.shards = np.flatnonzero(self._counts)
        self._passes: dict[Hashable, Any] = {}
        self._groups: dict[Hashable, Any] = {}

    def indices(self, cursor: Cursor, places: Array) -> Array:
        """The samples at these places, which rise."""
        indices, done = np.empty(len(places), np.int64), 0
        while done < len(places):
            group = self.group_at(cursor, int(places[done]))
            stop = int(places.searchsorted(group.stop))
            indices[done:stop], done = self._mixed(group)[places[done:stop] - group.first], stop
        return indices

    def group_at(self, cursor: Cursor, place: int) -> Group:
        number, within = divmod(place, len(self.data))
        _, seed, most = cursor.shuffle_of(number)

        def cut_into_groups() -> tuple[Array, Array, Array]:
            shards = self.shards[permutation(stream_key(seed, number, f"stream/{cursor.key}"), len(self.shards))]
            groups = -(-len(shards) // most)
            bounds = np.arange(groups + 1) * len(shards) // groups
            return shards, bounds, offsets_of(self._counts[shards])[bounds]

        shards, bounds, firsts = _remembered(self._passes, (cursor.key, number, seed, most), cut_into_groups)
        group = int(firsts.searchsorted(within, "right")) - 1
        first, stop = (firsts[group : group + 2] + (place - within)).tolist()
        key = stream_key(seed, number, f"stream/{cursor.key}/{most}/{group}")
        return Group(first, stop, shards[bounds[group] : bounds[group + 1]], key)

    def groups_between(self, cursor: Cursor, first: int, stop: int) -> Iterator[Group]:
        while first < stop:
            yield (group := self.group_at(cursor, first))
            first = group.stop

    def in_runs(self, samples: int) -> Iterator[Array]:
        """All the indices, in runs of whole shards that have about so many."""
        cuts = np.unique(
            self._offsets[self._offsets.searchsorted([*range(0, len(self.data), samples), len(self.data)])]
        )
        for first, stop in pairwise(cuts.tolist()):
            yield np.arange(first, stop) if self._by_shard is None else self._by_shard[first:stop]

    def _mixed(self, group: Group) -> Array:
        def mix() -> Array:
            own = ranges(self._offsets[group.shards], self._counts[group.shards])
            return narrowest(own if self._by_shard is None else self._by_shard[own])[permutation(group.key, len(own))]

        indices: Array = _remembered(self._groups, group.key, mix)
        return indices


def _remembered(memory: dict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    """Threads may share `memory`: at worst they make a value twice."""
    if (value := memory.pop(key, None)) is None:
        value = make()
    memory[key] = value
    for old in list(memory)[:-_REMEMBERED]:
        memory.pop(old, None)
    return value
