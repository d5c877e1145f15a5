"""The classes of labels that are strings: in sorted order, or as in the store that was given as `like`."""

from collections.abc import Iterable, Sequence
from typing import Any

from snugbatch.core.problems import quote
from snugbatch.fields.value import ValueReader
from snugbatch.storage.store import Store

# A column with more values than this is one of names or notes, and is not copied into another store's manifest.
_MOST_LENT = 10_000


def classes_in(store: Store, name: str) -> list[str] | None:
    """Those of a kept field of strings, or of the tags of "tokens"."""
    info = next((field.info for field in store.fields if field.name == name), {})
    known: list[str] | None = store.manifest.options.get("classes", {}).get(name, info.get("classes"))
    if known is None and info.get("type") == "str":
        return sorted(set(ValueReader(name, store.table, "str").whole_column()))
    return known


def lent_classes(like: Store | None, names: Iterable[str]) -> dict[str, list[str]]:
    """By name, for those fields that have any. Too many are given as none, so that no label passes for known."""
    found = {} if like is None else {name: classes_in(like, name) for name in names}
    return {name: own if len(own) <= _MOST_LENT else [] for name, own in found.items() if own is not None}


def unknown_class(name: str, value: Any, classes: Sequence[str]) -> str:
    return f"{quote(name)} has {quote(value)}, but like knows only {quote(classes)}; mend or remove the record"
