"""How the text of one side becomes ids: by a vocabulary, a tokenizer, or subword-nmt codes with a vocabulary."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from snugbatch.bpe.encoding import encode_spans, is_codes, with_vocabulary
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core import utf8
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import Problem, Problems, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.fields.framing import framed
from snugbatch.fields.tokenizing.encoders import Encoder, OwnEncoder, PythonEncoder, stored_encoder
from snugbatch.fields.tokenizing.opening import open_tokenizer
from snugbatch.fields.vocabulary import EOS_ID, PAD_ID, Vocabulary, read_tokens, special_ids
from snugbatch.inputs.files import portable_name
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.store import Store

#: Starts the source of a pair that SLTUNET takes from machine translation. It is never segmented anew.
TAG = "<aug>"
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__[a-z]{2,3}__")


@dataclass(frozen=True, eq=False)
class Side:
    """Has an encoder, a vocabulary or both. With both, the encoder makes pieces and the vocabulary numbers them."""

    encoder: Encoder | None
    vocabulary: Vocabulary | None
    #: The ids before and after every text.
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = (EOS_ID,)
    pad_id: int = PAD_ID
    #: For the build to pass on, if the side may be meant otherwise.
    doubt: Problem | None = None
    #: The `source_prefix` of the store that lent this side.
    lent_prefix: str | None = None

    @classmethod
    def numbered_by(cls, vocabulary: Vocabulary, encoder: Encoder | None = None, doubt: Problem | None = None) -> Self:
        return cls(encoder, vocabulary, (), (vocabulary.eos_id,), vocabulary.pad_id, doubt)

    @classmethod
    def from_store(cls, store: Store, name: str) -> Self:
        kept = store.asset(name)
        encoder = kept["encoder"] and stored_encoder(kept["encoder"])
        return cls(encoder, kept["vocabulary"] and Vocabulary(kept["vocabulary"], keep_ids=True), *kept["special_ids"])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.encoder, self.vocabulary, self.prefix, self.suffix, self.pad_id)

    def as_json(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder and list(self.encoder.stored.values()),
            "vocabulary": self.vocabulary and list(self.vocabulary),
            "special_ids": [self.prefix, self.suffix, self.pad_id],
        }

    @cached_property
    def digests(self) -> dict[str, str | None]:
        framing = self.prefix, self.suffix, self.pad_id
        return {
            "tokenizer": None if self.encoder is None else digest_json([self.encoder.digest, *framing]),
            "vocab": None if self.vocabulary is None else digest_json(list(self.vocabulary)),
        }

    @property
    def has_merges(self) -> bool:
        """Whether dropout has something to drop."""
        return isinstance(self.encoder, OwnEncoder)

    @property
    def has_codes(self) -> bool:
        return isinstance(self.encoder, OwnEncoder) and is_codes(self.encoder.tokenizer)

    @property
    def language(self) -> str | None:
        """The code that a multilingual model puts round each text."""
        framing = () if self.vocabulary else (*self.prefix, *self.suffix)
        tokens = (self._encoder.decode(np.array([number])).strip() for number in framing)
        return next(filter(_LANGUAGE_CODE.fullmatch, tokens), None)

    @cached_property
    def vocab_size(self) -> int:
        return len(self.vocabulary) if self.vocabulary else self._encoder.vocab_size

    @cached_property
    def unk_id(self) -> int | None:
        return self.vocabulary.unk_id if self.vocabulary else self._encoder.unk_id

    def encode(self, texts: Ragged, tagged: Array, *, segmented: bool) -> tuple[Ragged, Ragged]:
        """The ids of texts in UTF-8, and the texts as a store keeps them: without the marks of pieces.

        Where texts come `segmented`, a vocabulary takes the pieces as they are.
        """
        if self.vocabulary and (segmented or self.encoder):  # Codes part words at spaces only.
            texts = utf8.from_strings(" ".join(text.split()) for text in utf8.as_strings(texts))
        whole = utf8.from_strings(map(rejoined, utf8.as_strings(texts))) if segmented or self.has_codes else texts
        if self.vocabulary and (segmented or self.encoder is None):
            return self._framed(self.vocabulary.encode_batch(texts), np.zeros_like(tagged)), whole
        return self.segment(*utf8.as_spans(whole), tagged), whole

    def segment(
        self, data: Array, starts: Array, ends: Array, tagged: Array, dropout: float = 0.0, keys: Array | None = None
    ) -> Ragged:
        """The encoder's ids for spans of UTF-8, of which those that are `tagged` start with the tag."""
        starts = starts + len(TAG) * tagged
        if self.has_merges:
            return self._framed(encode_spans(self._merger, data, starts, ends, dropout=dropout, keys=keys), tagged)
        return self._framed(self._encoder.encode(data, starts, ends, allow_special=False), tagged)

    def decode(self, ids: Iterable[int], *, segmented: bool) -> str:
        """Up to the first EOS, without padding or the labels that carry no loss."""
        row = [number for number in ids if number >= 0]
        if row[: len(self.prefix)] == list(self.prefix):
            del row[: len(self.prefix)]
        if self.suffix and self.suffix[0] in row:
            del row[row.index(self.suffix[0]) :]
        while row and row[-1] == self.pad_id and not self._pads_with_text:
            row.pop()
        if max(row, default=0) >= self.vocab_size:
            raise ValueError(f"the id {max(row)} is unknown: this side's ids run from 0 to {self.vocab_size - 1}")
        if self.vocabulary is None:
            return self._encoder.decode(np.array(row, np.int64))
        text = " ".join(self.vocabulary[number] for number in row)
        return rejoined(text) if segmented or self.has_codes else text

    @property
    def _encoder(self) -> Encoder:
        assert self.encoder is not None
        return self.encoder

    @cached_property
    def _pads_with_text(self) -> bool:
        """A tokenizer without special tokens pads with id 0, which may well be "!"."""
        text = "" if self.vocabulary else self._encoder.decode(np.array([self.pad_id]))
        return len(text) == 1 and text.isprintable()

    @cached_property
    def _merger(self) -> Tokenizer:
        tokenizer: Tokenizer = self._encoder.tokenizer
        return (
            with_vocabulary(tokenizer, self.vocabulary, unk_id=self.vocabulary.unk_id) if self.vocabulary else tokenizer
        )

    @cached_property
    def _tag_ids(self) -> Array:
        if self.vocabulary:
            return np.array([self.vocabulary.id_of(TAG)])
        return self._encoder.encode_texts([TAG], allow_special=True).values

    def _framed(self, body: Ragged, tagged: Array) -> Ragged:
        """Each row is the prefix, the tag if it has one, its body and the suffix."""
        return framed(
            framed(body, self._tag_ids.tolist(), (), tagged) if tagged.any() else body, self.prefix, self.suffix
        )


