"""Fields by name: those that a user chooses are checked, and any is described in a store and opened from it."""

import json
import re
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from snugbatch import fields as own_fields
from snugbatch.core.problems import quote
from snugbatch.fields.base import FIELD_TYPES, OWN_TYPE, Field, type_name
from snugbatch.fields.packed import PackedReader
from snugbatch.fields.readers import FieldReader
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

_NAME = re.compile(r"[^\W\d]\w*")
#: The module of each of our types, which is imported only for a store that has it.
_MODULES = {name: name.lower() for name in (*own_fields.__all__, "Preference", "String")}
_MODULES |= {"Field": "base", "IllustratedText": "illustrated"}
_MODULES |= {"SentencePair": "sentence_pair", "TaggedWords": "tagged_words"}


class _NotImported(Field):
    """Stands for a user's class that this process lacks. Plans, checks and exports need only what is stored."""

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name

    def decode(self, stored: Any) -> Any:
        raise ValueError(f"this store has a field of the class {self.type_name}; import it before opening the store")


def chosen_fields(
    option: str, given: Mapping[str, Field] | Iterable[str] | None, taken: Iterable[str]
) -> dict[str, Field]:
    """Check the fields of `fields=` or `keep=`. A bare name stands for a `Value`. The names `taken` are refused."""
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
    return {name: field.bound_to(name) for name, field in given.items()}


def described(field: Field) -> tuple[str, dict[str, Any]]:
    """The type that opens a field, and its options as plain JSON."""
    opener = type(field)
    is_ours = type_name(opener).startswith(OWN_TYPE)
    while is_ours and opener.__name__ not in _MODULES:  # It only builds in a way of its own.
        opener = opener.__mro__[1]
    try:
        options = json.loads(json.dumps(field.stored_options(), allow_nan=False))
        if not is_ours:  # Better now than when the store is opened.
            opener(key=field.key, **options)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{opener.__name__} cannot be made again from its attributes ({error}); give its __init__ a key, keep"
            " each option as JSON under its own name, and start other attributes with an underscore"
        ) from None
    return type_name(opener), options


def class_of(stored: StoredField) -> type[Field] | None:
    """Look up a field's class. A user's must have been imported, since a store never makes code run."""
    if not stored.type.startswith(OWN_TYPE):
        return FIELD_TYPES.get(stored.type)
    if (name := stored.type.removeprefix(OWN_TYPE)) not in _MODULES:
        raise ValueError(
            f"{stored.store.path} has a field of the type {quote(name)}, which this release lacks; upgrade it"
        )
    own: type[Field] = getattr(import_module(f"snugbatch.fields.{_MODULES[name]}"), name)
    return own


def open_field(stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
    if (cls := class_of(stored)) is None:
        return PackedReader(_NotImported(stored.type), stored, table, is_sized=stored.info.get("sized", True))
    return cls.open(stored, table, root, **options)
