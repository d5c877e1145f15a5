"""A record that remembers which of its fields were read."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from snugbatch.inputs.block_records import GUESSED
from snugbatch.inputs.names import folded

#: What the build's account should count of a record, as pairs of a topic and a name.
Notes = set[tuple[str, str]]


def dialect_note(name: str) -> tuple[str, str]:
    return GUESSED, f"the dialect is {name}"


class Record:
    """Names are found regardless of case, and a null is as good as absent. `kept` fields are stored as they are."""

    __slots__ = ("_keys", "fields", "kept", "notes", "read", "value")

    def __init__(self, value: Any, kept: Collection[str] = ()) -> None:
        self.value, self.kept = value, kept
        self.fields: Mapping[Any, Any] = value if isinstance(value, dict | Mapping) else {}
        self._keys = _by_folded_name(tuple(self.fields))
        self.read: set[str] = set()
        self.notes: Notes = set()

    def peek(self, name: str) -> Any:
        key = name if name in self.fields else self._keys.get(name)
        return None if key is None else self.fields[key]

    def take(self, *names: str) -> Any:
        """The value of the first of these that the record has."""
        for name in names:
            key = name if name in self.fields else self._keys.get(name)
            if key is not None and (value := self.fields[key]) is not None:
                self.read.add(key)
                return value
        return None

    def first(self, *names: str) -> str | None:
        return next((name for name in names if self.peek(name) is not None), None)

    def is_kept(self, name: str) -> bool:
        return any(folded(kept) == name for kept in self.kept)


def from_json(value: Any) -> Any:
    """CSV and Arrow cannot hold lists and objects of many shapes, so datasets keep them as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value.tolist() if hasattr(value, "tolist") else value  # pandas gives lists as arrays.


@lru_cache(256)
def _by_folded_name(keys: tuple[Any, ...]) -> dict[str, str]:
    return {folded(key): key for key in reversed(keys) if isinstance(key, str)}
