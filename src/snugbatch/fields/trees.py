"""The trees in a row whose entries share their starts.

An entry's *stretch* is what it does not take from the entry before it. Stretches lie end to end, which is depth first,
and each is cut into nodes where later entries branch off it.
"""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array


@dataclass(frozen=True)
class NeedsPackedAttention:
    """Stands where a shared batch's mask would, so that a model with stock attention fails and learns nothing wrong."""

    def __getattr__(self, name: str) -> NoReturn:
        # An AttributeError, so that code which moves, pins or pickles a batch finds no such method and passes this on.
        raise AttributeError(
            "the samples of this batch share tokens, which the model's attention would get wrong; call "
            "snugbatch.integrations.transformers.use_packed_attention(model) first, or leave share=True out"
        )


def check_shared(pieces: Ragged, shared: Array) -> None:
    """Compare the marked ids themselves, since the plan has seen only their hashes."""
    if (entry := _first_unlike(pieces.values, pieces.offsets, shared)) >= 0:
        raise DataError(
            f"entry {entry} of this batch was planned to share {shared[entry]:,} tokens without loss with the one"
            " before it, but does not have them; if the plan is of this data, build the store again"
        )


def cut_into_nodes(bounds: Array, depths: Array, positions: Array) -> tuple[Array, Array]:
    """Given the stretches' bounds and the depths where they start: the nodes' bounds, and where their subtrees end.

    `positions`, which are within each stretch, become depths.
    """
    starts, ends = np.empty((2, 2 * len(depths) + 1), np.int32)
    first = _cut_into_nodes(bounds, depths, positions.reshape(-1), starts, ends)
    return starts[first:], ends[first:-1]


@kernel
def _first_unlike(values: Array, offsets: Array, shared: Array) -> int:
    """The token after the shared ones must carry no loss either, as a label belongs to the position before it."""
    for entry in range(len(shared)):
        depth = shared[entry]
        if not depth:
            continue
        if not entry or not 0 < depth < min(offsets[entry + 1] - offsets[entry], offsets[entry] - offsets[entry - 1]):
            return entry
        own, other = np.uint64(offsets[entry]), np.uint64(offsets[entry - 1])
        differences, marks = 0, values[own + np.uint64(depth)] & values[other + np.uint64(depth)]
        for j in range(np.uint64(depth)):
            differences |= values[own + j] ^ values[other + j]
            marks &= values[own + j]
        if differences or marks >= 0:
            return entry
    return -1


@kernel
def _cut_into_nodes(bounds: Array, depths: Array, positions: Array, starts: Array, ends: Array) -> int:
    """Nodes are written from the last one back. Returns where the first is."""
    node = len(starts) - 1
    starts[node] = bounds[-1]
    for stretch in range(len(depths) - 1, -1, -1):
        start, top = bounds[stretch], depths[stretch]
        for place in range(np.uint64(start), np.uint64(bounds[stretch + 1])):
            positions[place] += top
        # A node's subtree ends with the first later stretch that branches off above its last token.
        bottom, later = top + bounds[stretch + 1] - start, stretch + 1
        while bottom > top:
            fork = max(depths[later], top) if later < len(depths) else top
            if fork < bottom:
                node, bottom = node - 1, fork
                starts[node], ends[node] = start + fork - top, bounds[later]
            later += 1
    return node
