"""One record, and the names of its keys as people spell them."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from snugbatch.core.problems import quote

_SHOWN_KEYS = 12


class Record:
    """A record that remembers which of its keys were taken. Keys match in any case, and a null is as good as absent."""

    __slots__ = ("_spellings", "fields", "kept", "notes", "read", "value")

    def __init__(self, value: Any, kept: Collection[str] = ()) -> None:
        """`kept` are the folded keys that are stored as fields of their own."""
        self.value, self.kept = value, kept
        #: Empty for a record that is no mapping, such as a line of text.
        self.fields: Mapping[Any, Any] = value if isinstance(value, dict | Mapping) else {}
        self._spellings = _by_folded_name(tuple(self.fields))
        self.read: set[str] = set()
        #: What the build's account should count of it, as pairs of a topic and a name.
        self.notes: set[tuple[str, str]] = set()

    def peek(self, name: str) -> Any:
        """The value under a name in lower case, which does not count as read."""
        key = name if name in self.fields else self._spellings.get(name)
        return None if key is None else self.fields[key]

    def take(self, *names: str) -> Any:
        """The value under the first of these names that the record has."""
        for name in names:
            key = name if name in self.fields else self._spellings.get(name)
            if key is not None and (value := self.fields[key]) is not None:
                self.read.add(key)
                return value
        return None

    def first(self, *names: str) -> str | None:
        """The first of these names that the record has."""
        return next((name for name in names if self.peek(name) is not None), None)


def from_json(value: Any) -> Any:
    """Parse a list or an object that is given as JSON text, as in a cell of a table. All else stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value.tolist() if hasattr(value, "tolist") else value  # pandas gives lists as arrays.


def find_key(keys: Iterable[object], wanted: str) -> str | None:
    """The key that is `wanted`: exactly or, failing that, regardless of case and of spaces for underscores."""
    keys = tuple(keys)
    return wanted if wanted in keys else _by_folded_name(keys).get(folded(wanted))


def folded(key: str) -> str:
    return key.strip().casefold().replace(" ", "_")


def list_keys(keys: Iterable[object]) -> str:
    """For a message: `'id', 'body'`."""
    quoted = [quote(key) for key in keys]
    more = f" and {len(quoted) - _SHOWN_KEYS:,} more" if len(quoted) > _SHOWN_KEYS else ""
    return ", ".join(quoted[:_SHOWN_KEYS]) + more or "none"


@lru_cache(256)
def _by_folded_name(keys: tuple[Any, ...]) -> dict[str, str]:
    return {folded(key): key for key in reversed(keys) if isinstance(key, str)}
