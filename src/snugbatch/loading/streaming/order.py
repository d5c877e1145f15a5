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

# The passes, and the groups, that are cached: a window may span two, and its leftovers may lie in a third.
_CACHE_SIZE = 3


class Group(NamedTuple):
    """Shards whose samples are shuffled together, and fill the places from `first` to `stop`."""

    first: int
    stop: int
    shards: Array
    key: np.uint64


class Order:
    """Maps places in a source's order to its samples, in memory for a few groups, however large the source."""

    def __init__(self, data: StoredDataset) -> None:
        self.data = data
        self._offsets, self._by_shard = data._table.by_shard()
        self._counts = np.diff(self._offsets)
        #: The numbers of the shards that hold any of the samples.
        self.shards = np.flatnonzero(self._counts)
        self._passes: dict[Hashable, Any] = {}
        self._groups: dict[Hashable, Any] = {}

    def indices(self, cursor: Cursor, places: Array) -> Array:
        """The samples at these places, which must be in rising order."""
        indices, done = np.empty(len(places), np.int64), 0
        while done < len(places):
            group = self.group_at(cursor, int(places[done]))
            stop = int(places.searchsorted(group.stop))
            indices[done:stop], done = self._shuffled_samples(group)[places[done:stop] - group.first], stop
        return indices

    def group_at(self, cursor: Cursor, place: int) -> Group:
        number, within = divmod(place, len(self.data))
        _, seed, most = cursor.shuffle_of(number)

        def cut_into_groups() -> tuple[Array, Array, Array]:
            shards = self.shards[permutation(stream_key(seed, number, f"stream/{cursor.key}"), len(self.shards))]
            groups = -(-len(shards) // most)
            bounds = np.arange(groups + 1) * len(shards) // groups
            return shards, bounds, offsets_of(self._counts[shards])[bounds]

        shards, bounds, firsts = _cached(self._passes, (cursor.key, number, seed, most), cut_into_groups)
        group = int(firsts.searchsorted(within, "right")) - 1
        first, stop = (firsts[group : group + 2] + (place - within)).tolist()
        key = stream_key(seed, number, f"stream/{cursor.key}/{most}/{group}")
        return Group(first, stop, shards[bounds[group] : bounds[group + 1]], key)

    def groups_between(self, cursor: Cursor, first: int, stop: int) -> Iterator[Group]:
        while first < stop:
            yield (group := self.group_at(cursor, first))
            first = group.stop

    def in_runs(self, samples: int) -> Iterator[Array]:
        """All sample numbers, in runs of whole shards with about `samples` in each run."""
        cuts = np.unique(
            self._offsets[self._offsets.searchsorted([*range(0, len(self.data), samples), len(self.data)])]
        )
        for first, stop in pairwise(cuts.tolist()):
            yield np.arange(first, stop) if self._by_shard is None else self._by_shard[first:stop]

    def _shuffled_samples(self, group: Group) -> Array:
        def shuffle() -> Array:
            own = ranges(self._offsets[group.shards], self._counts[group.shards])
            return narrowest(own if self._by_shard is None else self._by_shard[own])[permutation(group.key, len(own))]

        indices: Array = _cached(self._groups, group.key, shuffle)
        return indices


def _cached(cache: dict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    """Look up a key in a small LRU cache. Threads may share it: at worst they make a value twice."""
    if (value := cache.pop(key, None)) is None:
        value = make()
    cache[key] = value
    for old in list(cache)[:-_CACHE_SIZE]:
        cache.pop(old, None)
    return value
