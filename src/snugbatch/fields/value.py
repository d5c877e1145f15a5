"""One number, boolean or string a sample: a class label, a weight, an id."""

import math
import numbers
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any, final

import numpy as np

from snugbatch.core.problems import count, encodable, quote
from snugbatch.core.ragged import Values
from snugbatch.core.types import Array
from snugbatch.fields.base import Field, StoredField
from snugbatch.fields.findings import Findings
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords

# As programs write numbers. "007" is a name, and so is a whole number that 64 bits may not hold.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_REAL = re.compile(r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][+-]?[0-9]{1,2})?|-?[1-9][eE][+-][0-9]{1,2}")
_WITH_COMMA = re.compile(r"-?[0-9.]+,[0-9.,]+")
_CLASS_NAME = re.compile(r"(?i)(?<![a-z])(labels?|class(es)?)(?![a-z])")
_BOOLEANS = {"true": True, "false": False}
_TYPES = {bool: "bool", int: "int64", float: "float64", str: "str"}


@final
class Value(Field):
    """A number, a boolean or a string. It has no size, and a batch has an array of them, or a list of strings.

    All samples get the one type that holds them all. In CSV, a column counts as numbers if most cells are.
    """

    def encode(self, value: Any) -> bool | int | float | str:
        if isinstance(value, str):
            return encodable(value, "it")
        if not isinstance(value, numbers.Real):
            other = "; for a list, use fields.Array or fields.Text" * isinstance(value, list | np.ndarray)
            raise ValueError(f"{quote(value)} is not a number, a boolean or a string{other}")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{quote(value)} does not fit 64 bits; write it as a string")
        if not math.isfinite(value):
            raise ValueError(f"{value} is not a finite number; mend or remove the record")
        return value if isinstance(value, int) else float(value)

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        values: list[Any] = records.each(self._key, self.encode, "")
        texts = list(map(str, values))
        if records.untyped:
            values = self._typed(values, records)
        kinds = list(map(type, values))
        for kind, name in _TYPES.items():
            if len(own := np.flatnonzero(np.array([each is kind for each in kinds], bool) & records.sound)):
                records.tally(f"{self._name}.types", name, int(own[0]), len(own), quote(values[own[0]]))
        if _CLASS_NAME.search(f"{self._name} {self._key}"):
            for number in np.flatnonzero(records.sound).tolist():
                if values[number] == -1 and kinds[number] is int:
                    records.tally("unlabelled", self._name, number)
        return {f"{self._name}.value": texts, f"{self._name}.number": values}

    def _typed(self, cells: list[Any], records: "BlockRecords") -> list[Any]:
        typed = list(map(_number_in, cells))
        blank = [number for number, cell in enumerate(cells) if cell == "" and records.sound[number]]
        if 2 * sum(not isinstance(value, str) for value in typed) <= records.sound.sum() - len(blank):
            with_commas = [number for number, cell in enumerate(cells) if _WITH_COMMA.fullmatch(str(cell).strip())]
            if 2 * len(with_commas) > len(cells):
                records.tally("commas", self._name, with_commas[0], len(with_commas), quote(cells[with_commas[0]]))
            return cells
        for number in blank:
            records.reject(number, f"{quote(self._key)} is empty, among numbers; fill it in, or remove the record")
        return typed

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        """Text is always kept, since another shard's strings may make this one's numbers strings too."""
        values = columns.pop(f"{self._name}.number")
        if not any(isinstance(value, str) for value in values):
            columns[f"{self._name}.number"] = np.array(values)

    def _finish(self, found: Findings) -> None:
        types = found.tallies(f"{self._name}.types")
        widest = next((name for name in reversed(_TYPES.values()) if name in types), "int64")
        if widest == "str" and len(types) > 1:
            first, others = types["str"], sum(tally.count for name, tally in types.items() if name != "str")
            message = (
                f"{quote(self._key)} is a string in {count(first.count, 'record')}, the first {first.text}, and a"
                f" number in {others:,}, so all are kept as strings; if they are meant as numbers, mend those records"
            )
            found.warn(first, message)
        if commas := found.tallies("commas").get(self._name):
            message = (
                f"{quote(self._key)} is kept as strings, since a comma, as in {commas.text}, may mark decimals,"
                " thousands or a list; if these are numbers, write them as in 1234.5"
            )
            found.warn(commas, message)
        if widest == "int64" and (unlabelled := found.tallies("unlabelled").get(self._name)):
            message = (
                f"{quote(self._key)} is -1 in {count(unlabelled.count, 'record')}, which is no class, and often marks"
                " a row without a label; to train or score, remove those, or number the classes from 0"
            )
            found.warn(unlabelled, message)
        found.info.setdefault("fields", {})[self._name] = {"type": widest}

    @classmethod
    def _open(cls, stored: StoredField) -> "ValueReader":
        return ValueReader(stored)


class ValueReader(FieldReader):
    def __init__(self, stored: StoredField) -> None:
        super().__init__(stored.name, stored.table)
        self.type: str = stored.info["type"]
        self.join_key = self.type

    def traits(self) -> dict[str, object]:
        return {f"type of {self.name}": self.type}

    def read(self, batch: BatchPlan) -> Values:
        if self.type == "str":
            return [cell.tobytes().decode() for cell in self.table.cells(f"{self.name}.value", batch.indices)]
        return self.numbers[batch.indices]

    def value(self, index: int) -> Any:
        return self.table.text(f"{self.name}.value", index) if self.type == "str" else self.numbers[index].item()

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=f"{self.name}: {self.value(entry.indices.item())}")

    @cached_property
    def numbers(self) -> Array:
        return self.table.numbers(f"{self.name}.number", self.type)


def _number_in(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if _WHOLE.fullmatch(text := cell.strip()):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else _BOOLEANS.get(text.lower(), cell)
