"""From a block of records to the columns of a shard: the same steps for every kind."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from snugbatch.building.unread import refuse_unread
from snugbatch.core.arrays import narrowest
from snugbatch.core.columns import Column, taken, to_arrow
from snugbatch.core.findings import REPEATED, Findings
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import BadRecordError, DataError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.fields.base import ROWS, Columns, Field
from snugbatch.inputs import blocks
from snugbatch.inputs.blocks import Block, Dialect, Values
from snugbatch.inputs.edits import Edits
from snugbatch.inputs.links import Links
from snugbatch.inputs.records import folded, list_keys
from snugbatch.storage.shards import KEY, REPEATS, SUBJECT

#: Looks at what the fields have made of a block, by their names, for faults that no one field can see.
Check: TypeAlias = Callable[[Block, Mapping[str, Any]], None]

_ALIKE_FAULTS = 10_000


@dataclass(frozen=True)
class Schema:
    """How records become samples. It pickles."""

    #: By name: the kind's own, and then those that the user keeps.
    fields: Mapping[str, Field]
    kept: frozenset[str]
    dialect: Dialect | None = None
    check: Check | None = None
    #: So many records of one file are joined into each sample.
    group: int = 1
    #: Where stored paths start, and whether the records' own start at their file's folder instead.
    root: str = "."
    paths_start_beside_input: bool = False
    edits: Edits | None = None
    #: Whether a record with a refused key still becomes a sample, to be compared with an earlier release's.
    is_lenient: bool = False

    def values(self, block: Block) -> dict[str, Values]:
        """Read each field's values, and reject the records that lack one."""
        if self.edits:
            block.edit(self.edits)
        block.links = Links(self.root, beside_input=self.paths_start_beside_input)
        block.kept = frozenset(folded(str(self.fields[name].key)) for name in self.kept)
        values = self.dialect(block) if self.dialect else {}
        for name, field in self.fields.items():
            is_given = name in values
            if not is_given:
                values[name] = field.values_in(block, is_alone=len(self.fields) == 1)
            for row, value in enumerate(own) if isinstance(own := values[name], list) else ():
                if isinstance(value, BadRecordError) and block.present[row]:
                    block.reject(row, str(value))
                elif value is None and block.present[row] and not is_given:
                    block.reject(row, _missing(str(field.key), block.keys_of(row)))
        return values

    def learn(self, block: Block) -> dict[str, Counter[str] | None]:
        values = self.values(block)
        return {name: field.learn(values[name], block) for name, field in self.fields.items() if field.needs_learning}

    def columns(self, block: Block) -> tuple[dict[str, Column], Array]:
        """Encode a block. Gives its samples' columns, and the row where each starts. The block has the findings."""
        values = self.values(block)
        # The kept fields come first, so that the kind's own need not work on the records that those reject.
        order = sorted(self.fields, key=lambda name: name not in self.kept)
        encoded = {name: self.fields[name].encode_block(values.pop(name), block) for name in order}
        if self.check is not None:
            self.check(block, encoded)
        refuse_unread(block, self.fields.values(), only_count=self.is_lenient)
        found = block.close()
        _refuse_if_all_fail_alike(block)
        origins: Any = next((own.pop(ROWS) for own in encoded.values() if ROWS in own), np.arange(len(block)))
        samples = np.flatnonzero(block.sound[origins])
        rows = origins[samples]
        firsts = _group_starts(block, rows, self.group)

        def of_samples(column: Column) -> Any:
            if not len(samples) == len(origins) == len(column):
                column = taken(column, samples if len(column) == len(origins) else rows)
            column = column if firsts is None else _grouped(column, firsts)
            return to_arrow(column) if isinstance(column, list) else column

        sealed = {
            name: field.seal_columns({part: of_samples(own) for part, own in encoded.pop(name).items()}, found)
            for name, field in self.fields.items()
        }
        starts = rows if firsts is None else rows[firsts]
        columns = self._hashes(sealed, len(starts))
        columns |= {f"{name}.{part}": column for name, own in sealed.items() for part, column in own.items()}
        if blocks.SUBJECT in values:
            columns[SUBJECT] = of_samples(np.asarray(values[blocks.SUBJECT], np.uint64))
        if blocks.INPUT_KEY in values:
            columns[blocks.INPUT_KEY] = of_samples(values[blocks.INPUT_KEY])
        if blocks.REPEATS in values:
            columns |= _repeats(of_samples(np.asarray(values[blocks.REPEATS], np.float64)), found)
        return {**columns, "line": narrowest(block.lines[starts])}, starts

    def _hashes(self, sealed: dict[str, Columns], samples: int) -> dict[str, Column]:
        """Take each field's key and subject out of its columns, and join them to the sample's."""
        keys, subjects = {}, {}
        for name, columns in sealed.items():
            subject = columns.pop(SUBJECT, None)
            keys[name] = columns.pop(KEY) if KEY in columns else hash_columns(columns.values(), samples)
            subjects[name] = keys[name] if subject is None else subject
        key = next(iter(keys.values())) if len(keys) == 1 else hash_columns(keys.values(), samples)
        own = [name for name in self.fields if name not in self.kept] or list(self.fields)
        lead = max(own, key=lambda name: self.fields[name].subject_rank)
        return {KEY: key, SUBJECT: subjects[lead] if self.fields[lead].subject_rank else key}


def _missing(key: str, found: Sequence[str]) -> str:
    if not found:
        return "the record has no fields; write it as an object with a key for each field"
    return f"the field {quote(key)} is missing (found: {list_keys(found)}); add it, or name another key"


def _group_starts(block: Block, rows: Array, group: int) -> Array | None:
    """Given each sample's row, the samples that start a group of sound records; `None` if none are joined."""
    if group == 1:
        return None
    records = np.flatnonzero(block.sound)
    places, files = np.arange(len(records)), block.file_numbers[records]
    firsts: Array = rows.searchsorted(records[(places - files.searchsorted(files)) % group == 0])
    return firsts


def _grouped(column: Column, firsts: Array) -> Any:
    """Rows of numbers are joined. Of anything else, a sample has its first record's."""
    if isinstance(column, Ragged):
        return Ragged(column.values, np.append(column.offsets[firsts], len(column.values)))
    return taken(column, firsts)


def _repeats(repeats: Array, found: Findings) -> dict[str, Column]:
    if not (unusual := np.count_nonzero(repeats != 1)):
        return {}
    found.tally(REPEATED, "", "", None, int(unusual))
    return {REPEATS: repeats}


def _refuse_if_all_fail_alike(block: Block) -> None:
    """Then an option is wrong, not the records, and a problem for each in a large corpus would fill memory."""
    if len(block) > _ALIKE_FAULTS and not block.sound.any():
        messages = {problem.message for problem in block.found.problems}
        if len(messages) == 1:
            file = block.files[0]
            raise DataError.at(
                file.location or file.name, None, f"in {len(block):,} records in a row, {messages.pop()}"
            )
