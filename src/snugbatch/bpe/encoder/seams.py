"""Places inside a word that no merge can cross.

To a vocabulary that knows little of a script, a clause of Chinese or Thai is a long word that never comes again. Cut at
its seams, it is short pieces that the cache knows.
"""

import numpy as np

from snugbatch.bpe.model import Model
from snugbatch.bpe.spans import spans_of
from snugbatch.bpe.splitting.patterns import UNSPLIT
from snugbatch.core.jit import i64, subroutine, u64
from snugbatch.core.types import Array

NO_SEAMS = np.zeros(1 << 16, np.bool_)


def seams_of(model: Model) -> Array:
    """Whether there is a seam between two bytes, by `first << 8 | second`. Only characters are cut apart."""
    if not (model.unit == "byte" or _spells_all(model)) or _merges_odd_tokens(model):
        return NO_SEAMS
    data, starts, ends = spans_of(model.symbols)
    seams = np.ones((256, 256), np.bool_)
    seams[data[ends[model.merges[:, 0]] - 1], data[starts[model.merges[:, 1]]]] = False
    seams[:, 0x80:0xC0] = False
    missing = [byte for byte in range(256) if model.unit == "byte" and byte not in model.alphabet]
    seams[missing, :] = seams[:, missing] = False
    return seams.ravel()


def pattern_of(model: Model) -> str:
    """The model's split. SentencePiece's has none, so for the cache's sake it is split where no merge crosses."""
    if model.pattern != UNSPLIT or not _spells_all(model) or model.whole_words or _merges_odd_tokens(model):
        return model.pattern
    texts = model.symbols
    joining = {texts[left].decode()[-1] for left, right, _ in model.merges.tolist() if texts[right].startswith(b" ")}
    before_spaces = "".join(rf"\x{{{ord(character):x}}}" for character in sorted(joining - {" "}))
    return rf" *(?:[{before_spaces}] +|[^ ])+| +" if before_spaces else r" *[^ ]+| +"


def _spells_all(model: Model) -> bool:
    """Whether it is of SentencePiece's sort, and leaves no character out, which would join those on both sides."""
    return model.marks_spaces and (bool(model.byte_ids) or model.unknown_id is not None)


def _merges_odd_tokens(model: Model) -> bool:
    """Such a token's text does not say what it is merged from. Those of a SentencePiece model's added tokens do."""
    odd = {*model.odd_names, *([] if model.unknown_id is None else [model.unknown_id])}
    odd -= {token.id for token in model.added if model.marks_spaces and token.id != model.unknown_id}
    return bool(np.isin(model.merges, list(odd)).any())


@subroutine
def next_seam(seams: Array, data: Array, position: int, end: int) -> int:
    position += 1
    while position < end and not seams[u64(i64(data[u64(position - 1)]) << 8 | data[u64(position)])]:
        position += 1
    return position
