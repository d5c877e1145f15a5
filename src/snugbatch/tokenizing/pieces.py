"""Text in subword-nmt's pieces, where `@@` ends each piece but a word's last, and segmenting it anew."""

import numpy as np

from snugbatch.bpe.encoding import encode_spans, is_codes
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core import utf8
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.tokenizing.encoders import Encoder
from snugbatch.tokenizing.framing import framed
from snugbatch.tokenizing.vocabulary import WordEncoder

#: Starts the source of a pair that SLTUNET takes from machine translation. It stays one token.
TAG = "<aug>"


def has_codes(encoder: Encoder) -> bool:
    return isinstance(encoder.tokenizer, Tokenizer) and is_codes(encoder.tokenizer) if encoder.merger else False


def rejoined(text: str) -> str:
    """`su@@ e@@ d warm` gives `sued warm`."""
    return text.replace("@@ ", "")


def decoded(encoder: Encoder, ids: Array, *, segmented: bool) -> str:
    """Ids as text, with a vocabulary's pieces joined."""
    text = encoder.decode(ids)
    return rejoined(text) if isinstance(encoder, WordEncoder) and (segmented or encoder.codes) else text


def segment(
    encoder: Encoder, texts: Ragged, *, may_have_tags: bool, dropout: float = 0.0, keys: Array | None = None
) -> Ragged:
    """Encode whole texts in UTF-8, with BPE dropout if asked, for which `keys` has a random key for each."""
    data, starts, ends = utf8.as_spans(texts)
    tagged = _are_tagged(texts) if may_have_tags else np.zeros(len(texts), bool)
    starts = starts + len(TAG) * tagged
    if encoder.merger is None:
        ids = encoder.encode(data, starts, ends, allow_special=False)
    else:
        ids = encode_spans(encoder.merger, data, starts, ends, dropout=dropout, keys=keys)
    return framed(ids, _tag_ids(encoder), (), tagged) if tagged.any() else ids


def _are_tagged(texts: Ragged) -> Array:
    tagged: Array = texts.lengths >= len(TAG)
    starts, lengths = texts.offsets[:-1][tagged], texts.lengths[tagged]
    heads = texts.values.take(starts[:, None] + np.arange(len(TAG) + 1), mode="clip")
    is_followed_by_blank = (lengths == len(TAG)) | (heads[:, -1] <= ord(" "))
    tagged[tagged] = (heads[:, :-1] == list(TAG.encode())).all(axis=1) & is_followed_by_blank
    return tagged


def _tag_ids(encoder: Encoder) -> list[int]:
    if isinstance(encoder, WordEncoder):
        return [encoder.vocabulary.id_of(TAG)]
    ids: list[int] = encoder.encode_texts([TAG], allow_special=True).values.tolist()
    return ids
