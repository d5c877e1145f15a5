"""One input that holds both sides: TSV, CSV, JSON Lines, Parquet, or records from Python."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from snugbatch.core import limits, utf8
from snugbatch.core.problems import DataError, Problem, Problems, count, quote
from snugbatch.dialects.parallel.columns import SIDE_NAMES, find_columns, is_header
from snugbatch.dialects.parallel.parts import SIDES, PairInput, PairPart, key_of_index
from snugbatch.inputs.arrow_parts import DelimitedSource
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.delimited import Header, find_header, rows_below
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.formats import is_delimited
from snugbatch.inputs.names import list_fields
from snugbatch.inputs.parts import open_file, open_records
from snugbatch.inputs.sources import Cutting, Part, Source
from snugbatch.inputs.texts import NoTextError, utf8_of

_ROWS_JUDGED = 50
_NEGATIVE_OR_FLOAT = re.compile(r"-[0-9]{1,15}|-?[0-9]{1,15}\.0")
_NAME_THEM = "name the source's and the target's with --fields en,de (fields=('en', 'de'))"


class OneFile(PairInput):
    """`fields` are names, or in a table also the numbers of the columns, from 1."""

    def __init__(
        self, file: InputFile, fields: tuple[str, ...] | None, *, keyed: bool, encoding: str | None, part_bytes: int
    ) -> None:
        self.files = (file, file)
        self._fields, self._keyed = fields, keyed
        self._encoding, self._cutting = encoding, Cutting(part_bytes, group=1)

    def parts(self) -> Iterator[PairPart]:
        file = self.files[0]
        assert file.path is not None
        stream = TextStream(file.path, self._encoding)
        source, fields = self._as_table(stream) if is_delimited(stream) else self._as_records()
        return (_Part(self.files, part.size, part, fields, self._keyed) for part in source.parts())

    def _as_table(self, stream: TextStream) -> tuple[Source, tuple[str, ...] | None]:
        file, fields = self.files[0], self._fields
        names = [field for field in fields or () if not field.isdecimal()]
        header = find_header(stream, names or list(chain(*SIDE_NAMES)))
        if header is not None:
            header, fields = _named(header, fields, str(file.path))
            if not (header.line or self._fields):
                self.doubt = _header_in_doubt(stream, header, file.name)
        return DelimitedSource(file, self._cutting, stream, header), fields

    def _as_records(self) -> tuple[Source, tuple[str, ...] | None]:
        """If all the first records lack the fields, the fault is not theirs, and is named once."""
        source = open_file(self.files[0], self._cutting, encoding=self._encoding)
        first = list(islice(next(source.parts()).read(Problems()).records(Problems()), _ROWS_JUDGED))
        names = [tuple(_flat(record)) for _, record in first if isinstance(record, dict)]
        if len(names) == _ROWS_JUDGED and not any(find_columns(each, self._fields, ordered=False) for each in names):
            raise DataError.at(str(self.files[0].path), first[0][0], _lacks_fields(names[0], self._fields))
        return source, self._fields


class PairRecords(PairInput):
    """Records from Python. They may come only once, so if they are read `twice` they are held in memory."""

    def __init__(
        self, records: Any, fields: tuple[str, ...] | None, *, keyed: bool, part_bytes: int, twice: bool, media: bool
    ) -> None:
        source = open_records(records, part_bytes=part_bytes, media=media)
        self.files = (source.file, source.file)
        parts = (_Part(self.files, part.size, part, fields, keyed) for part in source.parts())
        self._parts = list(parts) if twice else parts

    def parts(self) -> Iterator[PairPart]:
        return iter(self._parts)


def _named(header: Header, fields: tuple[str, ...] | None, path: str) -> tuple[Header, tuple[str, ...]]:
    """The table's header, or numbers in its place, and the columns to take."""
    names = header.names
    while len(names) > 2 and not names[-1]:  # A spreadsheet may end each row with a delimiter.
        names = names[:-1]
    if columns := find_columns(names, fields, ordered=True):
        return header, tuple(filter(None, columns))
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    if set(fields).issubset(by_number) if fields else len(names) == 2:
        chosen = tuple(by_number[number] for number in fields or by_number)
        if not is_header(chosen):
            return replace(header, line=0, names=tuple(by_number)), fields or tuple(by_number)
        if fields:
            return header, chosen
    if len(names) == 1:
        fix = "put a tab between source and target, or give the targets as a second file"
    else:
        fix = f"{_NAME_THEM}, or if there is no header, give their numbers, as in --fields 1,2"
    wanted = list_fields(fields or SIDE_NAMES[0])
    message = f"expected the columns {wanted}, but found {count(len(names), 'column')}: {list_fields(names)}; {fix}"
    raise DataError.at(path, header.line, message)


