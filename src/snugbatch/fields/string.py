"""Text that is stored as it is: a caption, or a note such as a path."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from snugbatch.core.checks import fraction, whole_number
from snugbatch.core.columns import to_arrow
from snugbatch.core.findings import Findings
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import encodable, quote
from snugbatch.core.randomness import draws, permutation, stream_key, uniforms
from snugbatch.fields.base import Columns, Field, Learnt
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values


class String(Field):
    """Unlike in a `Value`, what looks like a number stays text. A batch has a list.

    Of a sample's several texts, the first is its "value", and a batch has any of its "choices", which are JSON.
    """

    opening_options = ("caption_dropout", "shuffle_tags", "keep_tags")
    subject_rank = 0

    def encode(self, value: Any) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"{quote(value)} is not text; mend or remove the record")
        return encodable(str(value), "it")

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        def encode(value: Any, _: int) -> list[str]:
            return list(map(self.encode, value if isinstance(value, list) else [value]))

        rows = self._each(values, block, encode, [""])
        firsts, choices = [own[0] for own in rows], [json.dumps(own) if own[1:] else "" for own in rows]
        key = hash_columns([to_arrow([own or first for own, first in zip(choices, firsts, strict=True)])], len(rows))
        return {"value": firsts, "key": key, **({"choices": choices} if any(choices) else {})}

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        return columns

    def finish_build(self, found: Findings) -> Learnt:
        return Learnt({})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return StringReader(stored.name, table, **options)


class Origin(String):
    """Says where a sample came from, as a path does, and so has no share in its key."""

    def encode(self, value: Any) -> str:
        return str(value).encode(errors="backslashreplace").decode()

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        return {**columns, "key": np.zeros(len(columns["value"]), np.uint64)}


class StringReader(FieldReader):
    """Alters a caption as diffusion models are trained: now and then it is empty, or has its tags in another order.

    With a `folder`, the strings are paths, and a batch has them joined to it.
    """

    def __init__(
        self,
        name: str,
        table: Table,
        *,
        caption_dropout: float = 0.0,
        shuffle_tags: bool = False,
        keep_tags: int = 0,
        folder: str = "",
    ) -> None:
        super().__init__(name, table)
        self._dropout, self._shuffle_tags = fraction("caption_dropout", caption_dropout), bool(shuffle_tags)
        self._keep_tags, self.folder = whole_number("keep_tags", keep_tags, minimum=0), folder
        self.augments = bool(self._dropout or self._shuffle_tags)
        self.join_key = None if self.augments else (name, folder)

    def read(self, batch: BatchPlan) -> list[str]:
        chances = uniforms(stream_key(batch.seed, batch.epoch, "caption"), batch.indices, batch.copies)
        choices = map(self.choices, batch.indices.tolist())
        texts = [own[int(chance * len(own))] for own, chance in zip(choices, chances, strict=True)]
        if self.folder:
            texts = [os.path.join(self.folder, text) for text in texts]  # noqa: PTH118 - it keeps them as written
        if self._shuffle_tags:
            keys = draws(stream_key(batch.seed, batch.epoch, "shuffle tags"), batch.indices, batch.copies)
            texts = list(map(self._shuffled, texts, keys))
        if self._dropout:
            chances = uniforms(stream_key(batch.seed, batch.epoch, "caption dropout"), batch.indices, batch.copies)
            texts = ["" if chance < self._dropout else text for text, chance in zip(texts, chances, strict=True)]
        return texts

    def value(self, index: int) -> str:
        return self.table.text(self.column("value"), index)

    def choices(self, index: int) -> list[str]:
        column = self.column("choices")
        listed = self.table.find(index)[0].has(column) and self.table.text(column, index)
        return json.loads(listed) if listed else [self.value(index)]

    def exported(self, index: int) -> str | list[str]:
        return own if len(own := self.choices(index)) > 1 else own[0]

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=self.value(entry.indices.item()))

    def _shuffled(self, caption: str, key: np.uint64) -> str:
        tags = list(filter(None, map(str.strip, caption.split(","))))
        fixed, loose = tags[: self._keep_tags], tags[self._keep_tags :]
        return ", ".join([*fixed, *(loose[place] for place in permutation(key, len(loose)))])
