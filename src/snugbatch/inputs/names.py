"""The names of a record's fields, as people spell them."""

from collections.abc import Iterable, Mapping
from typing import Any

from snugbatch.core.problems import quote

_SHOWN_FIELDS = 12


def find_field(names: Iterable[object], wanted: str) -> str | None:
    """The name that is `wanted`: exactly or, failing that, regardless of case and of spaces for underscores."""
    texts = [name for name in names if isinstance(name, str)]
    if wanted in texts:
        return wanted
    return next((name for name in texts if folded(name) == folded(wanted)), None)


def value_in(record: Any, keys: Iterable[str]) -> Any:
    """Under the first of the keys that the record has. One without fields is itself the value."""
    if not isinstance(record, Mapping):
        return record
    return next((record[name] for key in keys if (name := find_field(record, key)) and record[name] is not None), None)


def folded(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def list_fields(names: Iterable[object]) -> str:
    """For a message: `'id', 'body'`."""
    quoted = [quote(name) for name in names]
    more = f" and {len(quoted) - _SHOWN_FIELDS:,} more" if len(quoted) > _SHOWN_FIELDS else ""
    return ", ".join(quoted[:_SHOWN_FIELDS]) + more or "none"
