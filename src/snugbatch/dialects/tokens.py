"""The contents of a block of token records: by whole columns where that is sure, and else record by record."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.chat.contents import Content, Conversation
from snugbatch.core.columns import row_offsets, signed_rows, to_ragged
from snugbatch.core.garbage import collector_paused
from snugbatch.core.problems import BadRecordError, DataError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.dialects.dialogues.images import with_images
from snugbatch.dialects.dialogues.parts import HAS_IMAGE_PARTS
from snugbatch.dialects.dialogues.records import TURN_FIELDS, is_turns
from snugbatch.dialects.dialogues.turns import read_turns
from snugbatch.dialects.token_records import BESIDE_IDS, ID_FIELDS, known_beside, read_record
from snugbatch.fields.base import rows_of
from snugbatch.inputs.blocks import BARE, Block, Values
from snugbatch.inputs.records import Record, from_json, snake_case
from snugbatch.tokenizing.encoders import Encoder
from snugbatch.tokenizing.marks import IGNORED, MarkedIds, count_targets, marked, unmarked
from snugbatch.tokenizing.tokenization import NEEDS_TOKENIZER

_IMAGE_TAG = re.compile(r"<img>([^<>\n]+)</img>")
# Ids agree with a text if they spell one of its first few stretches of so many letters.
_STRETCH, _STRETCHES = 8, 8


@dataclass(frozen=True)
class TokenDialect:
    """Gives "tokens". `field` is the key to read, if it is no usual one."""

    field: str | None
    encoder: Encoder | None
    has_template: bool
    has_processor: bool = False

    @collector_paused()
    def __call__(self, block: Block) -> dict[str, Values]:
        if (column := self._whole_column(block)) is not None:
            return {"tokens": column}
        contents: list[Any] = [None] * len(block)
        for row, record in block.rows():
            try:
                contents[row] = self._read(record)
                if self.has_processor:
                    _refuse_image_tags(contents[row], block, row)
            except BadRecordError as error:
                contents[row] = error
                record.notes.clear()
        return {"tokens": contents}

    def _read(self, record: Record) -> Content:
        content = self._content(record)
        if isinstance(content, MarkedIds) and self.encoder and not self.field:
            _refuse_foreign_ids(record, content, self.encoder)
        if self.has_processor:
            return with_images(content, record)
        if HAS_IMAGE_PARTS in record.notes:
            raise BadRecordError("this dialogue has an image; pass processor= (--processor) in place of the tokenizer")
        return content

    def _content(self, record: Record) -> Content:
        return read_record(record, self.field, has_template=self.has_template)

    def _whole_column(self, block: Block) -> Values | None:
        """Texts or marked ids without a Python object each, if `read_record` would give the same for every record."""
        key = (self.field or next(filter(block.has, (*ID_FIELDS, "text")), None)) if block.keys else BARE
        if key is None or (column := block.plain_column(key)) is None or (self.has_processor and key != BARE):
            return None
        is_text = column.type == pa.large_string()
        if not (is_text or hasattr(column, "values")) or not np.diff(row_offsets(column)).all():
            return None
        read = [key] if is_text else [key, *(name for name in BESIDE_IDS if block.has(name))]
        known = known_beside(self.field if is_text or self.encoder else key).difference(read)
        if known.intersection(map(snake_case, block.keys)):
            return None
        if not is_text:
            return None if key == BARE and self.field else _marked_ids(block, key, column)
        if key not in (BARE, "text") and _may_be_json(to_ragged(column)):
            return None
        if self.encoder is None:  # One message, not one for each of a million lines.
            raise DataError.at(block.files[0].location or block.files[0].name, None, NEEDS_TOKENIZER)
        return block.column(key, bare=True)


def checked_field(field: str | None) -> str | None:
    if not isinstance(field, str | None):
        raise TypeError(f"field must be the name of a field, not {quote(field)}")
    return "input_ids" if field and field.lower() == "input_ids" else field  # In any case, it comes with its labels.


def warn_of_no_target(block: Block, encoded: Mapping[str, Any]) -> None:
    ids = encoded["tokens"]["tokens"]
    if ids.values.min(initial=0) < 0:
        is_idle = (count_targets(Ragged(ids.values >= 0, ids.offsets)) == 0) & (ids.lengths > 1)
        rows = rows_of(encoded["tokens"], block)[is_idle]
        for row in rows[block.sound[rows]].tolist():
            block.warn(row, "this sample has no target, so it teaches nothing; check its labels, or remove it")


def _may_be_json(texts: Ragged) -> bool:
    starts = texts.offsets[:-1]
    first, second = texts.values[starts], texts.values.take(starts + 1, mode="clip")
    return bool(((first == ord("[")) & np.isin(second, list(b"{ \n-0123456789"))).any())


def _refuse_foreign_ids(record: Record, ids: MarkedIds, encoder: Encoder) -> None:
    """Two readings of one record must agree."""
    if (name := record.first("text", *TURN_FIELDS, "prompt", "instruction")) is None:
        return
    if is_turns(said := from_json(record.peek(name))):
        turns = read_turns(Record({}), name, said)
        said = next((turn.get("content") for turn in turns if turn["role"] != "system"), None)
    if not isinstance(said, str) or not (letters := _letters(said[: 4 * _STRETCH * _STRETCHES])):
        return
    spelt = _letters(decoded := encoder.decode(unmarked(ids.values)))
    starts = range(0, max(len(letters) - _STRETCH, 0) + 1, _STRETCH)
    if not any(letters[start : start + _STRETCH] in spelt for start in starts) and not (spelt and spelt in letters):
        keys = [key for key in (*ID_FIELDS, *BESIDE_IDS) if record.first(key)]
        raise BadRecordError(
            f"the ids spell {quote(decoded)}, and not what {quote(name)} says, so another tokenizer made them; to"
            f" encode it anew, pass ignore={keys!r} (--ignore {','.join(keys)})"
        )


def _letters(text: str) -> str:
    """What is left of a text under any tokenizer's normalization."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKD", text).casefold())


def _refuse_image_tags(content: Content, block: Block, row: int) -> None:
    """Qwen-VL's records name an image's file in the text. Where there is no such file, the tag is only HTML."""
    for turn in content.messages if isinstance(content, Conversation) else ():
        for path in _IMAGE_TAG.findall(turn.get("content", "")):
            try:
                block.link(row, path)
            except ValueError:
                continue
            raise BadRecordError(
                f"<img> names the file {quote(path)}, but would be trained on as text; write <image> in its place and"
                " list the file under 'images', as with convert= (--convert)"
            )


def _marked_ids(block: Block, key: str, column: pa.Array) -> Ragged | None:
    """Ids with the labels and masks beside them, unless something is unusual."""
    if (ids := signed_rows(column)) is None or (lowest := ids.values.min()) == np.iinfo(ids.values.dtype).min:
        return None
    beside = [name for name in BESIDE_IDS if key in ID_FIELDS and block.has(name)]
    if block.kept.intersection(beside):
        return None
    tokens, trained = (np.abs(ids.values), ids.values >= 0) if lowest < 0 else (ids.values, np.True_)
    for name in beside:
        flags = signed_rows(block.plain_column(name))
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
