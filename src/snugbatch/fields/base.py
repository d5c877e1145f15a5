"""`Field`: the base of snugbatch's own fields, and of yours."""

import copy
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from snugbatch.core.arrays import stack_padded
from snugbatch.core.checks import whole_number
from snugbatch.core.problems import quote, warn
from snugbatch.core.ragged import Values
from snugbatch.core.types import Array, Batch
from snugbatch.fields.findings import Findings
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.fields.value_bytes import packed, unpacked
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

OWN_TYPE = "snugbatch."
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
        return OWN_TYPE * cls.__module__.startswith(OWN_TYPE) + cls.__name__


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
