"""How the text of one side becomes ids: by a vocabulary, a tokenizer, or subword-nmt codes with a vocabulary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from snugbatch.bpe.encoding import encode_spans, is_codes, with_vocabulary
from snugbatch.bpe.spans import spans_of_texts
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.digests import digest_json
from snugbatch.core.ragged import Ragged, offsets_of, ranges
from snugbatch.core.types import Array
from snugbatch.datasets.pairs.vocabulary import EOS_ID, PAD_ID, UNK_ID, Vocabulary
from snugbatch.fields.tokenizing.encoders import Encoder, OwnEncoder, stored_encoder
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
        encoder = kept["encoder"] and stored_encoder(*kept["encoder"])
        return cls(encoder, kept["vocabulary"] and Vocabulary(kept["vocabulary"]), *kept["special_ids"])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.encoder, self.vocabulary, self.prefix, self.suffix, self.pad_id)

    def as_json(self) -> dict[str, Any]:
        return {
            "encoder": self.encoder and [self.encoder.runner, self.encoder.definition],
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
        if self.vocabulary:
            return UNK_ID
        if self.has_merges:
            return self._merger.unk_id
        return next((found for name in ("<unk>", "[UNK]") if (found := self._encoder.token_id(name)) is not None), None)

    def encode(self, texts: Sequence[str], tagged: Array, *, segmented: bool) -> tuple[Ragged, list[str]]:
        """The ids, and the texts as a store keeps them: without the marks of pieces.

        Where texts come `segmented`, a vocabulary takes the pieces as they are.
        """
        if self.vocabulary and (segmented or self.encoder):  # Codes part words at spaces only.
            texts = [" ".join(text.split()) for text in texts]
        whole = list(map(rejoined, texts) if segmented or self.has_codes else texts)
        if self.vocabulary and (segmented or self.encoder is None):
            return self._framed(self.vocabulary.encode_batch(texts), np.zeros_like(tagged)), whole
        return self.segment(*spans_of_texts(whole), tagged), whole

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
        lengths, any_tagged = body.lengths, tagged.any()
        heads = len(self.prefix) + (tagged * len(self._tag_ids) if any_tagged else 0)
        offsets = offsets_of(lengths + (heads + len(self.suffix)))
        values, starts = np.empty(offsets[-1], np.int64), offsets[:-1]
        values[ranges(starts + heads, lengths)] = body.values
        for place, number in enumerate(self.prefix):
            values[starts + place] = number
        for place, number in enumerate(self._tag_ids if any_tagged else (), len(self.prefix)):
            values[starts[tagged] + place] = number
        for place, number in enumerate(self.suffix, -len(self.suffix)):
            values[offsets[1:] + place] = number
        return Ragged(values, offsets)


def rejoined(text: str) -> str:
    """`su@@ e@@ d warm` gives `sued warm`."""
    return text.replace("@@ ", "")


def has_tag(text: str) -> bool:
    return text.startswith(TAG) and not text[len(TAG) : len(TAG) + 1].strip()
