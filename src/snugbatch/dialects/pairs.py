"""The input of `Pairs`: from the arguments of its build to sources, and from their records to pairs of texts."""

import errno
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core.checks import one_of
from snugbatch.core.columns import to_arrow, to_numpy, to_ragged
from snugbatch.core.findings import GUESSED
from snugbatch.core.problems import BadRecordError, DataError, encodable, quote
from snugbatch.dialects.sides import Naming
from snugbatch.dialects.sltunet import key_of_index, split_index
from snugbatch.inputs.blocks import Block, Dialect, Values
from snugbatch.inputs.delimited import TableSource
from snugbatch.inputs.features import FEATURES, KEY, RECORD, find_features, with_features
from snugbatch.inputs.files import find_files
from snugbatch.inputs.listing import Entry
from snugbatch.inputs.opening import find_inputs
from snugbatch.inputs.parallel import SIDES, ParallelFiles, ParallelTexts
from snugbatch.inputs.records import Record
from snugbatch.inputs.sources import Inputs, Reading, Source

_LEADING_NUMBER = re.compile(r"\A\s*[0-9]+(?:\s+|\Z)")
_NEGATIVE_OR_FLOAT = re.compile(r"-[0-9]{1,15}|-?[0-9]{1,15}\.0")
# If a block has so many records and none has the sides, the fault is not theirs, and is named once.
_MANY_RECORDS = 50
_ONLY_FOR_TABLES = "header and quotes are for one TSV or CSV file that holds both sides; leave them out"


def open_pairs(
    source: Any,
    target: Any,
    reading: Reading,
    *,
    features: Any,
    dialect: str,
    fields: Sequence[str | int] | None,
    header: bool | None,
    quotes: bool | None,
    strip_number: bool,
) -> tuple[Inputs, Dialect]:
    """Check these arguments of `Pairs.build`, and find its input."""
    is_sltunet = one_of("dialect", dialect, ("plain", "sltunet")) == "sltunet"
    naming = Naming(_checked_fields(fields), one_of("header", header, (None, True, False)))
    quotes = one_of("quotes", quotes, (None, True, False))
    needs_table = header is not None or quotes is not None
    if target is None:
        has_own_names = (reading.edits.rename or reading.edits.convert) and header is not False
        name_columns = None if has_own_names else naming.name_columns
        reading = replace(reading, keys=naming.keys, as_table=True, name_columns=name_columns, quotes=quotes)
        texts = find_inputs(source, reading)
    elif fields is not None:
        raise ValueError("fields are for one file that holds both sides; leave them out, or pass target=None")
    else:
        texts = _find_parallel(source, target, reading)
    if needs_table and (target is not None or texts.files[0].location is None):
        raise ValueError(_ONLY_FOR_TABLES)
    arrays = None if features is None else find_features(features)
    pairs = PairDialect(naming, is_sltunet, bool(strip_number), has_features=arrays is not None)

    def key_of(entry: Entry) -> tuple[bool, str | None]:
        return pairs.key_of(entry._replace(record=reading.edits.preview(entry.record)))

    def open_sources() -> Sequence[Source]:
        sources = texts.open()
        if needs_table and not any(isinstance(each, TableSource) for each in sources):
            raise ValueError(_ONLY_FOR_TABLES)
        return sources if arrays is None else [with_features(sources, arrays, key_of)]

    return Inputs([*texts.files, *(arrays.files if arrays else ())], open_sources, texts.root), pairs


def _checked_fields(fields: Sequence[str | int] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Sequence) or len(fields) not in (2, 3):
        raise ValueError(
            f"fields must name source, target and perhaps the key, as in ('en', 'de'), not {quote(fields)}"
        )
    return tuple(map(str, fields))


def _find_parallel(source: Any, target: Any, reading: Reading) -> Inputs:
    if not any(isinstance(side, str | os.PathLike) for side in (source, target)):
        texts = ParallelTexts(source, target, reading)
        return Inputs([texts.file], lambda: [texts])
    for side, path in zip(SIDES, (source, target), strict=True):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"{side} must be the path of a file, not {quote(path)}")
        if Path(path).expanduser().is_dir():
            raise IsADirectoryError(errno.EISDIR, f"is a folder; name the file of the {side}", os.fspath(path))
        if len(matches := find_files([path], remote=reading.remote)) > 1:
            raise ValueError(f"{side} must be one file, but {quote(path)} matches {len(matches):,}; Mix their stores")
    files = find_files([source, target], remote=reading.remote)
    return Inputs(files, lambda: [ParallelFiles(files[0], files[-1], reading)])


class _NoSidesError(BadRecordError):
    pass


