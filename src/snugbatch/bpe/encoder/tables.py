"""A model as the arrays that kernels read."""

from typing import NamedTuple

import numpy as np

from snugbatch.bpe.encoder.pair_table import PairTable, Trie, insert, new_pair_table, trie_of
from snugbatch.bpe.encoder.seams import NO_SEAMS
from snugbatch.bpe.encoder.spelling import Spelling, spelling_of
from snugbatch.bpe.model import Model
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

NO_MARK, ATTACHED_MARK, SEPARATE_MARK = 0, 1, 2
_MARKS = {None: NO_MARK, "attached": ATTACHED_MARK, "separate": SEPARATE_MARK}


class Tables(NamedTuple):
    spelling: Spelling
    ranks: PairTable
    results: Array  # For each rank.
    first_result: int  # Where `results` just counts up, as after training, this spares reading it. Otherwise 0.
    whole_words: Trie
    seams: Array
    marking: int
    mark: int  # The symbol of the mark alone.
    marked: Array  # Each symbol as it is at the end of a word; -1 if the mark must follow it.
    vocab_size: int
    # The ids that stand for hidden symbol h are row 2h, or row 2h + 1 under dropout.
    stand_ins: Array
    stand_in_offsets: Array


def tables_of(model: Model) -> Tables:
    """With no whole words and no seams: the merges alone."""
    lefts, rights, results = model.merges.T
    texts = model.symbols if model.word_end else []
    reserved = {token.id for token in model.added}
    numbers = {text: symbol for symbol, text in enumerate(texts) if symbol not in reserved}
    marked = [symbol if symbol in reserved else numbers.get(text + b" ", -1) for symbol, text in enumerate(texts)]
    stand_ins = _stand_ins(model)
    return Tables(
        spelling=spelling_of(model),
        ranks=insert(new_pair_table(len(results)), lefts, rights, np.arange(len(results))),
        results=np.array(results, np.int32),
        first_result=int(results[0]) if len(results) and (np.diff(results) == 1).all() else 0,
        whole_words=trie_of({}),
        seams=NO_SEAMS,
        marking=_MARKS[model.word_end],
        mark=numbers.get(b" ", -1),
        marked=np.array(marked, np.int32),
        vocab_size=len(model.tokens),
        stand_ins=stand_ins.values,
        stand_in_offsets=stand_ins.offsets,
    )


def _stand_ins(model: Model) -> Ragged:
    """Dropout stops at symbols that a vocabulary never saw. Those are taken apart again, as subword-nmt does."""
    if not model.hidden:
        return Ragged.from_rows([], np.int32)
    first = len(model.tokens)
    if model.unknown_id is None:
        plain = [[model.byte_ids[byte] for byte in text] for text in model.hidden]
    else:
        plain = [[model.unknown_id]] * len(model.hidden)
    parts = {result: (left, right) for left, right, result in reversed(model.merges.tolist())}
    apart = dict(enumerate(plain, first))
    for symbol in sorted(parts.keys() & apart.keys(), key=lambda symbol: len(model.hidden[symbol - first])):
        apart[symbol] = [id_ for part in parts[symbol] for id_ in apart.get(part, [part])]
    return Ragged.from_rows((row for rows in zip(plain, apart.values(), strict=True) for row in rows), np.int32)
