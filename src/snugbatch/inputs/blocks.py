"""A chunk's records, as dialects and fields see them."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from snugbatch.core.columns import to_numpy
from snugbatch.core.findings import DOUBTED, LEFT_OUT, READ, UNREAD, Findings
from snugbatch.core.problems import BadRecordError, Problem, Problems
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.inputs.edits import Edits
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.links import Link, Links
from snugbatch.inputs.records import Record, Scope, folded

#: One value for each record of a block. An Arrow array has no null, and holds large strings, large binaries, booleans,
#: numbers or lists of them. In a list, `None` is an absent value and a `BadRecordError` says why there is none.
Values: TypeAlias = pa.Array | Ragged | list[Any]
#: Gives the values of a build's fields, by their names. A field that it leaves out is read from its own key.
Dialect: TypeAlias = Callable[["Block"], dict[str, Values]]

#: Beside its fields' values, a dialect may give how often each sample comes in an epoch, and its subject's hash.
REPEATS, SUBJECT = "<repeats>", "<subject>"
#: Or the hash of what a result was computed from. It becomes a column of this name, outside the sample's key.
INPUT_KEY = "<input key>"
#: In a table, the only column of records that have no keys, such as lines of text.
BARE = "<bare>"

#: A topic of tallies: the paths of `rename` that some record had.
RENAMED = ".renamed"

_MOST_KEYS = 500


class Content(ABC):
    """Records in the form that they came in."""

    #: Whether they are rows of CSV or TSV, in which a number is text like any other.
    untyped = False
    #: What parted the cells of such rows, if that is known.
    delimiter = ""

    @abstractmethod
    def values(self) -> Iterable[Any]:
        """Each record as JSON would give it. A `BadRecordError` stands for one that cannot be read."""

    def table(self) -> pa.Table | None:
        """The same records as valid columns with distinct names, if that can be had quickly and is sure to agree.

        Only its plain columns are read, as `Values` describes them. Of the others, only the nulls are counted.
        """
        return None


@dataclass(frozen=True)
class Objects(Content):
    records: Sequence[Any]
    untyped: bool = False
    delimiter: str = ""

    def values(self) -> Iterable[Any]:
        return self.records


@dataclass(frozen=True)
class _Edited(Content):
    """Columns that were renamed or dropped. The records are edited only if someone asks for them."""

    content: Content
    edits: Edits
    columns: pa.Table
    untyped: bool = False

    def values(self) -> Iterable[Any]:
        return (self.edits.of_record(record, Counter())[0] for record in self.content.values())

    def table(self) -> pa.Table:
        return self.columns


class Block:
    """The only way to a record and to the files that it names, so it alone knows what was read.

    A record is known by its *row*. `lines` has each one's line, counted from 1 within the chunk, or 0 if it has none.
    `line_count` is what to add to the next chunk's lines. Records of several `files` come with the `rows_per_file`.
    """

    def __init__(
        self,
        content: Content,
        files: Sequence[InputFile],
        lines: Array,
        line_count: int = 0,
        problems: Iterable[Problem] = (),
        rows_per_file: Sequence[int] | None = None,
    ) -> None:
        self.content, self.files, self.lines, self.line_count = content, files, lines, line_count
        self.delimiter = content.delimiter
        #: For each row, its place in `files`.
        self.file_numbers = np.repeat(np.arange(len(files), dtype=np.int32), rows_per_file or len(lines))
        self.found = Findings(Problems(problems))
        #: The records that are still looked at, and those of them in which nobody has found a fault.
        self.present, self.sound = np.ones((2, len(lines)), bool)
        #: The build sets these two: where paths start, and the folded keys that are stored as fields of their own.
        self.links = Links(".")
        self.kept: frozenset[str] = frozenset()
        #: For each row, the one that it was before `edit`.
        self.origins = np.arange(len(lines))
        #: The keys that have a meaning in every record, so that none may be left unread. A dialect may set it.
        self.known: Collection[str] = ()
        #: What a dialect knows of the rows in which it left a key unread.
        self.scopes: dict[int, Callable[[], Scope]] = {}
        #: By their paths, the unread keys inside turns and the like, each with the rows that have it.
        self.unread_within: dict[str, set[int]] = defaultdict(set)
        self._read_rows: dict[str, list[int]] = defaultdict(list)
        self._read_columns: set[str] = set()
        self._faults: dict[int, list[str]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.lines)

    def edit(self, edits: Edits) -> None:
        """Apply the user's changes, before anything is read. A record may become several rows, all with its line."""
        met, table = Counter[str](), None if edits.convert else self.content.table()
        if table is not None and (table := edits.of_table(table, met)) is not None:
            self.content = _Edited(self.content, edits, table, self.content.untyped)
        else:
            made = [edits.of_record(record, met) for record in self.content.values()]
            if dropped := [row for row, own in enumerate(made) if not own]:
                self.tally(LEFT_OUT, "a record that convert dropped", dropped[0], len(dropped))
            self.content = Objects([record for own in made for record in own], self.content.untyped)
            self.origins = self.origins.repeat(list(map(len, made)))
            self.lines, self.file_numbers = self.lines[self.origins], self.file_numbers[self.origins]
            self.present, self.sound = np.ones((2, len(self)), bool)
        for path, times in (+met).items():
            self.found.tally(UNREAD if path in edits.ignore else RENAMED, path, self.files[0].name, None, times)

    @cached_property
    def keys(self) -> dict[str, Array]:
        """Each key that some record has, with the rows that have it."""
        if self._table is not None:
            columns = zip(self._table.column_names, self._table.columns, strict=True)
            filled = {key: _valid_rows(column) for key, column in columns if key != BARE}
            return {key: rows for key, rows in filled.items() if len(rows)}
        having = defaultdict(list)
        for row, record in enumerate(self._values):
            for key, value in record.items() if isinstance(record, dict | Mapping) else ():
                if value is not None:
                    having[key].append(row)
        return {key: np.array(rows) for key, rows in having.items() if isinstance(key, str)}

    def keys_of(self, row: int) -> list[str]:
        return [key for key, rows in self.keys.items() if row in rows[rows.searchsorted(row) :][:1]]

    def has(self, *keys: str) -> bool:
        """Whether some record has one of these keys."""
        return bool(self._spellings(keys))

    def plain_column(self, key: str) -> pa.Array | None:
        """Look at a key's values, or at `BARE` records, if Arrow has them all. They do not count as read."""
        spellings = [BARE] if key == BARE else self._spellings([key])
        if self._table is None or len(spellings) != 1 or spellings[0] not in self._table.column_names:
            return None
        return _plain(self._table.column(spellings[0]))

    def column(self, *keys: str, bare: bool = False, position: int | None = None) -> Values:
        """Read each record's value under the first of these keys that it has.

        With `bare`, a record without keys is itself the value. With a `position`, it may be a pair of values, of which
        this is the one at that place; a lone value is the first of a pair.
        """
        spellings = self._spellings(keys)
        takes_lone = bare or position == 0
        column = self.plain_column(spellings[0] if spellings else BARE) if spellings or takes_lone else None
        if column is not None and (spellings or position is None or not hasattr(column, "values")):
            self._read_columns.update(spellings[:1])
            return column
        values: list[Any] = [None] * len(self)
        if bare or position is not None:
            for row, record in enumerate(self._values):
                if position is not None and isinstance(record, list | tuple) and len(record) == 2:
                    values[row] = record[position]
                elif takes_lone and not isinstance(record, dict | Mapping):
                    values[row] = record
        for key in spellings:
            rows = [row for row in self.keys[key].tolist() if values[row] is None]
            self._read_rows[key] += rows
            for row in rows:
                values[row] = self._values[row][key]
        return values

    def typed(self, key: str, values: list[Any]) -> list[Any]:
        """Give a key's lists of numbers their column's type back, if a null has made Python's objects of them."""
        if self._table is None or len(spellings := self._spellings([key])) != 1:
            return values
        no_rows = _plain(pa.chunked_array([pa.nulls(0, self._table.column(spellings[0]).type)]))
        if not hasattr(no_rows, "values"):
            return values
        dtype = to_numpy(_innermost(no_rows)).dtype
        return [_as_array(value, dtype) if isinstance(value, list) else value for value in values]

    def rows(self) -> Iterator[tuple[int, Record]]:
        """Read the present records one by one, which is the slow way."""
        values = self._values
        for row in np.flatnonzero(self.present).tolist():
            yield row, (record := Record(values[row], self.kept))
            for key in record.read:
                self._read_rows[key].append(row)
            for topic, name in sorted(record.notes):
                self.tally(topic, name, row)
            for path in record.unread_within():
                self.unread_within[path].add(row)
            if record.scope is not None and len(record.read) < len(record.fields):
                self.scopes[row] = record.scope

    def peek(self, key: str, rows: Array) -> Iterator[Any]:
        """The values of these rows, which have the key, each when it is asked for. They do not count as read."""
        if "_values" in vars(self) or self._table is None:
            return (self._values[row][key] for row in rows)
        if (column := self._table.column(key)).type != pa.struct([]):
            return (column[row].as_py() for row in rows)
        wanted = set(rows.tolist())  # The column is opaque.
        records = islice(self.content.values(), max(wanted, default=-1) + 1)
        return (record[key] for row, record in enumerate(records) if row in wanted)

    def read_within(self, row: int, key: str) -> None:
        """Count a key inside a record as read after all, as when a chat template has used a turn's."""
        for path, rows in self.unread_within.items():
            if path.partition(".")[2] == key:
                rows.discard(row)

    def accounts(self) -> Iterator[tuple[str, Array, Array]]:
        """Each key, with the sound rows in which it was read and those in which it was not."""
        for key, rows in self.keys.items():
            if not key.startswith("__"):  # An archive's or a data frame's own.
                rows = rows[self.sound[rows]]
                is_read = np.full(len(self), key in self._read_columns)
                is_read[self._read_rows.get(key, [])] = True
                yield key, rows[is_read[rows]], rows[~is_read[rows]]

    def link(self, row: int, path: str) -> Link:
        """Read the file that a record names. The build notices when it changes. A `ValueError` says that it is gone."""
        return self.links.follow(path, self.files[self.file_numbers[row]])

    def file(self, row: int, path: str) -> Path:
        """As `link`, for whoever reads the file on their own."""
        return Path(self.link(row, path).path)

    def reject(self, row: int, message: str) -> None:
        """Leave a record out as bad. Other fields still look at it, so that one pass finds all its faults."""
        self._faults[row].append(message)
        self.sound[row] = False

    def drop(self, rows: Array | int) -> None:
        """Have nobody look at these records any more."""
        self.present[rows] = self.sound[rows] = False

    def warn(self, row: int, message: str) -> None:
        self.found.problems.warning(*self.place(row), message)

    def tally(self, topic: str, name: str, row: int, amount: int = 1, example: str = "") -> None:
        """Count something for the build's account, which keeps the total and the first place."""
        self.found.tally(topic, name, *self.place(row), amount, example)

    def doubt(self, rows: Sequence[int] | Array, message: str, example: str = "") -> None:
        """Warn once of these records and of all like them in the build. The message is written as for `DOUBTED`."""
        if len(rows):
            self.tally(DOUBTED, message, rows[0], len(rows), example)

    def place(self, row: int) -> tuple[str, int | None]:
        return self.files[self.file_numbers[row]].name, int(self.lines[row]) or None

    def close(self) -> Findings:
        """Give one error for each bad record, and count the sound ones that have each key as read or unread."""
        accounts = list(self.accounts())
        for path, within in self.unread_within.items():
            rows = np.array(sorted(within), np.int64)
            accounts.append((path, rows[:0], rows[self.sound[rows]]))
        for number, (key, read, unread) in enumerate(accounts):
            for topic, own in ((READ, read), (UNREAD, unread)):
                if len(own):
                    self.tally(topic, key if number < _MOST_KEYS else "(others)", own[0], len(own))
        for row, messages in sorted(self._faults.items()):
            self.found.problems.error(*self.place(row), "; also, ".join(dict.fromkeys(messages)))
        order = {file.name: number for number, file in enumerate(self.files)} if self.found.problems else {}
        self.found.problems.sort(key=lambda problem: (order.get(problem.file, 0), problem.line or 0))
        vars(self).pop("_values", None)  # They take far more memory than the columns that are yet to be sealed.
        return self.found

    def _spellings(self, keys: Iterable[str]) -> list[str]:
        """The records' own spellings of these keys, in their order, each exact one first."""
        found = []
        for wanted in keys:
            alike = [key for key in self.keys if folded(key) == folded(wanted)]
            found += sorted(alike, key=wanted.__ne__)
        return found

    @cached_property
    def _table(self) -> pa.Table | None:
        return self.content.table()

    @cached_property
    def _values(self) -> list[Any]:
        values = list(self.content.values())
        for row, value in enumerate(values):
            if isinstance(value, BadRecordError):
                file, line = self.place(row)
                self.found.problems.error(file, line and line + value.lines_in, str(value))
                self.drop(row)
        return values


