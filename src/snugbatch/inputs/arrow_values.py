"""Giving Arrow's values back the form that the same records have in JSON Lines.

Arrow gives each struct every key that any of them has, as null; Hugging Face keeps uneven objects as JSON text; and
both turn a string that looks like a date into one.
"""

import datetime
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from snugbatch.inputs.jsontext import parse_json

Mender: TypeAlias = Callable[[Any], Any]


def record_mender(schema: pa.Schema, *, json_is_parsed: bool = False) -> Mender | None:
    """What mends a record of this schema, or None if it needs nothing. An empty column stays in it, as None."""
    # Hugging Face's "translation" is a set of columns, in which null is an empty text.
    menders = _menders([field for field in schema if field.name != "translation"], json_is_parsed)
    return partial(_mend_fields, menders, True) if menders else None


def needs_mending(field: pa.Field) -> bool:
    return _mender(field, json_is_parsed=False) is not None


def without_inner_nulls(record: Any, *, is_inner: bool = False) -> Any:
    """For records that came out of Arrow, where its schema is no longer known."""
    inner = partial(without_inner_nulls, is_inner=True)
    if isinstance(record, dict):
        keeps_nulls = not is_inner or record.keys() == {"bytes", "path"}
        return _mend_fields(dict.fromkeys(record.keys() - {"translation"}, inner), keeps_nulls, record)
    return _mend_items(inner, record)


def _menders(fields: list[pa.Field], json_is_parsed: bool) -> dict[str, Mender]:
    return {field.name: mender for field in fields if (mender := _mender(field, json_is_parsed))}


def _mender(field: pa.Field, json_is_parsed: bool) -> Mender | None:
    kind = field.type
    # A release of Arrow that does not know an extension leaves its name in the field's metadata.
    extension = getattr(kind, "extension_name", "").encode() or (field.metadata or {}).get(b"ARROW:extension:name")
    if extension == b"arrow.json":
        return None if json_is_parsed else parse_json
    if pa.types.is_temporal(kind):
        return _iso_text
    if pa.types.is_map(kind):
        return partial(_mend_map, _mender(kind.item_field, json_is_parsed))
    if pa.types.is_struct(kind):
        is_media = {each.name for each in kind} == {"bytes", "path"}
        return None if is_media else partial(_mend_fields, _menders(list(kind), json_is_parsed), False)
    mender = _mender(kind.value_field, json_is_parsed) if hasattr(kind, "value_field") else None
    return mender and partial(_mend_items, mender)


def _mend_fields(menders: dict[str, Mender], keeps_nulls: bool, fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {
        key: menders[key](value) if key in menders and value is not None else value
        for key, value in fields.items()
        if keeps_nulls or value is not None
    }


def _mend_items(mender: Mender, items: Any) -> Any:
    return [None if item is None else mender(item) for item in items] if isinstance(items, list) else items


def _mend_map(mender: Mender | None, pairs: Any) -> Any:
    return {str(key): mender(value) if mender and value is not None else value for key, value in dict(pairs).items()}


def _iso_text(value: Any) -> Any:
    if not isinstance(value, datetime.date | datetime.time):
        return value
    return value.isoformat().removesuffix("T00:00:00")
