"""What a part of the input holds, in the form that is fastest to work on.

`lines` gives each record's line, or its row, counted from 1 within the part. `line_count` is what to add to the
lines of the next part. `records` gives any block as Python values, which is the slow way.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from snugbatch.core.problems import Problems
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_values import record_mender
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.json_tables import json_table
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json

# Stands for a record that could not be parsed. None would not do: it is JSON's null.
BROKEN: Any = object()

_ROWS_AT_A_TIME = 256
_SLICE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class _Lines:
    file: InputFile
    lines: Array
    line_count: int

    def __len__(self) -> int:
        return len(self.lines)


@dataclass(frozen=True, eq=False)
class _Utf8Block(_Lines):
    """Record `i` is `data[starts[i]:ends[i]]`, which is valid UTF-8. `data` is read-only uint8, the rest int64."""

    data: Array
    starts: Array
    ends: Array

    def text(self, i: int) -> str:
        return str(self.data[self.starts[i] : self.ends[i]].data, "utf-8")


class TextBlock(_Utf8Block):
    def records(self, problems: Problems) -> Iterator[tuple[int, Any]]:
        return zip(self.lines.tolist(), map(self.text, range(len(self))), strict=True)


class JsonBlock(_Utf8Block):
    """Each record is the text of one JSON value, not yet known to be sound. It may span lines."""

    @cached_property
    def slices(self) -> list[tuple["JsonBlock", pa.Table | None]]:
        """At least one slice, each with its `json_table`. So an odd record slows only those around it."""
        firsts = np.flatnonzero(np.diff(self.starts // _SLICE_BYTES)) + 1
        slices = [
            replace(self, lines=self.lines[some], starts=self.starts[some], ends=self.ends[some])
            for some in starmap(slice, pairwise([0, *firsts, len(self)]))
        ]
        return [(each, json_table(each.data, each.starts, each.ends)) for each in slices]

    def parse(self, i: int, problems: Problems) -> Any:
        """Record `i`'s value, or `BROKEN` and a problem."""
        try:
            return parse_json(self.text(i))
        except BrokenJsonError as error:
            problems.error(self.file.name, int(self.lines[i]) + error.lines_in, str(error))
            return BROKEN

    def records(self, problems: Problems) -> Iterator[tuple[int, Any]]:
        for i, line in enumerate(self.lines.tolist()):
            if (value := self.parse(i, problems)) is not BROKEN:
                yield line, value


@dataclass(frozen=True, eq=False)
class ArrowBlock(_Lines):
    """Rows of Parquet, of a Hugging Face dataset, or of CSV, whose cells are all strings.

    `records` gives them as JSON Lines would, which `table` itself need not do where it has nested columns or dates.
    """

    table: pa.Table

    def records(self, problems: Problems) -> Iterator[tuple[int, Any]]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from self._rows(start, min(start + _ROWS_AT_A_TIME, len(self)), problems)

    def _rows(self, start: int, stop: int, problems: Problems) -> list[tuple[int, Any]]:
        try:
            rows, mend = self.table[start:stop].to_pylist(), record_mender(self.table.schema)
            return list(zip(self.lines[start:stop].tolist(), map(mend, rows) if mend else rows, strict=True))
        except (ValueError, OverflowError) as error:
            if stop - start > 1:
                return [row for i in range(start, stop) for row in self._rows(i, i + 1, problems)]
            problems.error(self.file.name, int(self.lines[start]), f"a cell cannot be read ({error}); mend the row")
            return []


@dataclass(frozen=True, eq=False)
class RecordBlock(_Lines):
    """Records from Python: strings, numbers, lists, dicts and NumPy arrays, which tensors have become."""

    values: list[Any]

    def records(self, problems: Problems) -> Iterator[tuple[int, Any]]:
        return zip(self.lines.tolist(), self.values, strict=True)


Block: TypeAlias = TextBlock | JsonBlock | ArrowBlock | RecordBlock


def bytes_and_offsets(strings: pa.Array) -> tuple[Array, Array]:
    """The UTF-8 of an array of large strings, read-only and without a copy, and where each string starts or ends."""
    _, offsets, data = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset).copy()
    return np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds


def keys_of_table(table: pa.Table) -> list[tuple[str, Array]]:
    """Each column that is not all null, with the rows that have it."""
    columns = zip(table.column_names, table.columns, strict=True)
    filled = ((name, column) for name, column in columns if column.null_count < len(column))
    return [(name, np.flatnonzero(column.is_valid().to_numpy())) for name, column in filled]
