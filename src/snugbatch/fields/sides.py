"""How the text of one side becomes ids: by a vocabulary, a tokenizer, or subword-nmt codes with a vocabulary."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from snugbatch.bpe.encoding import encode_spans, is_codes, with_vocabulary
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core import utf8
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.fields.framing import framed
from snugbatch.fields.tokenizing.encoders import Encoder, OwnEncoder, PythonEncoder, stored_encoder
from snugbatch.fields.tokenizing.opening import open_tokenizer
from snugbatch.fields.vocabulary import EOS_ID, PAD_ID, UNK_ID, Vocabulary
from snugbatch.storage.manifest import MANIFEST
from snugbatch.storage.store import Store

#: Starts the source of a pair that SLTUNET takes from machine translation. It is never segmented anew.
TAG = "<aug>"


@dataclass(frozen=True, eq=False)
class Side:
    """Has an encoder, a vocabulary or both. With both, the encoder makes pieces and the vocabulary numbers them."""

    encoder: Encoder | None
    vocabulary: Vocabulary | None
    #: The ids before and after every text.
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = (EOS_ID,)
    pad_id: int = PAD_ID

    @classmethod
    def from_store(cls, store: Store, name: str) -> Self:
        kept = store.asset(name)
        encoder = kept["encoder"] and stored_encoder(kept["encoder"])
        return cls(encoder, kept["vocabulary"] and Vocabulary(kept["vocabulary"]), *kept["special_ids"])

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
        special_ids = self.prefix, self.suffix, self.pad_id
        return {
            "tokenizer": None if self.encoder is None else digest_json([self.encoder.digest, *special_ids]),
            "vocab": None if self.vocabulary is None else digest_json(list(self.vocabulary)),
        }

    @property
    def has_merges(self) -> bool:
        """Whether dropout has something to drop."""
        return isinstance(self.encoder, OwnEncoder)

    @property
    def has_codes(self) -> bool:
        return isinstance(self.encoder, OwnEncoder) and is_codes(self.encoder.tokenizer)

    @cached_property
    def vocab_size(self) -> int:
        return len(self.vocabulary) if self.vocabulary else self._encoder.vocab_size

    @cached_property
    def unk_id(self) -> int | None:
        return UNK_ID if self.vocabulary else self._encoder.unk_id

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
        return with_vocabulary(tokenizer, self.vocabulary, unk_id=UNK_ID) if self.vocabulary else tokenizer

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


def open_side(name: str, tokenizer: Any, vocab: Any, *, encoding: str | None) -> Side | None:
    """None if neither is given, so that the vocabulary is to be learnt. A store that is given alone lends both."""
    with_tokenizer = None if tokenizer is None else _lent_side(tokenizer, name) or _tokenizer_side(tokenizer)
    with_vocab = None if vocab is None else _lent_side(vocab, name) or Side(None, _vocabulary(name, vocab, encoding))
    if with_tokenizer is None or with_vocab is None or with_vocab.vocabulary is None:
        return with_tokenizer or with_vocab
    if with_tokenizer.encoder and not with_tokenizer.has_codes:
        raise ValueError(
            f"{name}_tokenizer has ids of its own, so leave out {name}_vocab; only subword-nmt codes take a vocabulary"
        )
    return Side(with_tokenizer.encoder, with_vocab.vocabulary)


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
    return side


def _tokenizer_side(given: object) -> Side:
    encoder, conventions = open_tokenizer(given)
    eos = () if conventions.eos_id is None else (conventions.eos_id,)
    pad_id = (conventions.eos_id or 0) if conventions.pad_id is None else conventions.pad_id
    return Side(encoder, None, conventions.prefix, conventions.suffix or eos, pad_id)


def _vocabulary(name: str, given: object, encoding: str | None) -> Vocabulary:
    if isinstance(given, str | os.PathLike):
        return Vocabulary.load(Path(given).expanduser(), encoding=encoding)
    if isinstance(given, Mapping):
        vocabulary = Vocabulary(sorted(given, key=given.__getitem__))
        if all(given.get(token, number) == number for number, token in enumerate(vocabulary)):
            return vocabulary
        raise ValueError(f"the ids in {name}_vocab must run on without a gap from <pad> 0, <unk> 1 and <eos> 2")
    if isinstance(given, Sequence):
        return Vocabulary(given)
    raise TypeError(f"{name}_vocab must be a file of tokens, a list of them, or a store of pairs, not {quote(given)}")