def _header_in_doubt(stream: TextStream, header: Header, name: str) -> Problem | None:
    """Two single words above sentences may be a header, in words that are not known here."""
    rows = list(islice(rows_below(stream, header, name, Problems()), _ROWS_JUDGED))
    are_words = [all(re.fullmatch(r"\s*[\w-]+\s*", cell) for cell in cells) for _, cells in rows]
    if len(rows) < 4 or not are_words[0] or any(are_words[1:]):
        return None
    line, cells = rows[0]
    fix = "if it is a header, give those names as --fields (fields=), and if not, --fields 1,2"
    return Problem(name, line, f"the row {list_fields(cells)} is read as a pair; {fix}", "warning")


@dataclass(frozen=True, eq=False)
class _Part(PairPart):
    part: Part
    fields: tuple[str, ...] | None
    keyed: bool

    def digests(self) -> dict[str, str]:
        return {self.part.file.name: self.part.digest()}

    def read(self) -> BlockRecords:
        records = BlockRecords(self.part.read(problems := Problems()), problems)
        if not self._take_columns(records):
            self._take_records(records)
        return records

    def _take_columns(self, records: BlockRecords) -> bool:
        """The fast way, for a table of plain texts."""
        table = records.table
        if table is None or table.nbytes > limits.MAX_RECORD_BYTES or len(set(table.column_names)) < table.num_columns:
            return False
        columns = find_columns(tuple(table.column_names), self.fields, ordered=False)
        if columns is None or (columns.key and self.keyed):
            return False
        texts = [table[name] for name in columns[:2]]
        if not all(map(_is_sound_text, texts)):
            return False
        records.given = {**dict(zip(SIDES, map(utf8.from_arrow, texts), strict=True)), "key": [None] * len(records)}
        records.read_keys.update(columns[:2])
        return True

    def _take_records(self, records: BlockRecords) -> None:
        rows: list[tuple[str, str, str | None]] = [("", "", None)] * len(records)
        for number, record in records.records():
            try:
                rows[number] = self._pair(record, records.read_keys)
            except NoTextError as error:
                records.discard(number, str(error))
        records.given = {name: utf8.from_strings(row[name == "target"] or "" for row in rows) for name in SIDES}
        records.given["key"] = [key for _, _, key in rows]

    def _pair(self, record: Any, read_keys: set[str]) -> tuple[str, str, str | None]:
        if isinstance(record, list | tuple) and len(record) == 2:
            return _text(record[0], "source"), _text(record[1], "target"), None
        if not isinstance(record, dict):
            raise NoTextError(f'{quote(record)} is not a pair; write it as {{"source": "...", "target": "..."}}')
        record = _flat(record)
        if (columns := find_columns(tuple(record), self.fields, ordered=False)) is None:
            raise NoTextError(_lacks_fields(tuple(record), self.fields))
        read_keys.update(("translation", *columns[:2], *filter(None, columns[2:] * self.keyed)))
        texts = _text(record[columns.source], "source"), _text(record[columns.target], "target")
        return *texts, _key(record[columns.key]) if columns.key and self.keyed else None


def _is_sound_text(column: pa.ChunkedArray) -> bool:
    with suppress(pa.ArrowInvalid):
        column.validate(full=True)
        return column.type in (pa.string(), pa.large_string())
    return False


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face's translation sets keep their texts inside "translation"."""
    if not isinstance(inner := record.get("translation"), dict):
        return record
    return {name: value for name, value in record.items() if name != "translation"} | inner


def _lacks_fields(names: tuple[str, ...], fields: tuple[str, ...] | None) -> str:
    return f"expected the fields {list_fields(fields or SIDE_NAMES[0])}, but found {list_fields(names)}; {_NAME_THEM}"


def _text(value: object, side: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise NoTextError(f"the {side} is {quote(value)}, not a string; mend or remove the record")
    utf8_of(value)
    return value


def _key(value: object) -> str:
    """A data frame makes floats of a column of numbers that has gaps, and NaN of the gaps."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return key_of_index(int(value))
    if isinstance(value, str):
        key = _text(value, "feature key").strip()
        return key_of_index(int(float(key))) if _NEGATIVE_OR_FLOAT.fullmatch(key) else key
    raise NoTextError(f"the feature key {quote(value)} is neither a name nor a whole number; mend or remove the record")
