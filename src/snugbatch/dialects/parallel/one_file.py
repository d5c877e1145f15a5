"""One input that holds both sides: TSV, CSV, JSON Lines, Parquet, or records from Python."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from snugbatch.core import limits, utf8
from snugbatch.core.problems import DataError, Problems, quote
from snugbatch.dialects.parallel.columns import NAME_THEM, SIDE_NAMES, Layout
from snugbatch.dialects.parallel.parts import SIDES, PairInput, PairPart, key_of_index
from snugbatch.dialects.parallel.tables import account_for_quotes, table_header
from snugbatch.fields.findings import Findings
from snugbatch.inputs.arrow_parts import DelimitedSource
from snugbatch.inputs.block_records import GUESSED, BlockRecords
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.formats import is_delimited
from snugbatch.inputs.names import folded, list_fields
from snugbatch.inputs.opening import open_file, open_records
from snugbatch.inputs.sources import Cutting, Part, Source
from snugbatch.inputs.texts import NoTextError, utf8_of

_ROWS_JUDGED = 50
_NEGATIVE_OR_FLOAT = re.compile(r"-[0-9]{1,15}|-?[0-9]{1,15}\.0")
_ALPACA = "Alpaca's layout, whose source is the instruction and then any input"


class OneFile(PairInput):
    def __init__(self, file: InputFile, layout: Layout, *, encoding: str | None, part_bytes: int) -> None:
        super().__init__(file, file)
        self._layout, self._encoding, self._cutting = layout, encoding, Cutting(part_bytes, group=1)

    def parts(self) -> Iterator[PairPart]:
        file, layout, self.found = self.files[0], self._layout, Findings()
        assert file.path is not None
        if not is_delimited(stream := TextStream(file.path, self._encoding)):
            yield from (_Part(self.files, part.size, part, layout) for part in self._as_records().parts())
            return
        header, layout = table_header(stream, file, layout, self.found)
        table = DelimitedSource(file, self._cutting, stream, header, warns=False)
        yield from (_Part(self.files, part.size, part, layout) for part in table.parts())
        if layout.quotes is None:
            account_for_quotes(table.quoted, file.name, self.found)

    def has_instructions(self) -> bool:
        return _has_instructions(next(self.parts()))

    def _as_records(self) -> Source:
        """If all the first records lack the fields, the fault is not theirs, and is named once."""
        refuse_table_options(self._layout)
        source = open_file(self.files[0], self._cutting, encoding=self._encoding)
        first = list(islice(next(source.parts()).read(Problems()).records(Problems()), _ROWS_JUDGED))
        names = [tuple(_flat(record)) for _, record in first if isinstance(record, dict)]
        if len(names) == _ROWS_JUDGED and not any(map(self._layout.columns, names)):
            raise DataError.at(str(self.files[0].path), first[0][0], _lacks_fields(names[0], self._layout.fields))
        return source


class PairRecords(PairInput):
    """Records from Python. They may come only once, so if they are read `twice` they are held in memory."""

    def __init__(self, records: Any, layout: Layout, *, part_bytes: int, twice: bool, media: bool) -> None:
        source = open_records(records, part_bytes=part_bytes, media=media)
        super().__init__(source.file, source.file)
        parts = (_Part(self.files, part.size, part, layout) for part in source.parts())
        self._first = next(parts)
        self._others = list(parts) if twice else parts

    def parts(self) -> Iterator[PairPart]:
        return chain([self._first], self._others)

    def has_instructions(self) -> bool:
        return _has_instructions(self._first)


def refuse_table_options(layout: Layout) -> None:
    if layout.header is not None or layout.quotes is not None:
        raise ValueError("header and quotes are for one TSV or CSV file that holds both sides; leave them out")


def _has_instructions(part: PairPart) -> bool:
    return {"instruction", "input"} <= set(map(folded, part.read().first_keys()))


@dataclass(frozen=True, eq=False)
class _Part(PairPart):
    part: Part
    layout: Layout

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
        columns = self.layout.columns(table.column_names)
        if columns is None or columns.is_instruction or (columns.key and self.layout.keyed):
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
                rows[number] = self._pair(record, number, records)
            except NoTextError as error:
                records.discard(number, str(error))
        records.given = {name: utf8.from_strings(row[name == "target"] or "" for row in rows) for name in SIDES}
        records.given["key"] = [key for _, _, key in rows]

    def _pair(self, record: Any, number: int, records: BlockRecords) -> tuple[str, str, str | None]:
        if isinstance(record, list | tuple) and len(record) == 2:
            return _text(record[0], "source"), _text(record[1], "target"), None
        if not isinstance(record, dict):
            raise NoTextError(f'{quote(record)} is not a pair; write it as {{"source": "...", "target": "..."}}')
        flat = _flat(record)
        if (columns := self.layout.columns(flat)) is None:
            raise NoTextError(_lacks_fields(tuple(flat), self.layout.fields))
        key = columns.key if self.layout.keyed else None
        read = filter(None, (columns.source, columns.target, columns.context, key))
        records.read_keys.update(read, () if flat is record else ["translation"])
        source, target = _text(flat[columns.source], "source"), _text(flat[columns.target], "target")
        if columns.is_instruction:
            records.tally(GUESSED, _ALPACA, number)
            source = "\n".join(filter(str.strip, [source, _text(flat.get(columns.context or ""), "input")]))
        return source, target, key and _key(flat[key])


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
    return f"expected the fields {list_fields(fields or SIDE_NAMES[0])}, but found {list_fields(names)}; {NAME_THEM}"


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
