"""The ways that a build can turn text into ids."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from snugbatch.bpe.encoding import encode_spans, encode_with_lengths
from snugbatch.bpe.spans import spans_of_texts
from snugbatch.bpe.tokenizer import Tokenizer
from snugbatch.core.digests import digest_json
from snugbatch.core.extras import require
from snugbatch.core.garbage import collector_paused
from snugbatch.core.ragged import Ragged, offsets_of, ranges
from snugbatch.core.types import Array

# Hugging Face's encodings take about 100 bytes a token, so few are held at once.
_TEXTS_AT_A_TIME = 256
# How both our library and Hugging Face's start a tokenizer.json.
_ADDED_TOKENS = re.compile(r'\{"version": ?"1.0", ?"truncation": ?null, ?"padding": ?null, ?"added_tokens": ?')


class Encoder(ABC):
    """Adds no token of its own, such as a BOS."""

    runner: str
    #: The object that does the work, for the user to have.
    tokenizer: Any = None
    #: Whether encoding runs without the interpreter's lock.
    is_compiled = True

    @property
    @abstractmethod
    def definition(self) -> str: ...

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """The highest id plus one."""

    @abstractmethod
    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        """A row of ids for each span of UTF-8."""

    def encode_located(self, texts: Sequence[str]) -> tuple[Ragged, Array]:
        """Ids with special tokens allowed, and `[tokens, 2]`: each one's characters in the texts joined together."""
        raise ValueError(
            "this tokenizer cannot say where its tokens lie in the text, so the assistant's tokens cannot be found for"
            " certain; use one that has a tokenizer.json, or give input_ids with labels"
        )

    def faults(self, texts: Ragged, ids: Ragged) -> Iterable[tuple[int, str]]:
        """The rows that `encode` could not encode, each with the reason."""
        return ()

    @property
    def merger(self) -> Tokenizer | None:
        """What gives the same ids by merges, which BPE dropout can drop."""
        return None

    @abstractmethod
    def decode(self, ids: Array) -> str:
        """For people to read: special tokens are shown, and an unknown id does no harm."""

    @abstractmethod
    def token_id(self, text: str) -> int | None: ...

    @property
    def stored(self) -> dict[str, str]:
        """What a store keeps of it."""
        return {"runner": self.runner, "definition": self.definition}

    @cached_property
    def unk_id(self) -> int | None:
        return next((found for name in ("<unk>", "[UNK]") if (found := self.token_id(name)) is not None), None)

    @cached_property
    def digest(self) -> str:
        return digest_json([self.runner, self.definition])

    @cached_property
    def added_tokens(self) -> dict[str, bool]:
        """The tokens that are matched whole, before any splitting, and whether each is special."""
        # Reading the vocabulary too would take a tenth of a short build.
        start = _ADDED_TOKENS.match(self.definition)
        added = json.JSONDecoder().raw_decode(self.definition, start.end())[0] if start else None
        if added is None:
            added = json.loads(self.definition).get("added_tokens") or []
        return {token["content"]: bool(token.get("special")) for token in added}

    def encode_texts(self, texts: Sequence[str], *, allow_special: bool) -> Ragged:
        return self.encode(*spans_of_texts(texts), allow_special=allow_special)


class BytesEncoder(Encoder):
    """Each byte of UTF-8 is its own id."""

    runner = "bytes"
    EOS_ID = 256

    @property
    def definition(self) -> str:
        return "{}"

    @property
    def vocab_size(self) -> int:
        return 256

    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        is_whole = len(starts) and np.array_equal(starts[1:], ends[:-1])
        values = data[starts[0] : ends[-1]] if is_whole else data[ranges(starts, ends - starts)]
        return Ragged.from_lengths(values.astype(np.int32), ends - starts)

    def encode_located(self, texts: Sequence[str]) -> tuple[Ragged, Array]:
        data, starts, ends = spans_of_texts(texts)
        return self.encode(data, starts, ends, allow_special=True), _characters(data, np.arange(len(data) + 1))

    def decode(self, ids: Array) -> str:
        return b"".join(bytes([i]) if i < 256 else f"<{i}>".encode() for i in ids.tolist()).decode(errors="replace")

    def token_id(self, text: str) -> int | None:
        return ord(text) if len(text) == 1 and text.isascii() else None


