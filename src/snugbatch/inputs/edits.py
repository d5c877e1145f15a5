"""The user's own changes to each record, before anything reads it: `convert`, then `rename`, then `ignore`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core.problems import BadRecordError, quote
from snugbatch.inputs.records import Spread, find_key, from_json, is_empty

#: The keys that a listing gives a picture and its text, and the names under which `convert` gets them.
_LISTED_AS = {"__image": "image", "__text": "text"}


@dataclass(frozen=True)
class Edits:
    """Keys are paths, in which a dot goes into an object or through a list. `met` counts the records with each."""

    convert: Callable[[Any], Any] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.convert or self.rename or self.ignore)

    def of_table(self, table: pa.Table, met: Counter[str]) -> pa.Table | None:
        """The edited table, or `None` if it takes more than renaming and dropping whole columns."""
        names = table.column_names
        renamed = {key: path for path in self.rename if (key := find_key(names, path))}
        names = [self.rename[renamed[name]] if name in renamed else name for name in names]
        ignored = {key: path for path in self.ignore if (key := find_key(names, path))}
        if self.convert or self._is_deep or len(set(names)) < len(names):
            return None
        edited = table.rename_columns(names)
        for own, paths in ((table, renamed), (edited, ignored)):
            met.update({path: len(own) - own[key].null_count for key, path in paths.items()})
        return edited.drop_columns(list(ignored))

    def of_record(self, record: Any, met: Counter[str]) -> list[Any]:
        """The records that one becomes. A `BadRecordError` stands for one that cannot be made."""
        if isinstance(record, BadRecordError):
            return [record]
        try:
            return [self._with_our_keys(own, met) for own in self._converted(record)]
        except BadRecordError as error:
            return [error.with_traceback(None)]

    def preview(self, record: Any) -> Any:
        """The first record that one will become, for a source that must know a key's value to list it."""
        return next((own for own in self.of_record(record, Counter()) if not isinstance(own, BadRecordError)), record)

    @cached_property
    def _is_deep(self) -> bool:
        return any("." in path for path in (*self.rename, *self.rename.values(), *self.ignore))

    def _converted(self, record: Any) -> list[Any]:
        if self.convert is None:
            return [record]
        keys = record if isinstance(record, Mapping) else {}
        listed = {key: record[key] for key in keys if str(key).startswith("__")}  # What a folder's listing has added.
        shown = {key: name for key, name in _LISTED_AS.items() if key in keys and name not in keys}
        if _LISTED_AS.keys() & listed:
            record = {shown.get(key, key): value for key, value in record.items() if key in shown or key not in listed}
        try:
            made = self.convert(_copied(record))
            made = list(made) if isinstance(made, Iterator) else made
        except Exception as error:  # noqa: BLE001 - It is the user's program.
            raise BadRecordError(f"convert raised {error!r:.200}; mend it, or have it return None") from None
        if not isinstance(made, list) or (made and isinstance(made[0], Number)):  # Ids are one record.
            made = [made]
        return [_relisted(own, listed, shown) if isinstance(own, Mapping) else own for own in made if own is not None]

    def _with_our_keys(self, record: Any, met: Counter[str]) -> Any:
        if isinstance(record, list) and any(path.startswith("messages.") for path in (*self.rename, *self.ignore)):
            record = {"messages": record}  # A dialogue may be a bare list of turns.
        if not (isinstance(record, Mapping) and (self.rename or self.ignore)):
            return record
        record = _copied(record) if self._is_deep else dict(record)
        # All are taken before any is put back, so that two keys can swap. A path may also start at a key's new name.
        moves = {path: _take(record, path, self.rename[path]) for path in sorted(self.rename, key=len, reverse=True)}
        _put(moves)
        later = {path: _take(record, path, new) for path, new in self.rename.items() if "." in path and not moves[path]}
        _put(later)
        ignored = {path: _take(record, path) for path in self.ignore}
        met.update(path for own in (moves, later, ignored) for path, taken in own.items() if taken)
        return record


def _relisted(made: Mapping[str, Any], listed: Mapping[str, Any], shown: Mapping[str, str]) -> dict[str, Any]:
    """Give a converted record the listing's keys back, with what was made of them. It may lose its text, no more."""
    record = {**listed, **made}
    for key, name in shown.items():
        record[key] = record.pop(name, None if name == "text" else listed[key])
    return record


#: A value that was taken out, the object that it is to go into, and its path from there.
_Move = tuple[Any, dict[str, Any], str]


def _take(holder: Any, path: str, target: str = "") -> list[_Move]:
    """Take out all that a path names. A value that was reached through a list stays in its item."""
    if isinstance(holder, list):
        return [move for item in holder for move in _take(item, path, target)]
    if not isinstance(holder, dict):
        return []
    if (key := find_key(holder, path)) is not None:
        value = holder.pop(key)
        return [] if value is None else [(value, holder, target)]
    head, _, rest = path.partition(".")
    if not rest or (key := find_key(holder, head)) is None:
        return []
    inner, inner_target = from_json(holder[key]), target.removeprefix(f"{head}.")
    if moves := _take(inner, rest, inner_target):
        holder[key] = inner
    leaves = inner_target == target
    return [(value, holder if leaves and own is inner else own, new) for value, own, new in moves]


def _put(moves: Mapping[str, list[_Move]]) -> None:
    for path, own in moves.items():
        for value, holder, target in own:
            *steps, key = target.split(".")
            for step in steps:
                holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder
            if not isinstance(holder, dict) or not is_empty(holder.get(key)):
                fault = f"{quote(path)} cannot be renamed to {quote(target)}, which is taken"
                raise BadRecordError(f"{fault}; rename that key too")
            holder[key] = value


def _copied(value: Any) -> Any:
    """Objects and lists anew, so that the user's own stay as they are."""
    if isinstance(value, Mapping):
        copy = {key: _copied(own) for key, own in value.items()}
        return Spread(copy) if isinstance(value, Spread) else copy
    if isinstance(value, np.ndarray) and value.dtype == object:  # pandas gives lists as arrays.
        value = value.tolist()
    if isinstance(value, list):
        return list(value) if value and isinstance(value[0], Number) else list(map(_copied, value))
    return value
