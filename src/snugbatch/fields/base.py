"""`Field`: the base of snugbatch's own fields, and of yours."""

import copy
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from snugbatch.core.arrays import stack_padded
from snugbatch.core.checks import whole_number
from snugbatch.core.columns import Column
from snugbatch.core.findings import Findings
from snugbatch.core.problems import BadRecordError, quote, warn
from snugbatch.core.types import Array
from snugbatch.fields.packed import PackedReader, packed
from snugbatch.fields.readers import FieldReader
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values

T = TypeVar("T")

#: A field's columns, by their parts' names. The parts "key" and "subject" are its share of the sample's two hashes.
Columns: TypeAlias = dict[str, Column]
#: A part by which one field of a build makes several samples of a record: each sample's row in the block. The rows
#: rise, and none is left out. Every other field repeats its value.
ROWS = "rows"

OWN_TYPE = "snugbatch."
_USUAL_FILE_BYTES = 64 << 10
#: By the name that stores know it by, each field's class that has been imported.
FIELD_TYPES: dict[str, type["Field"]] = {}


class Learnt(NamedTuple):
    """What opening a field needs beside its options: small JSON for the manifest, and JSON of any size beside it."""

    info: dict[str, Any]
    asset: Any = None


class Field:
    """One named part of every sample. Subclass it to store what snugbatch has no field for.

    `encode` checks a record's value and gives what is stored. Add `size` to have batches planned by it, and `decode`,
    `cut` or `collate` where the defaults do not fit. `key` is the value's key in a record, by default the field's name.

    Options are keyword arguments, kept as JSON in attributes of the same names. A store holds them with the class's
    name, never its code: import the class before opening the store, and change an option when `encode` changes.
    """

    #: Whether a record's string is the path of a file. `encode` then gets its `Path`, and a build notices its changes.
    takes_paths: ClassVar[bool] = False
    #: The options of opening a store that this field takes.
    opening_options: ClassVar[tuple[str, ...]] = ()
    #: A sample's subject is that of its first field of the highest rank. At rank 0 it is that of all its fields.
    subject_rank: ClassVar[int] = 1
    _name = ""

    def __init__(self, key: str | None = None) -> None:
        if not isinstance(key, str | None):
            raise TypeError(f"a field's first argument is its key in the record, not {quote(key)}")
        self.key = key

    def __init_subclass__(cls) -> None:
        earlier, FIELD_TYPES[type_name(cls)] = FIELD_TYPES.get(type_name(cls), cls), cls
        if earlier.__module__.replace("__mp_", "__") != cls.__module__.replace("__mp_", "__"):
            warn(
                f"{earlier.__module__} and {cls.__module__} both have a field called {cls.__name__}. A store names its"
                " fields' classes without their modules, so the later one will read the stores of both; rename one"
            )

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.stored_options().items())
        return f"{type(self).__name__}({self.key!r}{options})"

    # The easy way: one value at a time.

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

    # The steps of a build, in their order. They take whole columns, and by default go the easy way.

    def bound_to(self, name: str) -> Self:
        """A copy that knows its name in the store, and so its key."""
        bound = copy.copy(self)
        bound._name, bound.key = name, getattr(self, "key", None) or name
        return bound

    def stored_options(self) -> dict[str, Any]:
        """As JSON, all that decides what is stored."""
        return {name: value for name, value in vars(self).items() if name != "key" and not name.startswith("_")}

    def values_in(self, block: "Block", *, is_alone: bool) -> "Values":
        """Read the field's values, unless a dialect has given them. For a lone field, a bare record is its value."""
        return block.column(str(self.key), bare=is_alone)

    def linked_bytes(self, value: Any) -> float:
        """Estimate how much a value brings in from another file, by which the input is cut into shards."""
        return _USUAL_FILE_BYTES if self.takes_paths and isinstance(value, str) else 0

    def learn(self, values: "Values", block: "Block") -> Counter[str] | None:
        """Count what must be known of all the input before any of it is encoded, if `needs_learning`."""
        return None

    def after_learning(self, counts: Counter[str]) -> Self:
        return self

    @property
    def needs_learning(self) -> bool:
        return False

    @property
    def suits_threads(self) -> bool:
        """Whether `encode_block` runs without the interpreter's lock, given values that are no list."""
        return False

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        """Make columns with a row for each record of the block, and reject the bad ones."""

        def encode(value: Any, row: int) -> Any:
            return self.encode(block.file(row, value) if self.takes_paths and isinstance(value, str) else value)

        return self._packed_columns(values, block, encode)

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        """Bring the columns of a shard's sound records into their stored form, and note what `finish_build` needs.

        Without a "key", all the columns are hashed, and without a "subject", the key serves.
        """
        sizes: Any = columns["size"]
        if len(sizes):
            found.note_largest(f"{self._name} size", sizes.max() + 1)
            found.note_largest(f"{self._name} unsized", sizes.min() < 0)
        return columns

    def finish_build(self, found: Findings) -> Learnt:
        """Once all shards are made: warn, and give what opening the field needs."""
        if (largest := found.largest.get(f"{self._name} size")) is None:
            return Learnt({})
        if largest and found.largest[f"{self._name} unsized"]:
            raise ValueError(f"{type(self).__name__}.size must give a number for every sample, or None for every one")
        return Learnt({"sized": bool(largest), "largest": [largest - 1] if largest else []})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        """Make the reader of some rows. `root` is where stored paths start, and `options` are `opening_options`."""
        field = cls(key=stored.key, **stored.options)
        return PackedReader(field, stored, table, is_sized=stored.info.get("sized", cls.size is not Field.size))

    def _each(self, values: "Values", block: "Block", convert: Callable[[Any, int], T], blank: T) -> list[T]:
        """Convert each present record's value. Where that raises a `ValueError`, the record is bad and gets `blank`."""
        from snugbatch.inputs.blocks import as_objects  # Opening a store does without the readers.

        converted, given = [blank] * len(block), as_objects(values)
        for row in np.flatnonzero(block.present).tolist():
            if given[row] is not None and not isinstance(given[row], BadRecordError):
                try:
                    converted[row] = convert(given[row], row)
                except ValueError as error:
                    block.reject(row, self._about(str(error)))
        return converted

    def _about(self, fault: str) -> str:
        return f"{quote(self.key)}: {fault}"

    def _packed_columns(self, values: "Values", block: "Block", encode: Callable[[Any, int], Any]) -> Columns:
        def pack(value: Any, row: int) -> tuple[bytes, str, int, int]:
            stored = encode(value, row)
            size = self.size(stored)
            size = -1 if size is None else whole_number(f"the size of {self._name}", size, minimum=0)
            return *packed(stored), size, group_of(self._shared_shape(stored))

        rows = self._each(values, block, pack, (b"", "", 0, 0))
        content, forms, sizes, groups = ([row[part] for row in rows] for part in range(4))
        numbers: dict[str, Array] = {"size": np.array(sizes, np.int64), "group": np.array(groups, np.uint32)}
        return {"content": content, "form": forms, **numbers}

    def _shared_shape(self, stored: Any) -> tuple[int, ...]:
        """What the samples of a batch must agree in. Padding along the first axis needs the others equal."""
        pads = type(self).collate is Field.collate and type(self).decode is Field.decode
        return np.shape(stored)[1:] if pads and isinstance(stored, np.ndarray) and self.size(stored) is not None else ()


def rows_of(columns: Columns, block: "Block") -> Any:
    """Each sample's row in the block."""
    return columns[ROWS] if ROWS in columns else np.arange(len(block))


def group_of(shared_shape: tuple[int, ...]) -> int:
    return zlib.crc32(repr(shared_shape).encode())


def type_name(cls: type[Field]) -> str:
    """What a store calls the class. It lacks the module, which for a script's own class depends on how that is run."""
    return OWN_TYPE + cls.__name__ if cls.__module__.startswith(OWN_TYPE) else cls.__name__