@dataclass(frozen=True)
class PairDialect:
    """Gives "source" and "target"; "feature_key" with features or for SLTUNET; and "features" by variant."""

    naming: Naming
    is_sltunet: bool
    strip_number: bool
    has_features: bool

    def __call__(self, block: Block) -> dict[str, Values]:
        block.known = ("instruction", "system", "system_prompt", "history")
        source, target = self._columns(block) or self._record_by_record(block)
        _drop_blanks(block, source, target)
        values: dict[str, Values] = {"source": source, "target": target}
        if self.is_sltunet:
            values["feature_key"], values["source"] = _split_indices(block, source.to_pylist())
        if self.strip_number:
            for side in SIDES:
                values[side] = [_LEADING_NUMBER.sub("", text) for text in to_arrow(values[side]).to_pylist()]
        if self.has_features:
            values["feature_key"] = [key or "" for key in block.column(KEY)]
            values["features"] = block.column(FEATURES)
        return values

    def key_of(self, entry: Entry) -> tuple[bool, str | None]:
        """As `with_features` asks."""
        try:
            source, target, key = self._pair(Record(entry.record), is_table=entry.untyped)
            if not (source.strip() or target.strip()):
                return False, None
            return True, split_index(source)[0] if self.is_sltunet else key
        except BadRecordError:
            return True, None

    def _columns(self, block: Block) -> tuple[pa.Array, pa.Array] | None:
        """The fast way, if both sides are plain columns of text."""
        sides = self.naming.sides(list(block.keys), is_table=block.content.untyped)
        if sides is None or sides.context:
            return None
        columns = [block.plain_column(key) for key in (sides.source, sides.target)]
        if any(column is None or column.type != pa.large_string() for column in columns):
            return None
        if sides.guess:
            block.tally(GUESSED, sides.guess, 0, len(block))
        return block.column(sides.source), block.column(sides.target)

    def _record_by_record(self, block: Block) -> tuple[pa.Array, pa.Array]:
        sources, targets = [""] * len(block), [""] * len(block)
        without_sides = 0
        for row, record in block.rows():
            try:
                sources[row], targets[row], _ = self._pair(record, is_table=block.content.untyped)
            except BadRecordError as error:
                _discard(block, row, str(error))
                without_sides += isinstance(error, _NoSidesError)
                if without_sides == len(block) >= _MANY_RECORDS:
                    file = block.files[0]
                    raise DataError.at(file.location or file.name, None, str(error)) from None
        return to_arrow(sources), to_arrow(targets)

    def _pair(self, record: Record, *, is_table: bool) -> tuple[str, str, str | None]:
        """A record's source and target, and its feature key if it names one."""
        value = record.fields.get(RECORD, record.value)
        if isinstance(value, list | tuple) and len(value) == 2:
            return _text(value[0], "source"), _text(value[1], "target"), None
        if not isinstance(value, dict | Mapping):
            raise BadRecordError(f'{quote(value)} is not a pair; write it as {{"source": "...", "target": "..."}}')
        if isinstance(inner := value.get("translation"), dict):  # As in Hugging Face's translation sets.
            record.read.add("translation")
            value = {key: own for key, own in value.items() if key != "translation"} | inner
        if (sides := self.naming.sides(tuple(value), is_table=is_table)) is None:
            if value.keys() <= {KEY, FEATURES}:  # Parquet's row of nulls.
                return "", "", None
            raise _NoSidesError(self.naming.lacking(tuple(value)))
        key = sides.key if self.has_features and not self.is_sltunet else None
        record.read.update(filter(None, (sides.source, sides.target, sides.context, key)))
        if sides.guess:
            record.notes.add((GUESSED, sides.guess))
        source, target = _text(value[sides.source], "source"), _text(value[sides.target], "target")
        if sides.context:
            source = "\n".join(filter(str.strip, [source, _text(value[sides.context], "input")]))
        return source, target, key and _feature_key(value[key])


def _drop_blanks(block: Block, *texts: pa.Array) -> None:
    """Pass over the pairs that are blank on both sides. A blank on one side is an error."""
    import pyarrow.compute as pc  # Slow to import, and only a build needs it.

    blank = np.array([to_numpy(pc.utf8_is_space(side)) | (to_ragged(side).lengths == 0) for side in texts])
    block.drop(blank[0] & blank[1])
    for row in np.flatnonzero(block.present & blank.any(axis=0)).tolist():
        side = int(blank[1, row])
        other = f"the {SIDES[1 - side]} is {quote(texts[1 - side][row].as_py())}"
        fix = "write the missing text, or remove the stray blank line"
        _discard(block, row, f"the {SIDES[side]} is blank, but {other}; {fix}")


def _split_indices(block: Block, sources: list[str]) -> tuple[list[str], list[str]]:
    keys = [""] * len(block)
    for row in np.flatnonzero(block.present).tolist():
        try:
            keys[row], sources[row] = split_index(sources[row])
        except BadRecordError as error:
            _discard(block, row, str(error))
    return keys, sources


def _discard(block: Block, row: int, message: str) -> None:
    block.reject(row, message)
    block.drop(row)


def _text(value: object, side: str) -> str:
    if not isinstance(value, str | None):
        raise BadRecordError(f"the {side} is {quote(value)}, not a string; mend or remove the record")
    return encodable(value or "", f"the {side}")


def _feature_key(value: object) -> str:
    """A data frame makes floats of a column of numbers that has gaps, and NaN of the gaps."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return key_of_index(int(value))
    if isinstance(value, str):
        key = _text(value, "feature key").strip()
        return key_of_index(int(float(key))) if _NEGATIVE_OR_FLOAT.fullmatch(key) else key
    raise BadRecordError(f"the feature key {quote(value)} is neither a name nor a whole number; mend or remove it")
