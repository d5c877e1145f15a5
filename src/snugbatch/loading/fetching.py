"""Downloading the shards of stores at a URL for a `Loader`, which shuffles over all of them and so needs them all."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from snugbatch.datasets.mix import Mix
from snugbatch.datasets.stored import StoredDataset
from snugbatch.planning.plan import Plan
from snugbatch.storage import remote
from snugbatch.storage.shards import Shard

# The shards of this many batches are fetched in the order of need, and the others in the store's order.
_BATCHES_LOOKED_AT = 256


def check_room(data: object) -> None:
    needs = [(store, store.room_for(_shards(part))) for part, store in _remote_parts(data)]
    remote.check_room(needs, "a Loader shuffles over the whole store, so raise the limit, or use a Stream")


def fetch_ahead(data: object, plan: Plan, rank: int, start: int) -> None:
    """Start fetching the shards, those of the first batches first."""
    if not (parts := [part for part, _ in _remote_parts(data)]):
        return
    for batch in islice(plan.batches(rank, start=start), _BATCHES_LOOKED_AT):
        for index in batch.indices.tolist():
            part = data
            while isinstance(part, Mix):
                part, index = part._find(index)
            if isinstance(part, StoredDataset):
                part._table.find(index)[0].fetch_ahead()
    for shard in (shard for part in parts for shard in _shards(part)):
        shard.fetch_ahead()


def _remote_parts(data: object) -> Iterator[tuple[StoredDataset, remote.RemoteStore]]:
    if isinstance(data, Mix):
        for part in data.parts:
            yield from _remote_parts(part)
    elif isinstance(data, StoredDataset) and isinstance(data._store, remote.RemoteStore):
        yield data, data._store


def _shards(data: StoredDataset) -> list[Shard]:
    return [data._table.shards[number] for number in np.flatnonzero(np.diff(data._table.by_shard()[0])).tolist()]
