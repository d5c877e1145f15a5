"""What builds and datasets need of a tokenizer beyond its public methods."""

from collections.abc import Sequence

import numpy as np

from snugbatch.bpe.encoder.encoder import PREFIXED
from snugbatch.bpe.encoder.rewriting import changed_by_nfc
from snugbatch.bpe.encoder.words import NO_KEYS
from snugbatch.bpe.formats import subword_nmt
from snugbatch.bpe.spans import Spans
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.arrays import frozen
from snugbatch.core.checks import fraction, whole_number
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array


def encode_spans(
    tokenizer: Tokenizer,
    data: Array,
    starts: Array,
    ends: Array,
    *,
    allow_special: bool = False,
    dropout: float = 0.0,
    keys: Array | None = None,
) -> Ragged:
    """A row of int32 ids for each `data[start:end]`, on this thread.

    Dropout needs a uint64 key for each span. A row then depends on its text and its key alone.
    """
    dropout = fraction("dropout", dropout)
    if data.dtype != np.uint8 or data.ndim != 1:
        raise TypeError(f"data must be a flat array of uint8, not {data.dtype} of shape {data.shape}")
    starts, ends = frozen(starts, np.int64), frozen(ends, np.int64)
    if starts.ndim != 1 or starts.shape != ends.shape or ((starts < 0) | (ends < starts) | (ends > len(data))).any():
        raise ValueError(f"starts and ends must mark spans within the {len(data):,} bytes of data")
    keys = frozen(np.empty(0) if keys is None else keys, np.uint64)
    if keys.ndim != 1 or (dropout and len(keys) != len(starts)):
        raise ValueError(f"dropout needs a key for each of the {len(starts):,} spans, not {len(keys):,}")
    return tokenizer._encoder.encode(frozen(data, np.uint8), starts, ends, bool(allow_special), dropout, keys)


def is_codes(tokenizer: Tokenizer) -> bool:
    """Whether it came from subword-nmt's codes, which have no ids of their own."""
    return tokenizer._model.word_end is not None


def with_vocabulary(codes: Tokenizer, pieces: Sequence[str], *, unk_id: int = 1) -> Tokenizer:
    """Codes that give a vocabulary's ids: each piece, written as in `su@@ n`, has its position in `pieces`.

    A piece that the vocabulary lacks is `unk_id`. Under dropout it is taken apart into pieces that the vocabulary has,
    and if that fails the word is segmented without dropout, so dropout never adds an unknown token.
    """
    if not is_codes(codes):
        raise ValueError("a vocabulary goes with subword-nmt codes; other tokenizers have their own ids")
    unk_id = whole_number("unk_id", unk_id, minimum=0, maximum=len(pieces) - 1)
    return Tokenizer(subword_nmt.with_vocabulary(codes._model, pieces, unk_id))


def rewrites_text(tokenizer: Tokenizer) -> bool:
    """Whether it normalizes, replaces spaces or adds one."""
    return tokenizer._model.rewriting is not None


def encode_with_lengths(tokenizer: Tokenizer, spans: Spans) -> tuple[Ragged, Array, Array]:
    """Ids with special tokens allowed, the bytes of text that each spells, and the spans for which that is certain."""
    model, spans = (
        tokenizer._model,
        (frozen(spans[0], np.uint8), frozen(spans[1], np.int64), frozen(spans[2], np.int64)),
    )
    flagged = tokenizer._encoder.encode(*spans, True, 0.0, NO_KEYS, flag_prefixes=True)
    ids = flagged.values & ~PREFIXED
    lengths = tokenizer._lengths[ids] - (flagged.values >= PREFIXED)
    certain = np.diff(offsets_of(lengths)[flagged.offsets]) == spans[2] - spans[1]
    if model.word_end or (model.unknown_id is not None and not model.byte_ids):
        certain[:] = False
    elif model.rewriting and model.rewriting.normalizer.nfc:
        certain &= ~changed_by_nfc(*spans)
    return Ragged(ids, flagged.offsets), lengths, certain
