"""The hashes of each sample's starts, from which `share` is planned.

Two samples can share up to a depth at which both have a hash. So the depths follow from the tokens before them: each
added token, which is how a template ends a turn, and a ladder of depths for what differs within a turn. The last is
one token short of the first target. Saved states replay plans, so which depths these are must never change.
"""

from collections.abc import Sequence

import numpy as np

from snugbatch.core.arrays import narrowest
from snugbatch.core.jit import kernel
from snugbatch.core.ragged import Ragged
from snugbatch.core.randomness import mix
from snugbatch.core.types import Array
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.sequences import Prefixes
from snugbatch.storage.shards import PREFIX_PARTS, Shard
from snugbatch.storage.store import Store

# A shorter start is not worth a node. The ladder is 32, 48, 64, 96, 128 and so on.
_LEAST_DEPTH, _FIRST_RUNG = 8, 32
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def prefix_columns(ids: Ragged, added_ids: Sequence[int]) -> dict[str, Ragged]:
    """Hash rows of marked ids."""
    is_added = np.zeros(max(added_ids, default=0) + 1, bool)
    is_added[list(added_ids)] = True
    offsets, room = np.zeros(len(ids) + 1, np.int64), 16 * len(ids)
    while True:
        hashes, depths = np.empty(room, np.uint64), np.empty(room, np.int64)
        made = _hash_prefixes(ids.values, ids.offsets, is_added, hashes, depths, offsets)
        if made <= room:
            columns = Ragged(hashes[:made], offsets), Ragged(narrowest(depths[:made]), offsets)
            return dict(zip(PREFIX_PARTS, columns, strict=True))
        room = made


def read_prefixes(ids: FieldReader) -> Prefixes:
    """Those of a field of ids, in one store or several. A shard in which all tokens carry loss has none."""
    hashes, depths, ends, closing = [np.empty(0, np.uint64)], [np.empty(0, np.uint8)], [0], [1]

    def bounds_in(reader: IdsReader) -> Array:
        names = [reader.column(part) for part in PREFIX_PARTS]

        def starts_in(shard: Shard) -> Array:
            if not shard.has(names[0]):
                return np.zeros(len(shard), np.int64)
            own, deep = map(shard.lists, names)
            if not np.array_equal(own.offsets, deep.offsets):
                raise ValueError(f"{' and '.join(names)} differ in their lengths")
            hashes.append(own.values)
            depths.append(deep.values)
            ends.append(ends[-1] + len(own.values))
            starts: Array = ends[-2] + own.offsets[:-1]
            return starts

        def counts_in(shard: Shard) -> Array:
            return np.diff(shard.offsets(names[0])) if shard.has(names[0]) else np.zeros(len(shard), np.int64)

        closing.append(len(reader.closing))
        starts = reader.table.per_row(starts_in, np.int64)
        return np.column_stack([starts, starts + reader.table.per_row(counts_in, np.int64)])

    bounds = ids.per_sample(bounds_in)
    return Prefixes(bounds, np.concatenate(hashes), np.concatenate(depths).astype(np.int32), max(closing))


def lack_of_prefixes(store: Store) -> str | None:
    """What to tell someone who asks for `share`, if the store has no hashes."""
    if store.manifest.version > 1:
        return None
    return f"share needs hashes that {store.path} lacks; build its input again, into a new folder"


@kernel
def _hash_prefixes(values: Array, rows: Array, is_added: Array, hashes: Array, depths: Array, offsets: Array) -> int:
    """Returns how many hashes there are, though they may not all have had room."""
    made = 0
    for row in range(len(rows) - 1):
        start = stop = rows[row]
        while stop < rows[row + 1] and values[stop] < 0:
            stop += 1
        state, rung = _MULTIPLIER, _FIRST_RUNG
        for depth in range(1, stop - start):
            token = ~np.int64(values[start + depth - 1])
            state = (state ^ (state >> np.uint64(32)) ^ np.uint64(token)) * _MULTIPLIER + np.uint64(1)
            ends_turn = depth >= _LEAST_DEPTH and token < len(is_added) and is_added[token]
            if ends_turn or depth == rung or depth == stop - start - 1:
                if made < len(hashes):
                    hashes[made], depths[made] = mix(state), depth
                made += 1
            if depth == rung:
                rung += rung // 3 if rung % 3 == 0 else rung // 2
        offsets[row + 1] = made
    return made
