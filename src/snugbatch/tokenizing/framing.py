"""The tokens around a text, such as BOS and EOS: putting them there, and keeping the closing ones through a cut."""

from collections.abc import Sequence

import numpy as np

from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array


def framed(ids: Ragged, prefix: Sequence[int], suffix: Sequence[int], where: Array | None = None) -> Ragged:
    """Each row of marked ids, or those `where` says, between the two. An added token has its neighbour's loss flag."""
    if not (len(prefix) or len(suffix)):
        return ids
    where = np.ones(len(ids), bool) if where is None else where
    offsets = ids.offsets + offsets_of(where) * (len(prefix) + len(suffix))
    wide = max(*prefix, *suffix, 0) > np.iinfo(ids.values.dtype).max
    values, is_own = np.empty(offsets[-1], np.int64 if wide else ids.values.dtype), np.ones(offsets[-1], bool)
    filled = ids.lengths[where] > 0
    ends = [
        (prefix, offsets[:-1][where], ids.offsets[:-1][where]),
        (suffix, offsets[1:][where] - len(suffix), ids.offsets[1:][where] - 1),
    ]
    for tokens, places, neighbours in ends:
        untrained = np.zeros(len(places), bool)
        untrained[filled] = ids.values[neighbours[filled]] < 0
        for shift, token in enumerate(tokens):
            values[places + shift] = np.where(untrained, ~token, token)
            is_own[places + shift] = False
    values[is_own] = ids.values
    return Ragged(values, offsets)


def close_again(pieces: Ragged, cut: Array, closing: Sequence[int]) -> None:
    """End the rows `cut` with the `closing` tokens, in place. They carry no loss: the text did not stop there."""
    for back, token in enumerate(reversed(closing), 1):
        places = pieces.offsets[cut[pieces.lengths[cut] >= back] + 1] - back
        pieces.values[places] = ~token