def rejoined(text: str) -> str:
    """`su@@ e@@ d warm` gives `sued warm`."""
    return text.replace("@@ ", "")


def has_tag(text: str) -> bool:
    return text.startswith(TAG) and not text[len(TAG) : len(TAG) + 1].strip()


def open_side(
    name: str, tokenizer: Any, vocab: Any, *, encoding: str | None, keep_ids: bool = False, as_target: bool = False
) -> Side | None:
    """None if neither is given, so that the vocabulary is to be learnt. A store that is given alone lends both."""
    with_tokenizer = with_vocab = None
    if tokenizer is not None:
        with_tokenizer = _lent_side(tokenizer, name) or tokenizer_side(tokenizer, as_target=as_target)
    if vocab is not None:
        with_vocab = _lent_side(vocab, name) or _vocabulary_side(name, vocab, encoding, keep_ids)
    if with_tokenizer is None or with_vocab is None or with_vocab.vocabulary is None:
        return with_tokenizer or with_vocab
    if with_tokenizer.encoder and not with_tokenizer.has_codes:
        raise ValueError(
            f"{name}_tokenizer has ids of its own, so leave out {name}_vocab; only subword-nmt codes take a vocabulary"
        )
    return Side.numbered_by(with_vocab.vocabulary, with_tokenizer.encoder, with_vocab.doubt)


