"""What the readers of all formats check."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from snugbatch.bpe.splitting.automaton import scanner_for
from snugbatch.bpe.splitting.syntax import PatternError
from snugbatch.core import limits
from snugbatch.core.problems import quote
from snugbatch.core.types import Array


class MalformedError(Exception):
    """A fault in a tokenizer's file. Whoever knows the file's name turns it into a `DataError`."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(f"{message}; get a sound copy of the file, or save it again")
        self.line = line


class FeatureError(Exception):
    """A sound file that cannot be run exactly. The message names the feature."""


def checked_id(value: Any, place: str, line: int | None = None) -> int:
    if type(value) is not int or not 0 <= value < limits.MAX_VOCAB_SIZE:
        raise MalformedError(
            f"{place} has the id {quote(value)}, but ids are whole numbers below {limits.MAX_VOCAB_SIZE:,}", line
        )
    return value


def by_id(ids: dict[str, Any], place: str) -> dict[int, str]:
    """Turn a map from names to ids around."""
    if set(map(type, ids.values())) == {int}:
        names = dict(zip(ids.values(), ids, strict=True))
        if len(names) == len(ids) and min(names) >= 0 and max(names) < limits.MAX_VOCAB_SIZE:
            return names
    names = {}
    for name, id_ in ids.items():
        if type(id_) is not int or not 0 <= id_ < limits.MAX_VOCAB_SIZE:
            checked_id(id_, f"{place}: {quote(name)}")
        if names.setdefault(id_, name) is not name:
            raise MalformedError(f"{place}: {quote(names[id_])} and {quote(name)} both have the id {id_}")
    return names


def checked_pattern(pattern: str) -> str:
    try:
        scanner_for(pattern)
    except PatternError as error:
        raise FeatureError(f"the split pattern {quote(pattern)} (because of {error})") from None
    return pattern


def listed(tokens: dict[int, bytes]) -> list[bytes | None]:
    return list(map(tokens.get, range(max(tokens, default=-1) + 1)))


def merge_array(merges: Sequence[tuple[int, int, int]]) -> Array:
    return np.array(merges, np.int32).reshape(-1, 3)
