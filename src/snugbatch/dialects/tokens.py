"""The contents of a block of token records: by whole columns where that is sure, and else record by record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.chat.contents import Content
from snugbatch.core.columns import row_offsets, to_ragged
from snugbatch.core.findings import DOUBTED
from snugbatch.core.problems import BadRecordError, DataError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.dialects.dialogues.images import with_images
from snugbatch.dialects.dialogues.parts import HAS_IMAGE_PARTS
from snugbatch.dialects.token_records import BESIDE_IDS, ID_FIELDS, USUAL_FIELDS, read_record
from snugbatch.inputs.blocks import BARE, Block, Values
from snugbatch.inputs.records import Record
from snugbatch.tokenizing.marks import IGNORED, count_targets, marked
from snugbatch.tokenizing.tokenization import NEEDS_TOKENIZER

_DIALOGUE_KEYS = ("instruction", "conversations")
_UNREAD_DIALOGUE = (
    "is not read, in {n record}, but looks like a dialogue's: the 'text' is taken instead, with no chat template and"
    " with loss on all of it; remove 'text' to train on the dialogue, or pass field='text' (--field text) if this"
    " is meant"
)


@dataclass(frozen=True)
class TokenDialect:
    """Gives "tokens". `field` is the key to read, if it is no usual one."""

    field: str | None
    has_tokenizer: bool
    has_template: bool
    has_processor: bool = False

    def __call__(self, block: Block) -> dict[str, Values]:
        if (column := self._whole_column(block)) is not None:
            return {"tokens": column}
        contents: list[Any] = [None] * len(block)
        for row, record in block.rows():
            try:
                contents[row] = self._read(record)
            except BadRecordError as error:
                contents[row] = error
                record.notes.clear()
        return {"tokens": contents}

    def _read(self, record: Record) -> Content:
        content = read_record(record, self.field, has_template=self.has_template)
        if (
            isinstance(content, str)
            and self.field is None
            and self.has_template
            and (key := record.first(*_DIALOGUE_KEYS))
        ):
            record.notes.add((DOUBTED, f"{quote(key)} {_UNREAD_DIALOGUE}"))
        if self.has_processor:
            return with_images(content, record)
        if HAS_IMAGE_PARTS in record.notes:
            raise BadRecordError("this dialogue has an image; pass processor= (--processor) in place of the tokenizer")
        return content

    def _whole_column(self, block: Block) -> Values | None:
        """Texts or marked ids without a Python object each, if `read_record` would give the same for every record."""
        usual = (key for key in (*USUAL_FIELDS, *_DIALOGUE_KEYS) if block.has(key))
        key = self.field if self.field and block.keys else next(usual, None if block.keys else BARE)
        if key is None or (column := block.plain_column(key)) is None or (self.has_processor and key != BARE):
            return None
        if (
            not (column.type == pa.large_string() or hasattr(column, "values"))
            or not np.diff(row_offsets(column)).all()
        ):
            return None
        if column.type != pa.large_string():
            return None if key == BARE and self.field else _marked_ids(block, key, column)
        if (
            key not in (BARE, self.field, "text")
            or key in USUAL_FIELDS[:-1]
            or (key == "text" and not self.field and block.has(*_DIALOGUE_KEYS))
        ):
            return None
        if not self.has_tokenizer:  # One message, not one for each of a million lines.
            raise DataError.at(block.files[0].location or block.files[0].name, None, NEEDS_TOKENIZER)
        return block.column(key, bare=True)


def checked_field(field: str | None) -> str | None:
    if not isinstance(field, str | None):
        raise TypeError(f"field must be the name of a field, not {quote(field)}")
    return "input_ids" if field and field.lower() == "input_ids" else field  # In any case, it comes with its labels.


def warn_of_no_target(block: Block, encoded: Mapping[str, Any]) -> None:
    ids = encoded["tokens"]["tokens"]
    if ids.values.min(initial=0) < 0:
        is_idle = (count_targets(Ragged(ids.values >= 0, ids.offsets)) == 0) & (ids.lengths > 1) & block.sound
        for row in np.flatnonzero(is_idle).tolist():
            block.warn(row, "this sample has no target, so it teaches nothing; check its labels, or remove it")


def _marked_ids(block: Block, key: str, column: pa.Array) -> Ragged | None:
    """Ids with the labels and masks beside them, unless something is unusual."""
    if (ids := _whole_numbers(column)) is None or (lowest := ids.values.min()) == np.iinfo(ids.values.dtype).min:
        return None
    beside = [name for name in BESIDE_IDS if key in ID_FIELDS and block.has(name)]
    if block.kept.intersection(beside):
        return None
    tokens, trained = (np.abs(ids.values), ids.values >= 0) if lowest < 0 else (ids.values, np.True_)
    for name in beside:
        flags = _whole_numbers(block.plain_column(name))
        if flags is None or not np.array_equal(flags.offsets, ids.offsets):
            return None
        yes, no = {"labels": (tokens, IGNORED), "attention_mask": (1, 1)}.get(name, (1, 0))
        is_yes = flags.values == yes
        if not (is_yes | (flags.values == no)).all():
            return None
        trained = trained & is_yes
    for name in (key, *beside):
        block.column(name, bare=True)
    return Ragged(tokens if trained.all() else marked(tokens, np.asarray(trained)), ids.offsets)


def _whole_numbers(column: pa.Array | None) -> Ragged | None:
    if column is None or not hasattr(column, "values") or not pa.types.is_integer(column.values.type):
        return None
    if column.values.type == pa.uint64():
        return None
    lists = to_ragged(column)
    return Ragged(lists.values.astype(np.result_type(lists.values, np.int32), copy=False), lists.offsets)
