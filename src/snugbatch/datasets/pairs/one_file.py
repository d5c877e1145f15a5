"""One file that holds both sides: TSV, CSV, JSON Lines or Parquet."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from snugbatch.core.problems import DataError, Problems, count, quote
from snugbatch.datasets.pairs.records import Pair, PairInput, PairPart, key_of_index
from snugbatch.reading.arrow_parts import DelimitedSource
from snugbatch.reading.decoding import TextStream
from snugbatch.reading.delimited import Header, find_header
from snugbatch.reading.fields import find_field, folded, list_fields
from snugbatch.reading.formats import columnar_format, format_of
from snugbatch.reading.inputs import InputFile
from snugbatch.reading.parts import open_file
from snugbatch.reading.sources import Cutting, Part, Source
from snugbatch.reading.texts import NoTextError, utf8_of

_SIDE_NAMES = (
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("source_text", "target_text"),
    ("src_text", "tgt_text"),
    ("gloss", "text"),
    ("input", "output"),
)
_KEY_NAMES = ("feature_key", "feature", "features", "key", "video", "index", "id", "name")
# A first row of two of these is a header, not a translation.
_LANGUAGES = frozenset(
    "ar bn cs da de el en es et fa fi fr he hi hu it ja ko nl pl pt ro ru sv ta te th tr uk ur vi zh"  # noqa: SIM905
    " arabic chinese czech dutch english french german hindi italian japanese korean polish portuguese russian"
    " spanish telugu turkish vietnamese".split()
)
_NEGATIVE_OR_FLOAT = re.compile(r"-[0-9]{1,15}|-?[0-9]{1,15}\.0")
_NAME_THEM = "name the source's and the target's with --fields en,de (fields=('en', 'de'))"


class OneFile(PairInput):
    """`fields` are names, or the numbers of the columns, from 1, in a table without a header."""

    def __init__(
        self, file: InputFile, fields: tuple[str, ...] | None, *, keyed: bool, encoding: str | None, part_bytes: int
    ) -> None:
        self.files = (file, file)
        self._fields, self._keyed = fields, keyed
        self._encoding, self._cutting = encoding, Cutting(part_bytes, group=1)

    def parts(self) -> Iterator[PairPart]:
        source, fields = self._open()
        return (_Part(self.files, part.size, part, fields, self._keyed) for part in source.parts())

    def _open(self) -> tuple[Source, tuple[str, ...] | None]:
        file, fields = self.files[0], self._fields
        assert file.path is not None
        stream = TextStream(file.path, self._encoding)
        if columnar_format(stream.raw) or format_of(file.path, stream.head()) not in ("table", "text"):
            return open_file(file, self._cutting, encoding=self._encoding), fields
        header = find_header(stream, fields or [name for names in _SIDE_NAMES for name in names])
        if header is not None:
            header, fields = _columns(header, fields, str(file.path))
        return DelimitedSource(file, self._cutting, stream, header), fields


def _columns(header: Header, fields: tuple[str, ...] | None, path: str) -> tuple[Header, tuple[str, ...] | None]:
    """The table's header, which may be made up, and the fields to take from it."""
    names = header.names
    while len(names) > 2 and not names[-1]:  # A spreadsheet may end each row with a delimiter.
        names = names[:-1]
    if _find_fields(names, fields):
        return header, fields
    if fields is None and len(names) == 2 and _LANGUAGES.issuperset(map(folded, names)) and names[0] != names[1]:
        return header, names
    numbers = tuple(str(number + 1) for number in range(len(names)))
    if set(fields).issubset(numbers) if fields else len(names) == 2:
        return replace(header, line=0, names=numbers), fields or numbers
    if len(names) == 1:
        fix = "put a tab between source and target, or give the targets as a second file"
    else:
        fix = f"{_NAME_THEM}, or if there is no header, give their numbers, as in --fields 1,2"
    wanted = list_fields(fields or _SIDE_NAMES[0])
    message = f"expected the columns {wanted}, but found {count(len(names), 'column')}: {list_fields(names)}; {fix}"
    raise DataError.at(path, header.line, message)


@dataclass(frozen=True, eq=False)
class _Part(PairPart):
    part: Part
    fields: tuple[str, ...] | None
    keyed: bool

    def digests(self) -> dict[str, str]:
        return {self.part.file.name: self.part.digest()}

    def read(self, problems: Problems) -> tuple[list[Pair], int]:
        block, pairs = self.part.read(problems), []
        for line, record in block.records(problems):
            try:
                pair = self._pair(line, record)
            except NoTextError as error:
                problems.error(self.part.file.name, line, str(error))
                continue
            if pair.source or pair.target:
                pairs.append(pair)
        return pairs, block.line_count

    def _pair(self, line: int, record: Any) -> Pair:
        if isinstance(record, list) and len(record) == 2:
            return Pair(line, _text(record[0], "source"), _text(record[1], "target"))
        if not isinstance(record, dict):
            raise NoTextError(f'{quote(record)} is not a pair; write it as {{"source": "...", "target": "..."}}')
        if isinstance(record.get("translation"), dict):  # as Hugging Face keeps its translation sets
            record = {**record, **record["translation"]}
        found = _find_fields(tuple(record), self.fields)
        if found is None:
            wanted = list_fields(self.fields or _SIDE_NAMES[0])
            raise NoTextError(f"expected the fields {wanted}, but found {list_fields(record)}; {_NAME_THEM}")
        source, target, key = found
        texts = _text(record[source], "source"), _text(record[target], "target")
        return Pair(line, *texts, _key(record[key]) if key and self.keyed else None)


@lru_cache(maxsize=64)
def _find_fields(names: tuple[str, ...], fields: tuple[str, ...] | None) -> tuple[str, str, str | None] | None:
    """The names of source, target and feature key, as the record spells them."""
    for wanted in [fields] if fields else _SIDE_NAMES:
        source, target, *key = (find_field(names, name) for name in wanted)
        if source and target and all(key):
            others = [name for name in names if name not in (source, target)]
            keys = key or [find_field(others, name) for name in _KEY_NAMES]
            return source, target, next(filter(None, keys), None)
    return None


def _text(value: object, side: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise NoTextError(f"the {side} is {quote(value)}, not a string; mend or remove the record")
    utf8_of(value)
    return "" if value.isspace() else value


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
