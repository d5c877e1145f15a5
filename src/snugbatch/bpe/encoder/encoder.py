"""A model, ready to encode."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from snugbatch.bpe.encoder.added import Finder, cut_out, finder_of
from snugbatch.bpe.encoder.pair_table import trie_of
from snugbatch.bpe.encoder.rewriting import rewritten, rewritten_text
from snugbatch.bpe.encoder.seams import pattern_of, seams_of
from snugbatch.bpe.encoder.tables import Tables, tables_of
from snugbatch.bpe.encoder.words import Workspace, encode_words, new_workspace
from snugbatch.bpe.model import Model, Rewrite
from snugbatch.bpe.names import bytes_named
from snugbatch.bpe.spans import Spans, spans_of
from snugbatch.bpe.splitting.automaton import scanner_for
from snugbatch.bpe.splitting.patterns import UNSPLIT
from snugbatch.core.arrays import frozen
from snugbatch.core.ragged import Ragged
from snugbatch.core.randomness import draws
from snugbatch.core.types import Array

# Caches kept between calls. A thread that finds none idle makes its own.
_MOST_IDLE_WORKSPACES = 16
# Above any id.
PREFIXED = 1 << 30


class Encoder:
    """Safe to share between threads."""

    def __init__(self, model: Model) -> None:
        self._scanner = scanner_for(pattern_of(model))
        tables = tables_of(model)
        if model.whole_words and (words := unreachable_tokens(model, tables)):
            self._tables = tables._replace(whole_words=trie_of(words))
        else:
            self._tables = tables._replace(seams=seams_of(model))
        self._all_stages, self._plain_stages = (_stages(model, with_special) for with_special in (True, False))
        self._idle: list[Workspace] = []

    def encode(
        self,
        data: Array,
        starts: Array,
        ends: Array,
        allow_special: bool,
        dropout: float,
        keys: Array,
        *,
        flag_prefixes: bool = False,
    ) -> Ragged:
        """The arrays are `frozen`, and the spans lie within the data. `keys` is read only under dropout.

        With `flag_prefixes`, an id that starts with a space that the text lacks has the bit `PREFIXED`.
        """
        stages = self._all_stages if allow_special else self._plain_stages
        if not stages:
            return self._plain(data, starts, ends, dropout, keys)

        def through(stages: Sequence[Finder | Rewrite], spans: Spans, are_first: Array, keys: Array) -> Ragged:
            if not stages:
                return self._plain(*spans, dropout, keys)
            if isinstance(stages[0], Rewrite):
                spans, prefixed = rewritten(stages[0], spans, are_first)
                rows = through(stages[1:], spans, are_first, keys)
                if flag_prefixes:
                    rows.values[rows.offsets[:-1][prefixed & (rows.lengths > 0)]] |= PREFIXED
                return rows
            data, starts, _ = spans
            piece_starts, piece_ends, owners, ids = cut_out(stages[0], *spans, allow_special)
            following_pieces = owners + np.arange(len(owners)) + 1
            if dropout:
                salts = draws(np.uint64(0), piece_starts[following_pieces] - starts[owners])
                keys = frozen(np.insert(keys, owners + 1, keys[owners] ^ salts), np.uint64)
            pieces = through(
                stages[1:], (data, piece_starts, piece_ends), np.insert(are_first, owners + 1, False), keys
            )
            if not len(ids):
                return pieces
            numbers = np.arange(len(starts) + 1)
            tokens_before = np.searchsorted(owners, numbers)
            values = np.insert(pieces.values, pieces.offsets[following_pieces], ids)
            return Ragged(values, pieces.offsets[numbers + tokens_before] + tokens_before)

        return through(stages, (data, starts, ends), np.ones(len(starts), bool), keys)

    def _plain(self, data: Array, starts: Array, ends: Array, dropout: float, keys: Array) -> Ragged:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = new_workspace()
        rows = encode_words(self._tables, self._scanner, workspace, data, starts, ends, dropout, keys)
        if len(self._idle) < _MOST_IDLE_WORKSPACES:
            self._idle.append(workspace)
        return rows


def _stages(model: Model, with_special: bool) -> list[Finder | Rewrite]:
    """What comes before the split, in the order of Hugging Face's library."""
    rewrites = (model.rewriting.normalizer, model.rewriting.pre_tokenizer) if model.rewriting else (Rewrite(),) * 2
    first, second = ([token for token in model.added if token.second_pass == later] for later in (False, True))
    space = " " * (rewrites[0].prefix is not None)  # The second pass looks for the tokens as the normalizer has them.
    second = [replace(token, text=space + rewritten_text(rewrites[0], token.text)) for token in second]
    stages: list[Finder | Rewrite] = []
    for tokens, rewrite in zip((first, second), rewrites, strict=True):
        stages += [finder_of(tokens)] if any(with_special or not token.special for token in tokens) else []
        stages += [rewrite] if rewrite != Rewrite() else []
    return stages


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
