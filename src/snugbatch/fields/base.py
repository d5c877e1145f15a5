"""`Field`: the base of snugbatch's own fields, and of yours."""

import copy
import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from snugbatch import fields as own_fields
from snugbatch.core import limits
from snugbatch.core.checks import whole_number
from snugbatch.core.problems import quote, warn
from snugbatch.core.ragged import Values
from snugbatch.core.types import Array, Batch
from snugbatch.fields.findings import Findings
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

_NAME = re.compile(r"[^\W\d]\w*")
_OWN_TYPE = "snugbatch."
_SHOWN_VALUES = 24


@dataclass(frozen=True)
class StoredField:
    """All that opening a field needs."""

    name: str
    key: str
    options: Mapping[str, Any]
    store: Store
    table: Table
    root: Path | None

    @property
    def info(self) -> Any:
        """What the field noted when the build finished."""
        return self.store.manifest.info.get("fields", {}).get(self.name, {})


class Field:
    """One named part of every sample. Subclass it to store what snugbatch has no field for.

    `encode` checks a record's value and gives what is stored. Add `size` to have batches planned by it, and `decode`,
    `cut` or `collate` where the defaults do not fit. `key` is the value's key in a record, by default the field's name.

    Options are keyword arguments, kept as JSON in attributes of the same names. A store holds them with the class's
    name, never its code: import the class before opening the store, and change an option when `encode` changes.
    """

    _types: ClassVar[dict[str, type["Field"]]] = {}
    #: Whether a value may be the path of a file.
    _links_files = False
    #: Whether the store then gets that file's content.
    _copies_files = False
    _name = ""

    def __init__(self, key: str | None = None) -> None:
        if not isinstance(key, str | None):
            raise TypeError(f"a field's first argument is its key in the record, not {quote(key)}")
        self.key = key

    def __init_subclass__(cls) -> None:
        earlier, Field._types[cls._type_name()] = Field._types.get(cls._type_name(), cls), cls
        if earlier.__module__.replace("__mp_", "__") != cls.__module__.replace("__mp_", "__"):
            warn(
                f"{earlier.__module__} and {cls.__module__} both have a field called {cls.__name__}. A store names its"
                " fields' classes without their modules, so the later one will read the stores of both; rename one"
            )

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options().items())
        return f"{type(self).__name__}({self.key!r}{options})"

    def encode(self, value: Any) -> Any:
        """What to store of a record's value: a NumPy array, bytes, or JSON. A `ValueError` marks the record as bad."""
        return value

    def size(self, stored: Any) -> int | None:
        """The whole number that budgets count; `None`, for every sample, if batches need not be planned by it."""
        return None

    def decode(self, stored: Any) -> Any:
        """The sample's value, from what `encode` gave. Several threads may call this at once."""
        return stored

    def cut(self, value: Any, size: int) -> Any:
        """The value truncated to that size."""
        return value[:size]

    def collate(self, values: Sequence[Any], size: int | None) -> Any:
        """A batch's values as one. By default, arrays padded with zeros to `size`; without a size, a list."""
        return list(values) if size is None else stack_padded([np.asarray(value) for value in values], size, axis=0)

    # The build's side works a block at a time. Fields that have a faster way replace it.

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        """Columns with a row for each record of the block, bad ones included."""

        def row(value: Any) -> tuple[Any, ...]:
            stored = self.encode(self._resolved(value, records))
            size = self.size(stored)
            size = -1 if size is None else whole_number(f"the size of {self._name}", size, minimum=0)
            return *packed(stored), size, zlib.crc32(repr(self._group(stored)).encode())

        rows: list[Any] = records.each(self._key, row, (b"", "", 0, 0))
        content, forms, sizes, groups = ([each[place] for each in rows] for place in range(4))
        for number in np.flatnonzero(records.sound).tolist():
            records.tally(f"{self._name}.types", forms[number].split()[0], number)
            records.tally(f"{self._name}.sized", str(sizes[number] >= 0), number)
        return {
            f"{self._name}.content": content,
            f"{self._name}.form": forms,
            f"{self._name}.size": np.array(sizes, np.int64),
            f"{self._name}.group": np.array(groups, np.uint32),
        }

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        """Bring a shard's columns, now of sound records only, into their stored form, and note what `_finish` needs."""

    def _finish(self, found: Findings) -> None:
        """Once all shards are made: warn, and give the store what opening the field needs."""
        sized = found.tallies(f"{self._name}.sized")
        if len(sized) > 1:
            raise ValueError(f"{type(self).__name__}.size must give a number for every sample, or None for every one")
        if types := found.tallies(f"{self._name}.types"):
            found.info.setdefault("fields", {})[self._name] = {"sized": "True" in sized, "types": sorted(types)}

    @classmethod
    def _open(cls, stored: StoredField) -> FieldReader:
        return ValuesReader(cls(key=stored.key, **stored.options), stored)

    def _resolved(self, value: Any, records: "BlockRecords") -> Any:
        """The value that a record's cell stands for, such as a file's content."""
        return value

    def _weight(self, record: Any) -> float:
        """About how many bytes the record's value brings in from another file."""
        return 0

    def _group(self, stored: Any) -> object:
        """Samples share a batch only if they agree in this. Padding along the first axis needs the others equal."""
        pads = type(self).collate is Field.collate and type(self).decode is Field.decode
        return np.shape(stored)[1:] if pads and isinstance(stored, np.ndarray) and self.size(stored) is not None else ()

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "key" and not name.startswith("_")}

    @property
    def _key(self) -> str:
        return getattr(self, "key", None) or self._name

    def _named(self, name: str) -> Self:
        named = copy.copy(self)
        named._name = name
        return named

    @classmethod
    def _type_name(cls) -> str:
        """Without its module, which a script's own class changes with the way it is run."""
        return _OWN_TYPE * cls.__module__.startswith(_OWN_TYPE) + cls.__name__


