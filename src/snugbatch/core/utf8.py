"""Many texts as the rows of one `Ragged` of UTF-8, which Arrow and the kernels read without a Python object each."""

from collections.abc import Iterable

import numpy as np

from snugbatch.core import columns
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

_BLANKS = [chr(code).encode() for code in range(0x3001) if chr(code).isspace()]
_RARE_BLANKS = [blank for blank in _BLANKS if not blank.isspace()]


def from_strings(texts: Iterable[str]) -> Ragged:
    return columns.to_ragged(columns.to_arrow(list(texts)))


def as_strings(texts: Ragged) -> list[str]:
    strings: list[str] = columns.as_strings(texts).to_pylist()
    return strings


def as_spans(texts: Ragged) -> tuple[Array, Array, Array]:
    return texts.values, texts.offsets[:-1], texts.offsets[1:]


def text_at(texts: Ragged, row: int) -> str:
    return texts[row].tobytes().decode()


def with_plain_blanks(texts: Ragged) -> Ragged:
    """With spaces for the bytes of the blanks that only Unicode knows, so that a split need not decode the rest."""
    content = bytearray(texts.values)
    for first in {blank[0] for blank in _RARE_BLANKS if blank[0] in content}:
        starts = np.flatnonzero(texts.values == first)
        for blank in (blank for blank in _RARE_BLANKS if blank[0] == first):
            found = starts
            for place, byte in enumerate(blank[1:], 1):
                found = found[texts.values[found + place] == byte]
            np.frombuffer(content, np.uint8)[found[:, None] + np.arange(len(blank))] = ord(" ")
    return Ragged(np.frombuffer(content, np.uint8), texts.offsets)
