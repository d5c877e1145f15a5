"""The fields that a user chooses with `fields=` or `keep=`: checked, described in the store, and opened again."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snugbatch import fields as own_fields
from snugbatch.core.problems import quote
from snugbatch.fields.base import OWN_TYPE, Field, StoredField, ValuesReader
from snugbatch.fields.readers import FieldReader
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

_NAME = re.compile(r"[^\W\d]\w*")


class _NotImported(Field):
    """Stands for a user's class that this process lacks. Plans, checks and exports need only what is stored."""

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name

    def decode(self, stored: Any) -> Any:
        raise ValueError(f"this store has a field of the class {self.type_name}; import it before opening the store")


def named_fields(option: str, given: Mapping[str, Field] | Iterable[str] | None, taken: Iterable[str]) -> list[Field]:
    """The fields of `fields=` or `keep=`. A bare name stands for a `Value`. The names `taken` are refused."""
    if not isinstance(given, Mapping):
        given = {name: own_fields.Value() for name in ([given] if isinstance(given, str) else given or ())}
    reserved = {*taken, "indices", "loss_weights", *(f"{name}_lengths" for name in given)}
    for name, field in given.items():
        if not isinstance(field, Field):
            raise TypeError(f"{option}[{quote(name)}] must be a field such as fields.Value(), not {quote(field)}")
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in reserved:
            fault = "is taken in samples or batches" if name in reserved else "is not one word"
            raise ValueError(
                f"the name {quote(name)} in {option} {fault}; choose another, and give the record's key to the field,"
                f" as in {{'my_name': fields.Value({quote(name)})}}"
            )
    return [field._named(name) for name, field in given.items()]


def field_to_json(field: Field) -> dict[str, Any]:
    try:
        options = json.loads(json.dumps(field._options(), allow_nan=False))
        if not field._type_name().startswith(OWN_TYPE):  # Better now than when the store is opened.
            type(field)(key=field._key, **options)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{type(field).__name__} cannot be made again from its attributes ({error}); give its __init__ a key, keep"
            " each option as JSON under its own name, and start other attributes with an underscore"
        ) from None
    return {"name": field._name, "type": field._type_name(), "key": field._key, "options": options}


def open_field(saved: Mapping[str, Any], store: Store, table: Table, root: Path | None) -> FieldReader:
    """Undoes `field_to_json`. A class is looked up among those that are imported: a store never makes code run."""
    stored, kind = StoredField(saved["name"], saved["key"], saved["options"], store, table, root), saved["type"]
    if not kind.startswith(OWN_TYPE):
        return Field._types[kind]._open(stored) if kind in Field._types else ValuesReader(_NotImported(kind), stored)
    own: Any = Field if kind == Field._type_name() else getattr(own_fields, kind.removeprefix(OWN_TYPE), None)
    if not hasattr(own, "_open"):
        raise ValueError(f"{store.path} has a field of the type {quote(kind)}, which this release lacks; upgrade it")
    reader: FieldReader = own._open(stored)
    return reader
