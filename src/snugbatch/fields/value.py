"""One number, boolean or string a sample: a class label, a weight, an id."""

import math
import numbers
import re
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import numpy as np
import pyarrow as pa

from snugbatch.core import utf8
from snugbatch.core.columns import Column, to_arrow, to_numpy, to_ragged
from snugbatch.core.findings import Findings
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import count, encodable, quote
from snugbatch.core.types import Array
from snugbatch.fields.base import Columns, Field, Learnt
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.shards import Shard
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values

# As programs write numbers. "007" is a name, and so is a whole number that 64 bits may not hold.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_REAL = re.compile(r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][+-]?[0-9]{1,2})?|-?[1-9][eE][+-][0-9]{1,2}")
_WITH_COMMA = re.compile(r"-?[0-9.]+(\s[0-9]{3})*,[0-9.,]+")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_BOOLEANS = {"true": True, "false": False}
_MAY_START_A_NUMBER = np.isin(np.arange(256), list(b" -.0123456789tTfF"))
_LONGEST_NUMBER = 32
CLASS_NAME = re.compile(r"(?i)(?<![a-z])(labels?|class(es)?)(?![a-z])")
#: Each holds those before it.
_TYPES = ("bool", "int64", "float64", "str")
_BOOL, _INT, _FLOAT, _STR = range(4)
_KINDS = {bool: _BOOL, int: _INT, float: _FLOAT, str: _STR}


@final
class Value(Field):
    """A number, a boolean or a string. It has no size, and a batch has an array of them, or a list of strings.

    All samples get the one type that holds them all. In CSV, a column counts as numbers if all its cells are.
    """

    subject_rank = 0

    def encode(self, value: Any) -> bool | int | float | str:
        if isinstance(value, str):
            return encodable(str(value), "it")
        if not isinstance(value, numbers.Real):
            other = "; for a list, use fields.Array or fields.Text" if isinstance(value, list | np.ndarray) else ""
            raise ValueError(f"{quote(value)} is not a number, a boolean or a string{other}")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{quote(value)} does not fit 64 bits; write it as a string")
        if not math.isfinite(value):
            raise ValueError(f"{value} is not a finite number; mend or remove the record")
        return value if isinstance(value, int) else float(value)

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        """Gives "number" unless there are strings, and "value", the text, if there are any or may be."""
        kinds, numeric, texts = _typed_column(values) or self._typed_objects(values, block)
        keys = _hash_numbers(numeric) if texts is None else hash_columns([texts], len(block))
        if texts is not None:
            # What spells a number has that number's key, so that a key does not depend on the format of the file.
            rows, spelt, is_exact = _numbers_among(texts)
            keys[kinds != _STR] = _hash_numbers(numeric[kinds != _STR])
            is_real = np.array([isinstance(number, float) for number in spelt], bool)
            for alike in (is_exact & is_real, is_exact & ~is_real):  # Among floats, a large integer would be rounded.
                keys[rows[alike]] = _hash_numbers(_as_array(list(compress(spelt, alike))))
            if block.content.untyped:
                kinds[rows] = [_KINDS[type(number)] for number in spelt]
                numeric = numeric.astype(np.result_type(numeric, _as_array(spelt)))
                numeric[rows] = spelt
                self._check_cells(texts, kinds, block)
        self._count_types(kinds, numeric, texts, block)
        columns: Columns = {"key": keys} if texts is None else {"key": keys, "value": texts}
        return columns if (kinds[block.sound] == _STR).any() else {**columns, "number": numeric}

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        return columns

    def finish_build(self, found: Findings) -> Learnt:
        counts = found.counts(f".{self._name} types")
        widest = next((name for name in reversed(_TYPES) if name in counts), "int64")
        cells = counts.pop("cells", 0)
        others = sum(counts.values()) - counts.get("str", 0)
        if widest == "str" and (others > cells or others > counts["str"]):  # A few cells of text may look like numbers.
            message = (
                f"{quote(self.key)} is a string in {{n record}}, the first {{first}}, and not in"
                f" {count(others, 'other')}, so all are kept as strings; if they are meant as numbers, mend those"
                " records"
            )
            found.warn(found.tallies[f".{self._name} types"]["str"], message)
        doubtful = found.tallies.get(".thousands", {}).get(self._name)
        if widest == "float64" and doubtful and doubtful.count == counts["float64"]:
            fault = f"{quote(self.key)} has {doubtful.example} among semicolons, where a point may mark thousands"
            fix = f"write each as {doubtful.example.replace('.', '')} if it does, or else as {doubtful.example}0"
            found.problems.error(doubtful.file, doubtful.line, f"{fault}; {fix}")
            found.refusal = f"any number under {quote(self.key)} may be misread"
        if widest == "int64" and (unlabelled := found.tallies.get(".unlabelled", {}).get(self._name)):
            message = (
                f"{quote(self.key)} is -1 in {{n record}}, which is no class, and often marks a row without a label;"
                " to train or score, remove those, or number the classes from 0"
            )
            found.warn(unlabelled, message)
        return Learnt({"type": widest})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return ValueReader(stored.name, table, stored.info["type"])

    def _typed_objects(self, values: "Values", block: "Block") -> tuple[Array, Array, pa.Array | None]:
        checked: list[Any] = self._each(values, block, lambda value, _: self.encode(value), False)
        kinds = np.array([_KINDS[type(value)] for value in checked], np.uint8)
        numeric = _as_array([False if isinstance(value, str) else value for value in checked])
        # Beside 0.5, a 1 becomes 1.0. If another shard has strings, it must still read as "1".
        needs_texts = (kinds == _STR).any() or len(np.unique(kinds[block.sound])) > 1
        return kinds, numeric, to_arrow(list(map(str, checked))) if needs_texts else None

    def _check_cells(self, texts: pa.Array, kinds: Array, block: "Block") -> None:
        cells, is_text = to_ragged(texts), block.sound & (kinds == _STR)
        reals = np.flatnonzero(block.sound & (kinds == _FLOAT)) if block.delimiter == ";" else np.arange(0)
        for row, cell in zip(reals.tolist(), utf8.as_strings(cells.take(reals)), strict=True):
            if _THOUSANDS.fullmatch(cell.strip()):  # Where commas mark decimals, points mark thousands.
                block.tally(".thousands", self._name, row, example=cell.strip())
        blank = np.flatnonzero(is_text & (cells.lengths == 0))
        if np.count_nonzero(block.sound & ~is_text) > is_text.sum() - len(blank):
            for row in blank.tolist():
                block.reject(row, self._about("it is empty, among numbers; fill it in, or remove the record"))
            return
        with_commas = [row for row, cell in enumerate(utf8.as_strings(cells)) if _WITH_COMMA.fullmatch(cell.strip())]
        if 2 * len(with_commas) > len(block):
            message = (
                f"{quote(self.key)} is kept as strings, since a comma, as in {{first}}, may mark decimals, thousands or"
                " a list; if these are numbers, write them as in 1234.5"
            )
            block.doubt(with_commas, message, quote(utf8.text_at(cells, with_commas[0])))

    def _count_types(self, kinds: Array, numeric: Array, texts: pa.Array | None, block: "Block") -> None:
        for kind, name in enumerate(_TYPES):
            if len(rows := np.flatnonzero(block.sound & (kinds == kind))):
                example = "" if texts is None else quote(texts[rows[0]].as_py())
                block.tally(f".{self._name} types", name, rows[0], len(rows), example)
                if block.content.untyped and kind != _STR:
                    block.tally(f".{self._name} types", "cells", rows[0], len(rows))
        if CLASS_NAME.search(f"{self._name} {self.key}") and len(rows := np.flatnonzero(block.sound & (numeric == -1))):
            block.tally(".unlabelled", self._name, rows[0], len(rows))


