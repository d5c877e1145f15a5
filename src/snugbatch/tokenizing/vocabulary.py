"""A vocabulary of whole tokens, numbered as SLTUNET numbers them, and the encoder that looks them up."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np

from snugbatch.bpe.encoding import encode_spans, with_vocabulary
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core import limits, utf8
from snugbatch.core.columns import as_strings
from snugbatch.core.files import write_whole
from snugbatch.core.problems import Problems, quote
from snugbatch.core.ragged import Ragged, ranges
from snugbatch.core.types import Array, StrPath
from snugbatch.inputs.text import read_text
from snugbatch.tokenizing.encoders import Encoder, OwnEncoder

RESERVED = ("<pad>", "<unk>", "<eos>")
PAD_ID, UNK_ID, EOS_ID = range(3)
#: What vocabularies call those three, with the name that is preferred first.
_SPELLINGS = (
    ("<pad>", "[pad]", "<blank>", "_pad"),
    ("<unk>", "[unk]", "<oov>", "_unk"),
    ("<eos>", "</s>", "[eos]", "[sep]", "<end>", "<sos/eos>", "_eos"),
)

# subword-nmt lists tokens that hold a no-break space. They match nothing here, but keep their ids.
_TOKEN = re.compile(r"[^ \t\r\n]+")


class Vocabulary(Sequence[str]):
    """The tokens in the order of their ids: `<pad>`, `<unk>` and `<eos>`, then each new token given.

    With `keep_ids`, each token's id is its place among those given. Any of the three that they lack comes last.
    """

    def __init__(self, tokens: Iterable[str], *, keep_ids: bool = False) -> None:
        self.pad_id, self.unk_id, self.eos_id = PAD_ID, UNK_ID, EOS_ID
        self._tokens = tuple(tokens if keep_ids else dict.fromkeys(chain(RESERVED, tokens)))
        if self._tokens[: len(RESERVED)] != RESERVED:
            self._tokens += tuple(
                name for name, own in zip(RESERVED, special_ids(self._tokens), strict=True) if own < 0
            )
            self.pad_id, self.unk_id, self.eos_id = special_ids(self._tokens)
        all_sound = (
            set(map(type, self._tokens)) == {str} and all(self._tokens) and _TOKEN.fullmatch("".join(self._tokens))
        )
        for token in () if all_sound else self._tokens:
            if not isinstance(token, str) or not _TOKEN.fullmatch(token):
                raise ValueError(f"a vocabulary lists tokens, which are strings without spaces, not {quote(token)}")

    @classmethod
    def from_counts(cls, counts: Counter[str]) -> Self:
        """The most frequent first; of two as frequent, the one that was counted first."""
        return cls(sorted(counts, key=counts.__getitem__, reverse=True))

    @classmethod
    def load(cls, path: StrPath, *, encoding: str | None = None) -> Self:
        """One token a line. A count may follow it, as subword-nmt and fairseq write one."""
        return cls(read_tokens(path, encoding))

    def save(self, path: StrPath) -> None:
        write_whole(Path(path), "".join(f"{token}\n" for token in self).encode())

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        return self._tokens[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._tokens == other._tokens

    def __hash__(self) -> int:
        return hash(self._tokens)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), keep_ids=True), (self._tokens,)

    def id_of(self, token: str) -> int:
        """That of `<unk>` if the token is not listed."""
        return self._ids.get(token, self.unk_id)

    def encode_batch(self, texts: Iterable[str] | Ragged) -> Ragged:
        """The id of each whitespace-separated token, or that of `<unk>`. No `<eos>` is added."""
        tokens, numbers = _numbered_tokens(texts if isinstance(texts, Ragged) else utf8.from_strings(texts))
        ids = np.fromiter(map(self._ids.get, tokens, repeat(self.unk_id)), np.int32, len(tokens))
        return Ragged(ids[numbers.values], numbers.offsets)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip(reversed(self._tokens), reversed(range(len(self))), strict=True))


class WordEncoder(Encoder):
    """Looks up a text's whitespace tokens in a vocabulary or, with subword-nmt's `codes`, the pieces of those."""

    runner = "words"
    is_compiled = False

    def __init__(self, vocabulary: Vocabulary, codes: OwnEncoder | None = None) -> None:
        self.vocabulary, self.codes, self.tokenizer = vocabulary, codes, codes and codes.tokenizer
        self.unk_id, self.added_tokens = vocabulary.unk_id, {}

    @classmethod
    def from_definition(cls, definition: str) -> Self:
        saved = json.loads(definition)
        codes = saved["codes"] and OwnEncoder(Tokenizer.from_json(saved["codes"]))
        return cls(Vocabulary(saved["tokens"], keep_ids=True), codes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary, self.codes)

    @cached_property
    def definition(self) -> str:
        return json.dumps({"tokens": list(self.vocabulary), "codes": self.codes and self.codes.definition})

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    @cached_property
    def merger(self) -> Tokenizer | None:
        if self.codes is None:
            return None
        return with_vocabulary(self.tokenizer, self.vocabulary, unk_id=self.vocabulary.unk_id)

    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        if self.merger is not None:
            return encode_spans(self.merger, data, starts, ends)
        return self.vocabulary.encode_batch(Ragged.from_lengths(data[ranges(starts, ends - starts)], ends - starts))

    def decode(self, ids: Array) -> str:
        return " ".join(self.vocabulary[i] if i < self.vocab_size else f"<{i}>" for i in ids.tolist())

    def token_id(self, text: str) -> int | None:
        return self.vocabulary.id_of(text) if text in self.vocabulary else None


def read_tokens(path: StrPath, encoding: str | None) -> list[str]:
    problems, tokens = Problems(), []
    text = read_text(path, encoding=encoding, limit=limits.MAX_TOKENIZER_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        words = _TOKEN.findall(line)
        if len(words) > 2 or (len(words) == 2 and not words[1].isdecimal()):
            message = f"{quote(line)} is not one token; a vocabulary has one a line, with its count or without"
            problems.error(Path(path), number, message)
        tokens += words[:1]
    if not tokens:
        problems.error(Path(path), None, "this vocabulary is empty; list the tokens in it, one a line")
    problems.settle()
    return tokens


def special_ids(tokens: Sequence[str]) -> list[int]:
    """The places of padding, the unknown token and the end of a text, under any usual name; -1 if absent."""
    places = {str(token).lower(): place for place, token in reversed(list(enumerate(tokens)))}
    return [next((places[name] for name in names if name in places), -1) for names in _SPELLINGS]


def count_tokens(texts: Ragged) -> Counter[str]:
    """Of texts in UTF-8, in the order in which they first appear."""
    tokens, numbers = _numbered_tokens(texts)
    return Counter(dict(zip(tokens, np.bincount(numbers.values).tolist(), strict=True)))


def _numbered_tokens(texts: Ragged) -> tuple[list[str], Ragged]:
    """The distinct tokens that `str.split` would find, and each text as numbers into them."""
    import pyarrow.compute as pc  # Slow to import, and only a build needs it.

    rows = pc.ascii_split_whitespace(as_strings(utf8.with_plain_blanks(texts)))
    encoded = rows.flatten().dictionary_encode()
    tokens, numbers = encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
    offsets = np.from_dlpack(rows.offsets).astype(np.int64)
    if "" in tokens:  # Arrow finds one in an empty text, and beyond a space at either end.
        empty = tokens.index("")
        del tokens[empty]
        places = np.flatnonzero(numbers == empty)
        numbers, offsets = np.delete(numbers, places), offsets - places.searchsorted(offsets)
        numbers = numbers - (numbers > empty)
    return tokens, Ragged(numbers, offsets)
