"""A block's records as dialects and fields see them: values by key, faults collected, and counts for the account."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from snugbatch.core.digests import digest_bytes, digest_file
from snugbatch.core.files import stamp
from snugbatch.core.problems import Problems, quote
from snugbatch.core.ragged import Values
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import BROKEN, ArrowBlock, Block, JsonBlock, keys_of_table
from snugbatch.inputs.compression import plain_suffix
from snugbatch.inputs.files import InputFile, locate, stored_name
from snugbatch.inputs.names import find_field, list_fields
from snugbatch.inputs.texts import string_table

T = TypeVar("T")

#: The topics of `BlockRecords.tally` that every build gives an account of. A guess is named by a plain statement.
READ, UNREAD, GUESSED = "read", "unread", "guessed"
#: Keys of records, each with whether it was read, and the numbers of those records.
KeysMet = list[tuple[str, bool, Array]]

#: Starts the digest of a `Link` that was not read whole.
BY_HEAD = "head "

_HEAD_BYTES = 1 << 16
_MOST_KEYS = 500
_PLAIN_TYPES = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_boolean)


class Link(NamedTuple):
    """A file that a record names, as it was before it was read."""

    path: Path
    stamp: str
    digest: str

    @classmethod
    def to(cls, path: Path, *, by_head: bool = False) -> "Link":
        """`by_head` hashes only its length and its first bytes."""
        seen = stamp(path)
        with suppress(OSError, ValueError):
            if path.is_file() and by_head:
                with path.open("rb") as file:
                    return cls(path, seen, f"{BY_HEAD}{seen.partition('/')[0]} {digest_bytes(file.read(_HEAD_BYTES))}")
            if path.is_file():
                return cls(path, seen, digest_file(path))
        return cls(path, seen, "missing")


class BlockRecords:
    """A record is known by its *number* in the block. Fields give each a value; the build keeps the sound ones."""

    #: The folder that a store's paths are relative to, and whether the records' own paths start there too.
    root = Path()
    paths_start_at_root = True
    #: Whether a record that has no fields, such as a line of text, is itself the value. So it is for a lone field.
    bare = False
    #: Whether the field at work reads only the headers of the files that records name.
    links_by_head = False

    def __init__(self, block: Block, problems: Problems) -> None:
        self.block, self.problems = block, problems
        #: The records that fields look at, and those of them in which nobody has found a fault.
        self.present, self.sound = np.ones((2, len(block)), bool)
        #: What a dialect gives under our names, in place of the records' own fields. A `ValueError` stands for a fault.
        self.given: dict[str, Any] = {}
        #: What the fields have made of the records, by stored column.
        self.encoded: dict[str, Values] = {}
        self.tallies: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self.links: dict[str, Link] = {}
        self.read_keys: set[str] = set()
        #: Only a dialect that reads other keys in one record than in the next need fill this in.
        self.keys_met: KeysMet | None = None
        #: The number of the record that is being converted. `each` sets it.
        self.current = 0
        self._faults: dict[int, list[str]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.block)

    def records(self, wanted: Array | None = None) -> Iterator[tuple[int, Any]]:
        """Each present record, or each wanted one, as a Python value with its number. This is the slow way."""
        numbers = np.flatnonzero(self.present if wanted is None else self.present & wanted).tolist()
        if isinstance(self.block, JsonBlock) and wanted is not None and "_parsed" not in vars(self):
            parsed = ((number, self._parse(self.block, number)) for number in numbers)
        else:
            parsed = ((number, self._parsed[number]) for number in numbers)
        return ((number, record) for number, record in parsed if record is not BROKEN)

    def each(self, key: str, convert: Callable[[Any], T], blank: T) -> list[T]:
        """`convert` of each record's value. One that lacks it, or for which it raises a `ValueError`, gets `blank`."""
        values = [blank] * len(self)
        for number, value in self._values(key):
            try:
                if isinstance(value, ValueError):
                    raise value
                self.current = number
                values[number] = convert(value)
            except ValueError as error:
                self.reject(number, str(error) if key in self.given else f"{quote(key)}: {error}")
        return values

    def first_of(self, keys: tuple[str, ...], position: int) -> list[Any]:
        """For a dialect: each record's value under the first of the keys that it has, or else `None`.

        A record may also be a pair of values, of which this is the one at `position`.
        """
        values: list[Any] = [None] * len(self)
        for number, record in self.records():
            if not isinstance(record, Mapping):
                pair = record if isinstance(record, list | tuple) and len(record) == 2 else (record, None)
                values[number] = pair[position]
                continue
            names = (find_field(record, key) for key in keys)
            if name := next((name for name in names if name and record[name] is not None), None):
                self.read_keys.add(name)
                values[number] = record[name]
        return values

    def beside(self, key: str) -> Any:
        """Another value of the current record, or `None`."""
        record = self._parsed[self.current]
        if not isinstance(record, Mapping) or (name := find_field(record, key)) is None:
            return None
        self.read_keys.add(name)
        return record[name]

    def plain_column(self, key: str) -> list[Any] | None:
        """The values under `key` without a Python object for each record, if they are text or whole numbers."""
        if self.table is None or (name := find_field(self.table.column_names, key)) is None:
            return None
        column = self.table.column(self.table.column_names.index(name))
        if any(is_type(column.type) for is_type in _PLAIN_TYPES):
            with suppress(ValueError):  # Text that is not UTF-8 is the slow way's to report.
                values: list[Any] = column.to_pylist()
                self.read_keys.add(name)
                return values
        return None

    def number_type(self, key: str) -> np.dtype[Any] | None:
        """The type of the numbers in a column of Arrow lists, which they lose as Python values."""
        if not isinstance(self.block, ArrowBlock) or not (name := find_field(self.block.table.column_names, key)):
            return None
        kind = self.block.table.schema.types[self.block.table.column_names.index(name)]
        kind = getattr(kind, "storage_type", kind)
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        return np.dtype(kind.to_pandas_dtype()) if pa.types.is_floating(kind) or pa.types.is_integer(kind) else None

    @cached_property
    def table(self) -> pa.Table | None:
        return string_table(self.block)

    @property
    def untyped(self) -> bool:
        """Whether these are the rows of a CSV or TSV file, where a number is text like any other."""
        path = self.block.file.path
        return path is not None and plain_suffix(path) in (".csv", ".tsv", ".tab", ".txt")

    def linked_file(self, written: str) -> InputFile:
        """The file that the record being converted names. The build notices when it changes."""
        path = Path(os.path.normpath(locate(self._start(self.current), written.strip())))
        inside = not os.path.isabs(written) or path.is_relative_to(self.root)
        name = stored_name(self.root, os.path.relpath(path, self.root) if inside else str(path))
        if name not in self.links:
            self.links[name] = Link.to(path, by_head=self.links_by_head)
        if self.links[name].digest == "missing":
            raise ValueError(f"the file {quote(written)} is missing; correct the path or --root (root=)")
        return InputFile(path, name)

    def reject(self, number: int, message: str) -> None:
        """Leave a record out as bad. Other fields still look at it, so that one pass finds all its faults."""
        self._faults[number].append(message)
        self.sound[number] = False

    def discard(self, number: int, message: str, file: InputFile | None = None) -> None:
        """Leave a record out as so bad that no field need look at it. `file` is at fault, if not the record's own."""
        name, line = self.place(number)
        self.problems.error(name if file is None else file.name, line, message)
        self.drop(number)

    def drop(self, numbers: Array | int) -> None:
        """Have no field look at these records."""
        self.present[numbers] = self.sound[numbers] = False

    def warn(self, number: int, message: str) -> None:
        self.problems.warning(*self.place(number), message)

    def tally(self, topic: str, name: str, number: int, amount: int = 1, text: str = "") -> None:
        """Count something for the build's account, which keeps the total, and the first record with its `text`."""
        if name not in (tallies := self.tallies[topic]):
            tallies[name] = {"count": 0, "line": int(self.block.lines[number]), "text": text}
        tallies[name]["count"] += amount

    def tally_keys(self) -> None:
        """Count the sound records that have each key, as read or unread. A null is as good as absent."""
        met = self.keys_met
        if met is None:
            by_table = "_parsed" not in vars(self) and self.table is not None
            found = keys_of_table(self.table) if by_table else _keys_of_records(self.records())
            met = [(key, False, numbers) for key, numbers in found]
        met = [(key, is_read, sound) for key, is_read, numbers in met if len(sound := numbers[self.sound[numbers]])]
        for key, is_read, numbers in sorted(met, key=lambda entry: entry[2][0]):
            if not key.startswith("__"):  # An archive's or a data frame's own.
                topic = READ if is_read or key in self.read_keys else UNREAD
                is_one_too_many = len(self.tallies[topic]) >= _MOST_KEYS and key not in self.tallies[topic]
                self.tally(topic, "(others)" if is_one_too_many else key, int(numbers[0]), len(numbers))

    def first_keys(self) -> list[str]:
        """The keys of the first record, or of a table."""
        if isinstance(self.block, ArrowBlock):
            keys = [key for key, _ in keys_of_table(self.block.table.slice(0, 1))]
        else:
            keys = [key for key, _ in _keys_of_records(islice(self.block.records(Problems()), 1))]
        return [key for key in keys if not key.startswith("__")]

    def report_faults(self) -> None:
        """One error for each bad record."""
        for number, messages in sorted(self._faults.items()):
            self.problems.error(*self.place(number), self._called(number) + "; also, ".join(messages))
        self._faults.clear()

    def place(self, number: int) -> tuple[str, int | None]:
        return self.block.file.name, int(self.block.lines[number])

    def _called(self, number: int) -> str:
        """What an error about the record starts with, where its place does not say enough."""
        return ""

    def _start(self, number: int) -> Path:
        """The folder where the record's paths start."""
        return self.root if self.paths_start_at_root or self.block.file.path is None else self.block.file.path.parent

    def _values(self, key: str) -> Iterator[tuple[int, Any]]:
        column = self.given.get(key)
        if column is None and "_parsed" not in vars(self) and (plain := self.plain_column(key)) and None not in plain:
            column = plain
        if column is not None:
            yield from ((number, column[number]) for number in np.flatnonzero(self.present).tolist())
            return
        for number, record in self.records():
            if not isinstance(record, Mapping):
                if self.bare:
                    yield number, record
                else:
                    self.reject(number, f"{quote(record)} has no fields, so no {quote(key)}; write it as an object")
                    self.drop(number)
            elif (name := key if key in record else find_field(record, key)) is None or record[name] is None:
                found = list_fields(name for name, value in record.items() if value is not None)
                self.reject(number, f"the field {quote(key)} is missing (found: {found}); add it, or name another key")
            else:
                self.read_keys.add(name)
                yield number, record[name]

    @cached_property
    def _parsed(self) -> list[Any]:
        parsed, block = [BROKEN] * len(self), self.block
        if isinstance(block, JsonBlock):
            for number in np.flatnonzero(self.present).tolist():
                parsed[number] = self._parse(block, number)
            return parsed
        faults = Problems()
        for number, record in replace(block, lines=np.arange(len(block))).records(faults):
            parsed[number] = record
        for fault in faults:
            self.discard(fault.line or 0, fault.message)
        return parsed

    def _parse(self, block: JsonBlock, number: int) -> Any:
        if (record := block.parse(number, self.problems)) is BROKEN:
            self.drop(number)
        return record


def _keys_of_records(records: Iterable[tuple[int, Any]]) -> list[tuple[str, Array]]:
    numbers = defaultdict(list)
    for number, record in records:
        for key, value in record.items() if isinstance(record, Mapping) else ():
            if value is not None:
                numbers[str(key)].append(number)
    return [(key, np.array(own)) for key, own in numbers.items()]