class OwnEncoder(Encoder):
    runner = "snugbatch"
    tokenizer: Tokenizer

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def definition(self) -> str:
        with collector_paused():
            return self.tokenizer.to_json()

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    @cached_property
    def unk_id(self) -> int | None:
        return self.tokenizer.unk_id

    @property
    def merger(self) -> Tokenizer:
        return self.tokenizer

    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        return encode_spans(self.tokenizer, data, starts, ends, allow_special=allow_special)

    def encode_located(self, texts: Sequence[str]) -> tuple[Ragged, Array]:
        return _located(self.tokenizer, texts, lambda some: self._locator.encode_located(some))

    def decode(self, ids: Array) -> str:
        try:
            return self.tokenizer.decode(ids)
        except ValueError:
            if len(ids) == 1:
                return f"<{ids[0]}>"
            return self.decode(ids[: len(ids) // 2]) + self.decode(ids[len(ids) // 2 :])

    def token_id(self, text: str) -> int | None:
        return self.tokenizer.token_id(text)

    @cached_property
    def _locator(self) -> "HuggingFaceEncoder":
        """Where tokens do not spell out the text byte for byte, only Hugging Face's encoder knows their places."""
        return HuggingFaceEncoder(self.definition)


class HuggingFaceEncoder(Encoder):
    """A `tokenizer.json` with features that our own encoder lacks, run by the tokenizers library."""

    runner = "tokenizers"
    is_compiled = False

    def __init__(self, definition: str) -> None:
        self._definition = definition

    @cached_property
    def tokenizer(self) -> Any:
        return require("tokenizers", extra="hf", purpose="This tokenizer").Tokenizer.from_str(self._definition)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._definition,)

    @property
    def definition(self) -> str:
        return self._definition

    @property
    def vocab_size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values(), default=-1)) + 1

    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        texts = texts_in(data, starts, ends)
        self.tokenizer.encode_special_tokens = not allow_special  # "Encode" here means as ordinary text.
        batches = (self.tokenizer.encode_batch_fast(batch, add_special_tokens=False) for batch in _batches(texts))
        return Ragged.from_rows((encoding.ids for encoding in chain.from_iterable(batches)), np.int32)

    def encode_located(self, texts: Sequence[str]) -> tuple[Ragged, Array]:
        self.tokenizer.encode_special_tokens = False
        rows, places, before = [], [np.empty((0, 2), np.int64)], 0
        batches = (self.tokenizer.encode_batch(batch, add_special_tokens=False) for batch in _batches(texts))
        for text, encoding in zip(texts, chain.from_iterable(batches), strict=True):
            rows.append(np.array(encoding.ids, np.int32))
            spans = np.array(encoding.offsets, np.int64).reshape(-1, 2)
            for token in np.flatnonzero(np.isin(rows[-1], self._swallowing_ids)):
                spans[token] = _without_blanks(text, *spans[token])
            places.append(spans + before)
            before += len(text)
        return Ragged.from_rows(rows, np.int32), np.concatenate(places)

    def decode(self, ids: Array) -> str:
        return str(self.tokenizer.decode(ids[ids < 2**32].tolist(), skip_special_tokens=False))

    def token_id(self, text: str) -> int | None:
        token_id: int | None = self.tokenizer.token_to_id(text)
        return token_id

    @cached_property
    def _swallowing_ids(self) -> list[int]:
        """Added tokens that take in the blanks beside them, as Phi's do. Those blanks may be another turn's."""
        added = self.tokenizer.get_added_tokens_decoder()
        return [token_id for token_id, token in added.items() if token.lstrip or token.rstrip]


class PythonEncoder(Encoder):
    """A tokenizer of transformers that has no `tokenizer.json`. A store keeps its vocabulary, but not its code."""

    runner = "vocabulary"
    is_compiled = False

    def __init__(self, vocabulary: dict[str, int], tokenizer: Any = None, *, as_target: bool = False) -> None:
        self._vocabulary = vocabulary
        self.tokenizer, self.as_target = tokenizer, as_target

    @property
    def definition(self) -> str:
        return json.dumps({"vocab": self._vocabulary}, sort_keys=True)

    @property
    def vocab_size(self) -> int:
        return max(self._vocabulary.values(), default=-1) + 1

    def encode(self, data: Array, starts: Array, ends: Array, *, allow_special: bool) -> Ragged:
        options = {"add_special_tokens": False, "split_special_tokens": not allow_special, "verbose": False}
        side, texts = "text_target" if self.as_target else "text", texts_in(data, starts, ends)
        return Ragged.from_rows((self.tokenizer(**{side: text}, **options)["input_ids"] for text in texts), np.int32)

    def decode(self, ids: Array) -> str:
        tokens = {token_id: token for token, token_id in self._vocabulary.items()}
        return "".join(tokens.get(i, f"<{i}>") for i in ids.tolist()).replace("▁", " ")

    def token_id(self, text: str) -> int | None:
        return self._vocabulary.get(text)


def _located(
    tokenizer: Tokenizer, texts: Sequence[str], otherwise: Callable[[Sequence[str]], tuple[Ragged, Array]]
) -> tuple[Ragged, Array]:
    """By the tokens' lengths, for each text that they spell out byte for byte, and `otherwise` for the rest."""
    spans = spans_of_texts(texts)
    ids, lengths, spelled = encode_with_lengths(tokenizer, spans)
    if spelled.all():
        return ids, _characters(spans[0], offsets_of(lengths))
    places, text_lengths = np.empty((len(lengths), 2), np.int64), np.array(list(map(len, texts)))
    for chosen, locate in ((spelled, partial(_located, tokenizer, otherwise=otherwise)), (~spelled, otherwise)):
        if len(rows := np.flatnonzero(chosen)):
            shifts = offsets_of(text_lengths)[rows] - offsets_of(text_lengths[rows])[:-1]
            own = locate([texts[row] for row in rows.tolist()])[1]
            places[np.repeat(chosen, ids.lengths)] = own + np.repeat(shifts, ids.lengths[rows])[:, None]
    return ids, places


def _characters(data: Array, bounds: Array) -> Array:
    """For each stretch of UTF-8 between neighbouring bounds, the characters that it touches; if empty, the next."""
    continuing = np.flatnonzero(data.view(np.int8) < -64)  # The bytes that start no character.
    begun = bounds - continuing.searchsorted(bounds)
    first = begun[:-1] - (data.view(np.int8)[bounds[:-1]] < -64)
    return np.stack([first, np.maximum(begun[1:], first + 1)], axis=1)


def _without_blanks(text: str, start: int, end: int) -> tuple[int, int]:
    piece = text[start:end]
    return (end - len(piece.lstrip()), start + len(piece.rstrip())) if piece.strip() else (start, end)


def texts_in(data: Array, starts: Array, ends: Array) -> list[str]:
    return [str(data[start:end].data, "utf-8") for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _batches(texts: Sequence[str]) -> list[Sequence[str]]:
    return [texts[start : start + _TEXTS_AT_A_TIME] for start in range(0, len(texts), _TEXTS_AT_A_TIME)]
