"""One side of a translation, or a line's label: ids by a vocabulary, a tokenizer, or codes with a vocabulary."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.problems import Problems, quote
from snugbatch.inputs.files import portable_name
from snugbatch.tokenizing.alphabet import END, PAD, START, Alphabet
from snugbatch.tokenizing.encoders import Encoder, OwnEncoder
from snugbatch.tokenizing.pieces import has_codes
from snugbatch.tokenizing.tokenization import Tokenization
from snugbatch.tokenizing.tokenizers import Conventions, open_tokenizer
from snugbatch.tokenizing.vocabulary import EOS_ID, PAD_ID, Vocabulary, WordEncoder, read_tokens, special_ids

_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__[a-z]{2,3}__")


def side(
    encoder: Encoder | None, prefix: Sequence[int], suffix: Sequence[int], pad_id: int, learns: Any = None
) -> Tokenization:
    conventions = Conventions(pad_id=pad_id, prefix=tuple(prefix), suffix=tuple(suffix))
    return Tokenization(encoder, conventions, learns=learns, keeps_text=True)


def by_alphabet(characters: str | None) -> Tokenization:
    """`None` has the alphabet learnt."""
    if characters is None:
        return side(None, [START], [END], PAD, learns="characters")
    return side(Alphabet(characters), [START], [END], PAD)


def by_tokenizer(given: object, *, as_target: bool) -> Tokenization:
    """Each text ends in the tokenizer's EOS, if it has one."""
    encoder, conventions = open_tokenizer(given, as_target=as_target)
    eos = () if conventions.eos_id is None else (conventions.eos_id,)
    pad_id = (conventions.eos_id or 0) if conventions.pad_id is None else conventions.pad_id
    return side(encoder, conventions.prefix, conventions.suffix or eos, pad_id)


def open_side(
    name: str, tokenizer: Any, vocab: Any, problems: Problems, *, encoding: str | None, keep_ids: bool
) -> Tokenization:
    """From the options `NAME_tokenizer` and `NAME_vocab`. Either may be the `Tokenization` that another store lends."""
    if tokenizer is not None and not isinstance(tokenizer, Tokenization):
        tokenizer = by_tokenizer(tokenizer, as_target=name == "target")
    if vocab is not None and not isinstance(vocab, Tokenization):
        vocab = _by_vocabulary(_vocabulary(name, vocab, problems, encoding, keep_ids))
    if tokenizer is None or vocab is None or not isinstance(vocab.encoder, WordEncoder):
        return tokenizer or vocab or side(None, (), [EOS_ID], PAD_ID, learns="words")
    codes = tokenizer.encoder.codes if isinstance(tokenizer.encoder, WordEncoder) else tokenizer.encoder
    if codes is not None and not has_codes(codes):
        raise ValueError(
            f"{name}_tokenizer has ids of its own, so leave out {name}_vocab; only subword-nmt codes take a vocabulary"
        )
    return _by_vocabulary(vocab.encoder.vocabulary, codes)


def language_of(side: Tokenization) -> str | None:
    """The code that a multilingual model puts round each text."""
    if side.encoder is None:
        return None
    tokens = (side.encoder.decode(np.array([number])).strip() for number in (*side.conventions.prefix, *side.suffix))
    return next(filter(_LANGUAGE_CODE.fullmatch, tokens), None)


def _by_vocabulary(vocabulary: Vocabulary, codes: OwnEncoder | None = None) -> Tokenization:
    return side(WordEncoder(vocabulary, codes), (), [vocabulary.eos_id], vocabulary.pad_id)


def _vocabulary(name: str, given: object, problems: Problems, encoding: str | None, keep_ids: bool) -> Vocabulary:
    tokens = _listed_tokens(name, given, encoding)
    vocabulary = Vocabulary(tokens, keep_ids=keep_ids)
    fix = "pass keep_vocab_ids=True (--keep-vocab-ids)"
    if isinstance(given, Mapping):
        if any(given.get(token, number) != number for number, token in enumerate(vocabulary)):
            start = "0" if keep_ids else f"<pad> 0, <unk> 1 and <eos> 2; for another order, {fix}"
            raise ValueError(f"the ids in {name}_vocab must run on without a gap from {start}")
        return vocabulary
    # Without special tokens a list has no numbering of its own: the tools that write one put theirs in front.
    moved = next((place for place, token in enumerate(tokens) if vocabulary.id_of(token) != place), None)
    if not keep_ids and max(special_ids(tokens)) >= 0 and moved is not None:
        file = portable_name(Path(given).name) if isinstance(given, str | os.PathLike) else f"{name}_vocab"
        message = (
            f"this vocabulary's own numbering differs: {quote(tokens[moved])} is {moved} there and"
            f" {vocabulary.id_of(tokens[moved])} here, where <pad>, <unk> and <eos> come first; to keep its ids, {fix}"
        )
        problems.warning(file, None, message)
    return vocabulary


def _listed_tokens(name: str, given: object, encoding: str | None) -> Sequence[str]:
    if isinstance(given, str | os.PathLike):
        return read_tokens(Path(given).expanduser(), encoding)
    if isinstance(given, Mapping):
        return sorted(given, key=given.__getitem__)
    if isinstance(given, Sequence):
        return given
    raise TypeError(f"{name}_vocab must be a file of tokens, a list of them, or a store of pairs, not {quote(given)}")