class ValueReader(FieldReader):
    def __init__(self, name: str, table: Table, type: str) -> None:
        super().__init__(name, table)
        self.type = self.join_key = type

    def traits(self) -> dict[str, object]:
        return {f"type of {self.name}": self.type}

    def read(self, batch: BatchPlan) -> Column:
        return list(map(self.value, batch.indices.tolist())) if self.type == "str" else self.numbers[batch.indices]

    def value(self, index: int) -> Any:
        if self.type != "str":
            return self.numbers[index].item()
        shard, row = self.table.find(index)
        if shard.has(self.column("value")):
            return shard.lists(self.column("value"))[row].tobytes().decode()
        return str(shard.numbers(self.column("number"))[row].item())  # Only other shards have strings.

    def whole_column(self) -> Array:
        def texts(shard: Shard) -> Any:
            if shard.has(self.column("value")):
                return utf8.as_strings(shard.lists(self.column("value")))
            return list(map(str, shard.numbers(self.column("number")).tolist()))

        return self.table.per_row(texts, object) if self.type == "str" else self.numbers

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=f"{self.name}: {self.value(entry.indices.item())}")

    @cached_property
    def numbers(self) -> Array:
        return self.table.numbers(self.column("number"), self.type)


def _typed_column(values: "Values") -> tuple[Array, Array, pa.Array | None] | None:
    """Each value's kind, the numbers and the texts, if Arrow holds them and all are sound."""
    if not isinstance(values, pa.Array):
        return None
    if values.type == pa.large_string():
        return np.full(len(values), _STR, np.uint8), np.zeros(len(values), bool), values
    if not pa.types.is_primitive(values.type) or values.type == pa.uint64():
        return None
    given = to_numpy(values)
    kind = {"b": _BOOL, "f": _FLOAT}.get(given.dtype.kind, _INT)
    if kind == _FLOAT and not np.isfinite(given).all():
        return None
    return np.full(len(values), kind, np.uint8), given.astype(_TYPES[kind], copy=False), None


def _as_array(numeric: list[Any]) -> Array:
    return np.array(numeric) if numeric else np.empty(0, bool)


def _hash_numbers(numeric: Array) -> Array:
    """Equal numbers get equal hashes, whatever their type."""
    with np.errstate(invalid="ignore"):
        bits = numeric.astype(np.int64, copy=False)
    if numeric.dtype.kind == "f":
        bits = np.where(bits == numeric, bits, numeric.view(np.int64))
    return ~hash_columns([bits], len(bits))  # Or a number would have the hash of the text that its bytes spell.


def _numbers_among(texts: pa.Array) -> tuple[Array, list[Any], Array]:
    """The rows whose text spells a number, those numbers, and whether Python would write each just so."""
    cells = to_ragged(texts)
    rows = np.flatnonzero((cells.lengths > 0) & (cells.lengths <= _LONGEST_NUMBER))
    rows = rows[_MAY_START_A_NUMBER[cells.values[cells.offsets[rows]]]]
    candidates = zip(rows.tolist(), utf8.as_strings(cells.take(rows)), strict=True)
    found = [(row, number, str(number) == text) for row, text in candidates if (number := _number_in(text)) is not None]
    rows = np.array([row for row, _, _ in found], np.int64)
    return rows, [number for _, number, _ in found], np.array([is_exact for _, _, is_exact in found], bool)


def _number_in(cell: str) -> bool | int | float | None:
    if _WHOLE.fullmatch(text := cell.strip()):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else _BOOLEANS.get(text.lower())
