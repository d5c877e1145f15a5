"""How well tokenizers suit a text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from snugbatch.bpe.encoding import encode_spans, is_codes
from snugbatch.bpe.splitting.words import word_ends
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.arrays import frozen
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array

_BETWEEN_WHITESPACE = r"\s*\S+\s*|\s+"
_SAMPLE_CHARACTERS = 100


@dataclass(frozen=True)
class Stats:
    vocab_size: int
    characters: int
    words: int
    tokens: int
    characters_per_token: float
    tokens_per_word: float
    byte_fallback: float  # The share of tokens that are fallback bytes, or that hold part of a character.
    unused_ids: int
    sample: list[str]


def compare(tokenizers: Sequence[Tokenizer], blocks: Iterable[Ragged]) -> list[Stats]:
    """`blocks` hold texts as rows of UTF-8.

    Words are what lies between whitespace. The sample is the start of the first record that is long enough.
    """
    uses = [np.zeros(tokenizer.vocab_size, np.int64) for tokenizer in tokenizers]
    characters, words, sample = 0, 0, ""
    for block in blocks:
        offsets = frozen(block.offsets, np.int64)
        spans = frozen(block.values, np.uint8), offsets[:-1], offsets[1:]
        characters_before = offsets_of(block.values & 0xC0 != 0x80)
        lengths = np.diff(characters_before[offsets])
        characters += int(lengths.sum())
        words += len(word_ends(_BETWEEN_WHITESPACE, *spans).values)
        if len(block) and len(sample) < lengths.max() and len(sample) < _SAMPLE_CHARACTERS:
            sample = block[int(lengths.clip(max=_SAMPLE_CHARACTERS).argmax())].tobytes().decode()[:_SAMPLE_CHARACTERS]
        for tokenizer, counts in zip(tokenizers, uses, strict=True):
            counts += np.bincount(encode_spans(tokenizer, *spans).values, minlength=len(counts))
    if not characters:
        raise DataError("there is no text to measure on: the input is empty or blank")
    return [
        _stats(tokenizer, counts, characters, words, sample) for tokenizer, counts in zip(tokenizers, uses, strict=True)
    ]


def pieces(tokenizer: Tokenizer, ids: Array) -> list[str]:
    """The text of each token. Tokens that share a character are joined."""
    texts, unfinished = [], b""
    for id_ in ids.tolist():
        unfinished += tokenizer._model.tokens[id_] or b""
        if _is_whole(unfinished):
            texts.append(unfinished.decode())
            unfinished = b""
    return texts


def marked_pieces(tokenizer: Tokenizer, ids: Array) -> str:
    """The tokens with their boundaries shown: `su@@ n` for subword-nmt's codes, and otherwise `su|n`."""
    if is_codes(tokenizer):
        marked = "".join(piece if piece.endswith(" ") else piece + "@@ " for piece in pieces(tokenizer, ids))
        return marked.replace("@@  ", " ").removesuffix(" ")
    return "|".join(pieces(tokenizer, ids))


def _stats(tokenizer: Tokenizer, uses: Array, characters: int, words: int, sample: str) -> Stats:
    model = tokenizer._model
    is_fallback = np.array([not _is_whole(token or b"") for token in model.tokens])
    is_fallback[list(set(model.byte_ids) - set(model.alphabet.values()))] = True
    tokens = int(uses.sum())
    return Stats(
        vocab_size=tokenizer.vocab_size,
        characters=characters,
        words=words,
        tokens=tokens,
        characters_per_token=characters / max(tokens, 1),
        tokens_per_word=tokens / words,
        byte_fallback=int(uses[is_fallback].sum()) / max(tokens, 1),
        unused_ids=int((uses == 0).sum()),
        sample=pieces(tokenizer, tokenizer.encode(sample)),
    )


def _is_whole(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text