def _lent_side(given: object, name: str) -> Side | None:
    """That side of another store of pairs; None if `given` is no store."""
    if isinstance(given, Store):
        store = given
    elif isinstance(given, str | os.PathLike) and (Path(given).expanduser() / MANIFEST).is_file():
        store = Store(Path(given).expanduser())
    else:
        return None
    if store.manifest.kind != "pairs":
        raise ValueError(
            f"{store.path} holds {store.manifest.kind}, not pairs; give its tokenizer itself for the {name}"
        )
    side = Side.from_store(store, name)
    if isinstance(side.encoder, PythonEncoder):
        raise ValueError(f"{store.path} cannot keep the code of its {name} tokenizer; give that tokenizer again")
    return replace(side, lent_prefix=store.manifest.options.get("source_prefix"))


def differ(first: Side | None, second: Side | None) -> bool:
    """Whether they may give other ids."""
    if first is None or second is None:
        return first is not second
    return first.digests != second.digests or getattr(second.encoder, "as_target", False)


def doubts(source: Side, target: Side, file: str, source_prefix: str) -> Problems:
    """Warnings of what the two sides may have been meant to be."""
    problems = Problems(dict.fromkeys(filter(None, [source.doubt, target.doubt])))
    if source.lent_prefix and not source_prefix:
        fix = "if these sources lack it, pass it again as source_prefix (--source-prefix)"
        problems.warning(file, None, f"the store that lends the ids has the prefix {quote(source.lent_prefix)}; {fix}")
    if source.language and source.language == target.language:
        fix = "if their languages differ, load the tokenizer with src_lang and tgt_lang"
        problems.warning(file, None, f"both sides are marked {quote(source.language)}; {fix}")
    return problems


def tokenizer_side(given: object, *, as_target: bool) -> Side:
    encoder, conventions = open_tokenizer(given, as_target=as_target)
    eos = () if conventions.eos_id is None else (conventions.eos_id,)
    pad_id = (conventions.eos_id or 0) if conventions.pad_id is None else conventions.pad_id
    return Side(encoder, None, conventions.prefix, conventions.suffix or eos, pad_id)


def _vocabulary_side(name: str, given: object, encoding: str | None, keep_ids: bool) -> Side:
    tokens = _listed_tokens(name, given, encoding)
    vocabulary = Vocabulary(tokens, keep_ids=keep_ids)
    fix = "pass keep_vocab_ids=True (--keep-vocab-ids)"
    if isinstance(given, Mapping) and any(
        given.get(token, number) != number for number, token in enumerate(vocabulary)
    ):
        start = "0" if keep_ids else f"<pad> 0, <unk> 1 and <eos> 2; for another order, {fix}"
        raise ValueError(f"the ids in {name}_vocab must run on without a gap from {start}")
    # Without special tokens a list has no numbering of its own: the tools that write one put theirs in front.
    moved = (place for place, token in enumerate(tokens) if vocabulary.id_of(token) != place)
    if keep_ids or isinstance(given, Mapping) or max(special_ids(tokens)) < 0 or (place := next(moved, None)) is None:
        return Side.numbered_by(vocabulary)
    message = (
        f"this vocabulary's own numbering differs: {quote(tokens[place])} is {place} there and"
        f" {vocabulary.id_of(tokens[place])} here, where <pad>, <unk> and <eos> come first; to keep its ids, {fix}"
    )
    file = portable_name(Path(given).name) if isinstance(given, str | os.PathLike) else f"{name}_vocab"
    return Side.numbered_by(vocabulary, doubt=Problem(file, None, message, "warning"))


def _listed_tokens(name: str, given: object, encoding: str | None) -> Sequence[str]:
    if isinstance(given, str | os.PathLike):
        return read_tokens(Path(given).expanduser(), encoding)
    if isinstance(given, Mapping):
        return sorted(given, key=given.__getitem__)
    if isinstance(given, Sequence):
        return given
    raise TypeError(f"{name}_vocab must be a file of tokens, a list of them, or a store of pairs, not {quote(given)}")