def as_objects(values: Values) -> list[Any]:
    """The values as Python's. Lists of numbers become NumPy arrays, which keep their type."""
    if isinstance(values, list):
        return values
    if isinstance(values, Ragged) or not hasattr(values, "values"):
        return list(values) if isinstance(values, Ragged) else values.to_pylist()
    dtype = to_numpy(_innermost(values)).dtype
    return [_as_array(value, dtype) for value in values.to_pylist()]


def _as_array(lists: list[Any], dtype: np.dtype[Any]) -> Any:
    try:
        return np.array(lists, dtype)
    except (ValueError, TypeError):  # Nulls, and rows of unequal length, are for the field to judge.
        return lists


def _valid_rows(column: pa.ChunkedArray) -> Array:
    if not column.null_count:
        return np.arange(len(column))
    return np.flatnonzero(to_numpy(column.is_valid().combine_chunks()))


def _plain(column: pa.ChunkedArray) -> pa.Array | None:
    """The column in one piece, if it is of the sort that `Values` describes."""
    if column.null_count or not column.num_chunks:
        return None
    wider = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(column.type)
    column = column if wider is None else column.cast(wider)
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if array.type in (pa.large_string(), pa.large_binary()):
        return array
    inner = _innermost(array)
    is_number = pa.types.is_integer(inner.type) or pa.types.is_floating(inner.type) or pa.types.is_boolean(inner.type)
    return array if is_number and not inner.null_count else None


def _innermost(array: pa.Array) -> pa.Array:
    """The values within lists of any depth, or the first level that has a null."""
    while isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not array.null_count:
        array = array.flatten()
    return array
