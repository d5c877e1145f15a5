"""Python strings as the kernels want them: UTF-8 in one array, with where each starts and ends."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from snugbatch.core.arrays import frozen
from snugbatch.core.problems import DataError, quote
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array

Spans: TypeAlias = tuple[Array, Array, Array]

_CHARACTERS_AT_ONCE = 1 << 15
_TEXTS_AT_ONCE = 64


def utf8(text: object, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {quote(text)}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{name} has the lone surrogate U+{ord(text[error.start]):04X} at position {error.start}, which is not"
            " a character and has no UTF-8; decode its source with the right encoding, or replace it"
        ) from None


def span_of(text: str) -> Spans:
    if not isinstance(text, str) or len(text) <= _CHARACTERS_AT_ONCE:
        data = np.frombuffer(utf8(text, "text"), np.uint8)
    else:
        data = _utf8_in_pieces(text)
    bounds = np.frombuffer(struct.pack("=2q", 0, len(data)), np.int64)
    return data, bounds[:1], bounds[1:]


def _utf8_in_pieces(text: str) -> Array:
    """Up to three times as fast as all at once: the pieces stay in the cache, and those of ASCII are just copied."""
    data, size = np.empty(4 * len(text), np.uint8), 0
    try:
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            piece = text[start : start + _CHARACTERS_AT_ONCE].encode()
            data.data[size : size + len(piece)] = piece
            size += len(piece)
    except UnicodeEncodeError:
        utf8(text, "text")
    return frozen(data[:size], np.uint8)


def spans_of(strings: Sequence[bytes]) -> Spans:
    offsets = frozen(offsets_of(np.fromiter(map(len, strings), np.int64, len(strings))), np.int64)
    return np.frombuffer(b"".join(strings), np.uint8), offsets[:-1], offsets[1:]


def spans_of_texts(texts: Sequence[str]) -> Spans:
    """Each starts where the one before it ends."""
    try:
        return spans_of(list(map(str.encode, texts)))
    except (TypeError, UnicodeEncodeError):
        return spans_of([utf8(text, f"texts[{number}]") for number, text in enumerate(texts)])


def spans_with_gaps(texts: Sequence[str]) -> Spans:
    """Twice as fast for short texts, since no object is made for each: a zero byte marks where they end."""
    with suppress(TypeError, UnicodeEncodeError):
        groups = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
        data = np.frombuffer(b"\0".join([*("\0".join(group).encode() for group in groups), b""]), np.uint8)
        if len(ends := np.flatnonzero(data == 0)) == len(texts):
            return data, frozen(np.append(0, ends + 1)[:-1], np.int64), frozen(ends, np.int64)
    return spans_of_texts(texts)
