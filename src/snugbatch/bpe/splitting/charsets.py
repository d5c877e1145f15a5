"""Sets of characters, each kept as the sorted code points at which membership changes.

The categories are those of Unicode 16, as in tokenizers and tiktoken. Python's own tables differ from one release to
the next, and token ids must not.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array

CODE_POINTS = 0x110000


def between(first: int, last: int) -> Array:
    return np.array([first, last + 1])


def of(characters: str) -> Array:
    return union([between(ord(character), ord(character)) for character in characters])


def category(name: str) -> Array:
    """A general category such as "Lu", or a group such as "L". Empty if there is none of that name."""
    starts, names = _runs()
    return _edges(starts, np.char.startswith(names, name))


def whitespace() -> Array:
    return union([category("Z"), of("\t\n\v\f\r\x85")])


def complement(charset: Array) -> Array:
    return np.setxor1d(charset, [0])


def union(charsets: Sequence[Array]) -> Array:
    points = np.unique(np.concatenate(charsets))
    return _edges(points, np.any([_contains(charset, points) for charset in charsets], axis=0))


def partition(charsets: Sequence[Array]) -> tuple[Array, Array]:
    """Group the characters that no set tells apart: each code point's class, and a table of [class, set]."""
    points = np.unique(np.concatenate([[0], *charsets]))
    points = points[points < CODE_POINTS]
    membership = np.stack([_contains(charset, points) for charset in charsets], axis=1)
    numbers: dict[bytes, int] = {}
    classes = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in membership])
    table = membership[np.unique(classes, return_index=True)[1]]
    return np.repeat(classes.astype(np.uint8), np.diff(points, append=CODE_POINTS)), table


def _contains(charset: Array, points: Array) -> Array:
    inside: Array = np.searchsorted(charset, points, side="right") % 2 == 1
    return inside


def _edges(points: Array, inside: Array) -> Array:
    edges: Array = points[np.diff(inside, prepend=False)]
    return edges


@cache
def _runs() -> tuple[Array, Array]:
    lines = files(__package__).joinpath("categories.txt").read_text("ascii").splitlines()
    runs = [run for line in lines if not line.startswith("#") for run in line.split()]
    return offsets_of([int(run[2:]) for run in runs])[:-1], np.array([run[:2] for run in runs])
