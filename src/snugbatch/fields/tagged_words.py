"""Words with a tag each, for a tagger. A tag goes to its word's first token."""

import numbers
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from snugbatch.chat.dialogues import Dialogues
from snugbatch.core import utf8
from snugbatch.core.arrays import narrowest
from snugbatch.core.findings import Findings
from snugbatch.core.hashing import hash_columns, hash_ids
from snugbatch.core.problems import encodable, quote
from snugbatch.core.ragged import Ragged, offsets_of, ranges
from snugbatch.core.types import Array, Batch
from snugbatch.fields import rows as layout
from snugbatch.fields.base import Columns, Learnt
from snugbatch.fields.chat_text import ChatText
from snugbatch.fields.classes import unknown_class
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.text import Run
from snugbatch.inputs.blocks import Block, Values
from snugbatch.inputs.records import from_json
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.framing import framed
from snugbatch.tokenizing.marks import IGNORED
from snugbatch.tokenizing.tokenization import NEEDS_TOKENIZER


class TaggedWords(ChatText):
    """A value is the words and their tags. The column "tags" has for each token its class plus 1, or 0 for none.

    `classes` are the names of tags that are strings, and are learnt unless given.
    """

    def __init__(self, dialogues: Dialogues, *, dtype: Any, classes: list[str] | None) -> None:
        super().__init__(dialogues, dtype=dtype)
        if self._tokenization.encoder is None:
            raise ValueError(NEEDS_TOKENIZER)
        self._classes = classes

    def encode(self, value: Any) -> tuple[list[str], list[Any]]:
        words, tags = map(from_json, value)
        if not (isinstance(words, list | tuple) and words and all(isinstance(word, str) for word in words)):
            raise ValueError(f"the words are {quote(words)}; they must be a list of strings")
        if not isinstance(tags, list | tuple) or len(tags) != len(words):
            raise ValueError(f"the tags are {quote(tags)}, for {len(words):,} words; give a list with one for each")
        for tag in tags:
            if not isinstance(tag, str) and not (isinstance(tag, numbers.Integral) and _is_class(int(tag))):
                raise ValueError(f"a tag is {quote(tag)}; it must be a string, a class's number, or {IGNORED} for none")
            if self._classes and tag != IGNORED and not isinstance(tag, str):
                raise ValueError(f"the tag {quote(tag)} is a number among strings; write all alike")
            if self._classes is not None and isinstance(tag, str) and tag not in self._numbers:
                raise ValueError(unknown_class("tags", tag, self._classes))
        return [encodable(word, "a word") for word in words], list(tags)

    @property
    def needs_learning(self) -> bool:
        return self._classes is None

    def learn(self, values: Values, block: Block) -> Counter[str]:
        records = (record for _, _, own in self._sorted(values, block) for record in own)
        return Counter(tag for _, tags in records for tag in tags if isinstance(tag, str))

    def after_learning(self, counts: Counter[str]) -> Self:
        learnt = self.bound_to(self._name)
        learnt._classes = sorted(counts)
        return learnt

    def stored_options(self) -> dict[str, Any]:
        return {**super().stored_options(), "classes": self._classes}

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        sealed: Any = super().seal_columns(columns, found)
        tags = sealed["tags"]
        key = hash_columns([sealed["key"], hash_ids(tags)], len(tags))
        return {**sealed, "key": key, "tags": Ragged(narrowest(tags.values), tags.offsets)}

    def finish_build(self, found: Findings) -> Learnt:
        info, asset = super().finish_build(found)
        return Learnt({**info, "classes": self._classes or None}, asset)

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return TaggedReader(stored, table, **options)

    def _no_columns(self) -> dict[str, Any]:
        return {**super()._no_columns(), "tags": Ragged.from_rows([], np.int64)}

    def _runs(self, sort: type, rows: Array, values: Any, block: Block) -> Iterator[Run]:
        own, starts = self._tokenization, offsets_of([len(words) for words, _ in values])
        texts = utf8.from_strings(self._space + word for words, _ in values for word in words)
        word_rows = rows.repeat(np.diff(starts))
        ids, _ = self._encode_texts(texts, word_rows, block)
        lost = np.unique(word_rows[ids.lengths == 0])
        block.doubt(lost, "the tokenizer makes no token of a word in {n record}, so its tag is left out")
        classes = np.array([self._numbers.get(tag, tag) for _, tags in values for tag in tags])
        tags = np.zeros(len(ids.values), np.int64)
        tags[ids.offsets[:-1][ids.lengths > 0]] = (classes[ids.lengths > 0] + 1).clip(0)
        before, after, offsets = own.conventions.prefix, own.suffix, ids.offsets[starts]
        columns = {
            "tokens": framed(Ragged(ids.values, offsets), before, after),
            "tags": framed(Ragged(tags, offsets), [0] * len(before), [0] * len(after)),
        }
        yield rows, {**columns, "subject": hash_ids(Ragged(ids.values, offsets))}

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {name: number for number, name in enumerate(self._classes or ())}

    @cached_property
    def _space(self) -> str:
        """What goes before each word, so that it gets the tokens that it has in running text, as under RoBERTa's."""
        assert self._tokenization.encoder is not None
        together, first, second = self._tokenization.encoder.encode_texts(["a b", "a", "b"], allow_special=False)
        return "" if [*together] == [*first, *second] else " "


def _is_class(number: int) -> bool:
    return 0 <= number < 2**31 or number == IGNORED


class TaggedReader(IdsReader):
    def tags(self, index: int) -> Array:
        return _as_labels(self.table.pieces(self.column("tags"), np.array([index])).values)

    def complete(self, collated: Batch, ids: FieldReader, batch: BatchPlan) -> None:
        collated["labels"] = _as_labels(layout.lay_out(batch, ids.per_entry(type(self)._tags, batch), 0).input_ids)
        del collated["num_items_in_batch"]

    def _tags(self, batch: BatchPlan) -> Ragged:
        """Fillers have none, nor has a closing token that truncation has put in a word's place."""
        tags = self.table.pieces(self.column("tags"), batch.indices, batch.starts, batch.lengths.ravel())
        idle = np.where(batch.filler, tags.lengths, self.closing_lengths(batch))
        tags.values[ranges(tags.offsets[1:] - idle, idle)] = 0
        return tags


def _as_labels(stored: Array) -> Array:
    return np.where(stored > 0, stored - 1, IGNORED)