class ValuesReader(FieldReader):
    """Reads through a field's own `decode`, `cut` and `collate`."""

    def __init__(self, field: Field, stored: StoredField) -> None:
        super().__init__(stored.name, stored.table)
        self.field = field
        self.size_names = (self.name,) * stored.info.get("sized", type(field).size is not Field.size)
        self.join_key = json.dumps([field._type_name(), stored.options, stored.info], sort_keys=True)

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.numbers(f"{self.name}.size", np.int64) if self.size_names else np.empty((len(self), 0), int)

    def groups(self) -> Array | None:
        return self._groups

    @cached_property
    def _groups(self) -> Array:
        return self.table.numbers(f"{self.name}.group", np.uint32)

    def traits(self) -> dict[str, object]:
        return {f"options of {self.name}": self.field._options()}

    def read(self, batch: BatchPlan) -> list[Any]:
        values = list(map(self.value, batch.indices.tolist()))
        if self.size_names and batch.truncated.any():
            for entry in np.flatnonzero(batch.lengths < batch.sizes).tolist():
                values[entry] = self.field.cut(values[entry], batch.lengths[entry].item())
        return values

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        if not self.size_names:
            return {self.name: self.field.collate(values, None)}
        lengths = batch.lengths.ravel().astype(np.int64)
        return {self.name: self.field.collate(values, batch.shape[0]), f"{self.name}_lengths": lengths}

    def stored(self, index: int) -> Any:
        shard, row = self.table.find(index)
        with shard.reading():
            form = shard.lists(f"{self.name}.form")[row].tobytes().decode()
            return unpacked(shard.lists(f"{self.name}.content")[row], form)

    def value(self, index: int) -> Any:
        return self.field.decode(self.stored(index))

    def exported(self, index: int) -> Any:
        stored = self.stored(index)
        return stored.tolist() if isinstance(stored, np.ndarray) else list(stored) if type(stored) is bytes else stored

    def described(self, index: int) -> dict[str, Any]:
        stored = self.stored(index)
        if isinstance(stored, np.ndarray) and stored.size > _SHOWN_VALUES:
            return {self.name: f"{stored.dtype.name} {list(stored.shape)}"}
        return {self.name: f"{len(stored):,} bytes" if isinstance(stored, bytes) else self.exported(index)}

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=f"{self.name}: {self.described(entry.indices.item())[self.name]}")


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


def weight_of(fields: Sequence[Field], record: Any) -> float:
    return sum(field._weight(record) for field in fields)


def value_in(record: Any, keys: Iterable[str]) -> Any:
    """Under the first of the keys that the record has. One without fields is itself the value."""
    from snugbatch.inputs.names import find_field

    if not isinstance(record, Mapping):
        return record
    return next((record[name] for key in keys if (name := find_field(record, key)) and record[name] is not None), None)


def field_to_json(field: Field) -> dict[str, Any]:
    try:
        options = json.loads(json.dumps(field._options(), allow_nan=False))
        if not field._type_name().startswith(_OWN_TYPE):  # Better now than when the store is opened.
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
    if not kind.startswith(_OWN_TYPE):
        return Field._types[kind]._open(stored) if kind in Field._types else ValuesReader(_NotImported(kind), stored)
    own: Any = Field if kind == Field._type_name() else getattr(own_fields, kind.removeprefix(_OWN_TYPE), None)
    if not hasattr(own, "_open"):
        raise ValueError(f"{store.path} has a field of the type {quote(kind)}, which this release lacks; upgrade it")
    reader: FieldReader = own._open(stored)
    return reader


def stack_padded(arrays: Sequence[Array], length: int, *, axis: int, dtype: Any = None) -> Array:
    """`[B, ...]`, with zeros up to `length` along each array's `axis`. No byte is written twice."""
    if not arrays:
        return np.empty((0, length), dtype)
    shape, axis = list(arrays[0].shape), axis % arrays[0].ndim
    shape[axis] = length
    block = np.empty((len(arrays), *shape), dtype or np.result_type(*{array.dtype for array in arrays}))
    for row, array in zip(block.swapaxes(1, axis + 1), arrays, strict=True):
        filled = array.shape[axis]
        row[:filled], row[filled:] = array.swapaxes(0, axis), 0
    return block


def packed(stored: Any) -> tuple[bytes, str]:
    """A value's bytes, and their form: "bytes", "json", or an array's type and shape."""
    if isinstance(stored, np.ndarray) and stored.dtype.kind in "biufc":
        content, form = stored.tobytes(), " ".join([stored.dtype.str, *map(str, stored.shape)])
    elif isinstance(stored, bytes):
        content, form = stored, "bytes"
    else:
        try:
            content, form = json.dumps(stored.item() if isinstance(stored, np.generic) else stored).encode(), "json"
        except TypeError:
            raise TypeError(f"encode must give a NumPy array of numbers, bytes or JSON, not {quote(stored)}") from None
    if len(content) > limits.MAX_RECORD_BYTES:
        raise ValueError(f"it is larger than the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; split it")
    return content, form


def unpacked(content: Array, form: str) -> Any:
    if form in ("bytes", "json"):
        return content.tobytes() if form == "bytes" else json.loads(content.tobytes())
    dtype, shape = _array_form(form)
    return content.view(dtype).reshape(shape)


@lru_cache(maxsize=4096)
def _array_form(form: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, *shape = form.split()
    return np.dtype(dtype), tuple(map(int, shape))
