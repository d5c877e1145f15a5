"""One record, and the names of its keys as people spell them."""

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from snugbatch.core.problems import quote

_SHOWN_KEYS = 12


class Scope(NamedTuple):
    """What a dialect knows of a record's sample, by which the build's account judges the keys that it left unread."""

    #: The sample's text or turns. A key that only repeats them is harmless.
    content: Any
    #: The keys to which its conventions give a meaning.
    known: Collection[str]
    is_dialogue: bool = False
    #: Whether any list or object may be a part of it, and from how many bytes on any text may.
    has_structure: bool = False
    least_text: float = math.inf


class Spread(dict[str, Any]):
    """An object whose keys are also its record's own, and are accounted for there."""


class Record:
    """A record that remembers which of its keys were taken. Keys match in any case, and a null is as good as absent."""

    __slots__ = ("_entered", "_spellings", "fields", "kept", "notes", "read", "scope", "value")

    def __init__(self, value: Any, kept: Collection[str] = ()) -> None:
        """`kept` are the folded keys that are stored as fields of their own."""
        self.value, self.kept = value, kept
        #: Empty for a record that is no mapping, such as a line of text.
        self.fields: Mapping[Any, Any] = value if type(value) is dict or isinstance(value, Mapping) else {}
        self._spellings = _by_folded_name(tuple(self.fields))
        self.read: set[str] = set()
        #: What the build's account should count of it, as pairs of a topic and a name.
        self.notes: set[tuple[str, str]] = set()
        #: A dialect sets it. It is called only if an unread key is in doubt.
        self.scope: Callable[[], Scope] | None = None
        self._entered: list[tuple[str, Record]] = []

    def enter(self, name: str, value: Any) -> "Record":
        """An object that lies under a key, such as a turn, as a record whose keys must be accounted for too."""
        inner = Record(value)
        inner.notes = self.notes
        self._entered.append((name, inner))
        return inner

    def unread_within(self) -> Iterator[str]:
        """The path of each key that holds something and was not taken, in the objects that were entered."""
        for name, inner in self._entered:
            if len(inner.read) < len(inner.fields):
                unread = (key for key, value in inner.fields.items() if key not in inner.read and not is_empty(value))
                yield from (f"{name}.{key}" for key in unread)
            if inner._entered:
                yield from (f"{name}.{path}" for path in inner.unread_within())

    def peek(self, name: str) -> Any:
        """The value under a name in lower case, which does not count as read."""
        key = self._spellings.get(name)
        return None if key is None else self.fields[key]

    def take(self, *names: str) -> Any:
        """The value under the first of these names that the record has."""
        for name in names:
            if name in self._spellings and (value := self.fields[key := self._spellings[name]]) is not None:
                self.read.add(key)
                return value
        return None

    def first(self, *names: str) -> str | None:
        """The first of these names that the record has."""
        for name in names:
            if name in self._spellings and self.fields[self._spellings[name]] is not None:
                return name
        return None


def from_json(value: Any) -> Any:
    """Parse a list or an object that is given as text, as in a cell of a table. All else stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        if value.startswith(("[{'", "{'")):  # As pandas writes a cell. NumPy parts the items by line ends.
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(value.replace("}\n {", "}, {"))
    return value.tolist() if hasattr(value, "tolist") else value  # pandas gives lists as arrays.


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing. 0 and false do hold something."""
    if isinstance(value, str):
        return len(value) < 8 and value.strip() in ("", "[]", "{}")
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, float) and math.isnan(value)) or getattr(value, "size", 1) == 0


def find_key(keys: Iterable[object], wanted: str) -> str | None:
    """The key that is `wanted`: exactly or, failing that, regardless of case and of spaces for underscores."""
    keys = tuple(keys)
    return wanted if wanted in keys else _by_folded_name(keys).get(folded(wanted))


def folded(key: str) -> str:
    return key.strip().casefold().replace(" ", "_")


def snake_case(key: str) -> str:
    """`lossMask` and `Loss mask` are `loss_mask`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ .-]", "_", key.strip()).lower()


def list_keys(keys: Iterable[object]) -> str:
    """For a message: `'id', 'body'`."""
    quoted = [quote(key) for key in keys]
    more = f" and {len(quoted) - _SHOWN_KEYS:,} more" if len(quoted) > _SHOWN_KEYS else ""
    return ", ".join(quoted[:_SHOWN_KEYS]) + more or "none"


@lru_cache(256)
def _by_folded_name(keys: tuple[Any, ...]) -> dict[str, str]:
    """Each key by its folded name, and by its own."""
    names = [key for key in reversed(keys) if isinstance(key, str)]
    return {folded(key): key for key in names} | {key: key for key in names}
