"""A model, ready to encode."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from snugbatch.bpe.encoder.added import Finder, cut_out, finder_of
from snugbatch.bpe.encoder.pair_table import trie_of
from snugbatch.bpe.encoder.seams import seams_of
from snugbatch.bpe.encoder.tables import Tables, tables_of
from snugbatch.bpe.encoder.words import Workspace, encode_words, new_workspace
from snugbatch.bpe.model import Model
from snugbatch.bpe.names import bytes_named
from snugbatch.bpe.spans import spans_of
from snugbatch.bpe.splitting.automaton import scanner_for
from snugbatch.bpe.splitting.patterns import UNSPLIT
from snugbatch.core.arrays import frozen
from snugbatch.core.ragged import Ragged
from snugbatch.core.randomness import draws
from snugbatch.core.types import Array

# Caches kept between calls. A thread that finds none idle makes its own.
_MOST_IDLE_WORKSPACES = 16


class Encoder:
    """Safe to share between threads."""

    def __init__(self, model: Model) -> None:
        self._scanner = scanner_for(model.pattern)
        tables = tables_of(model)
        if model.whole_words and (words := unreachable_tokens(model, tables)):
            self._tables = tables._replace(whole_words=trie_of(words))
        else:
            self._tables = tables._replace(seams=seams_of(model))
        passes = [[token for token in model.added if token.second_pass == second] for second in (False, True)]
        finders = [(finder_of(tokens), all(token.special for token in tokens)) for tokens in passes if tokens]
        self._all_finders = [finder for finder, _ in finders]
        self._plain_finders = [finder for finder, only_special in finders if not only_special]
        self._idle: list[Workspace] = []

    def encode(
        self, data: Array, starts: Array, ends: Array, allow_special: bool, dropout: float, keys: Array
    ) -> Ragged:
        """The arrays are `frozen`, and the spans lie within the data. `keys` is read only under dropout."""
        finders = self._all_finders if allow_special else self._plain_finders
        return self._around_added(finders, data, starts, ends, allow_special, dropout, keys)

    def _around_added(
        self,
        finders: Sequence[Finder],
        data: Array,
        starts: Array,
        ends: Array,
        allow_special: bool,
        dropout: float,
        keys: Array,
    ) -> Ragged:
        if not finders:
            return self._plain(data, starts, ends, dropout, keys)
        piece_starts, piece_ends, spans, ids = cut_out(finders[0], data, starts, ends, allow_special)
        following_pieces = spans + np.arange(len(spans)) + 1
        if dropout:
            salts = draws(np.uint64(0), piece_starts[following_pieces] - starts[spans])
            keys = frozen(np.insert(keys, spans + 1, keys[spans] ^ salts), np.uint64)
        pieces = self._around_added(finders[1:], data, piece_starts, piece_ends, allow_special, dropout, keys)
        if not len(ids):
            return pieces
        rows = np.arange(len(starts) + 1)
        tokens_before = np.searchsorted(spans, rows)
        values = np.insert(pieces.values, pieces.offsets[following_pieces], ids)
        return Ragged(values, pieces.offsets[rows + tokens_before] + tokens_before)

    def _plain(self, data: Array, starts: Array, ends: Array, dropout: float, keys: Array) -> Ragged:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = new_workspace()
        rows = encode_words(self._tables, self._scanner, workspace, data, starts, ends, dropout, keys)
        if len(self._idle) < _MOST_IDLE_WORKSPACES:
            self._idle.append(workspace)
        return rows


def merge_each(tables: Tables, data: Array, starts: Array, ends: Array, workspace: Workspace | None = None) -> Ragged:
    """Encode each span as one word."""
    return encode_words(tables, scanner_for(UNSPLIT), workspace or new_workspace(), data, starts, ends)


def unreachable_tokens(model: Model, tables: Tables) -> dict[bytes, int]:
    """The words of the vocabulary that the merges do not lead to, with their ids. Added tokens are not words."""
    added = {token.id for token in model.added}
    words = {text: id_ for id_, text in enumerate(model.tokens) if text and id_ not in model.odd_names}
    for id_, name in model.odd_names.items():
        if name and (text := name.encode() if model.unit == "char" else bytes_named(name)):
            words[text] = id_
    rows = merge_each(tables, *spans_of(list(words)))
    firsts = np.append(rows.values, -1)[rows.offsets[:-1]]
    missed = (rows.lengths != 1) | (firsts != list(words.values()))
    return {text: id_ for text, id_ in compress(words.items(), missed) if id_ not in added}
