"""Python strings as the kernels want them: UTF-8 in one array, with where each starts and ends."""

import struct
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from snugbatch.bpe.lowlevel import frozen
from snugbatch.core.problems import DataError, quote
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array

Spans: TypeAlias = tuple[Array, Array, Array]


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


def span_of(string: bytes) -> Spans:
    bounds = np.frombuffer(struct.pack("=2q", 0, len(string)), np.int64)
    return np.frombuffer(string, np.uint8), bounds[:1], bounds[1:]


def spans_of(strings: Sequence[bytes]) -> Spans:
    offsets = frozen(offsets_of(np.fromiter(map(len, strings), np.int64, len(strings))), np.int64)
    return np.frombuffer(b"".join(strings), np.uint8), offsets[:-1], offsets[1:]


def spans_of_texts(texts: Sequence[str]) -> Spans:
    try:
        return spans_of(list(map(str.encode, texts)))
    except (TypeError, UnicodeEncodeError):
        return spans_of([utf8(text, f"texts[{number}]") for number, text in enumerate(texts)])
