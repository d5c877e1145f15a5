"""Two texts in one sequence, as BERT takes a premise with its hypothesis."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.chat.dialogues import Dialogues
from snugbatch.core import utf8
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import encodable, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, Batch
from snugbatch.fields import rows as layout
from snugbatch.fields.chat_text import ChatText
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.text import Run
from snugbatch.inputs.blocks import Block
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.framing import close_again, framed


class SentencePair(ChatText):
    """A value is the two texts, of which the first is the subject. The column "first" has its number of tokens."""

    def __init__(self, dialogues: Dialogues, *, dtype: Any) -> None:
        super().__init__(dialogues, dtype=dtype)
        if not self._tokenization.conventions.between:
            raise ValueError("two fields need a tokenizer that parts them, as BERT's does; else join them by convert=")

    def encode(self, value: Any) -> tuple[str, ...]:
        if wrong := [text for text in value if not isinstance(text, str)]:
            raise ValueError(f"one of the two fields is {quote(wrong[0])}; both must be text")
        return tuple(encodable(text, "the text") for text in value)

    def stored_options(self) -> dict[str, Any]:
        own = self._tokenization.conventions
        return {**super().stored_options(), "between": own.between, "second_type": own.second_type}

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return SentencePairReader(stored, table, **options)

    def _no_columns(self) -> dict[str, Any]:
        return {**super()._no_columns(), "first": np.empty(0, np.uint32)}

    def _runs(self, sort: type, rows: Array, values: Any, block: Block) -> Iterator[Run]:
        own, texts = self._tokenization, utf8.from_strings(text for pair in values for text in pair)
        ids, _ = self._encode_texts(texts, rows.repeat(2), block)
        self._check_lengths(ids, rows.repeat(2), block)
        is_first = np.arange(len(ids)) % 2 == 0
        both = framed(framed(ids, own.conventions.prefix, own.conventions.between, is_first), (), own.suffix, ~is_first)
        columns = {"tokens": Ragged(both.values, both.offsets[::2]), "first": ids.lengths[::2].astype(np.uint32)}
        yield rows, {**columns, "subject": hash_columns([texts], len(texts))[::2]}


class SentencePairReader(IdsReader):
    """Truncates as the tokenizer does, longest first: the shorter text is cut only if it has over half the room."""

    def __init__(self, stored: StoredField, table: Table, **options: Any) -> None:
        super().__init__(stored, table, **options)
        self._before, self._between = len(self.info["prefix"]), len(stored.options["between"])
        self._second_type, self._added = stored.options["second_type"], self._before + self._between + len(self.closing)
        self.join_key = None

    def check_strategy(self, strategy: Strategy) -> None:
        if strategy.splits or strategy.length_limits(1)[0] < self._added + 2:
            raise ValueError(
                f"a pair of texts cannot be split, and takes at least {self._added + 2} tokens; use a max_length"
                " (--max-length) with room for that, and overlong='truncate' (--overlong)"
            )

    def read(self, batch: BatchPlan) -> Ragged:
        """Three pieces of each sample: up to the cut in the first text, then to that in the second, and the closing."""
        first, kept = self._first_lengths(batch)
        closing = np.full(len(batch), len(self.closing))
        starts = np.column_stack([0 * first, self._before + first, batch.sizes.ravel() - closing])
        middle = batch.lengths.ravel() - self._before - kept - closing
        lengths = np.column_stack([self._before + kept, middle, closing])
        pieces = self._marked(batch.indices.repeat(3), starts.ravel(), lengths.ravel())
        ids = Ragged(pieces.values, pieces.offsets[::3].copy())
        close_again(ids, np.flatnonzero(self.closing_lengths(batch)), self.closing)
        return ids

    def complete(self, collated: Batch, ids: FieldReader, batch: BatchPlan) -> None:
        if self._second_type:
            collated["token_type_ids"] = layout.lay_out(batch, ids.per_entry(type(self)._types, batch), 0).input_ids

    def _types(self, batch: BatchPlan) -> Ragged:
        first, lengths = self._before + self._first_lengths(batch)[1] + self._between, batch.lengths.ravel()
        runs = np.column_stack([first, lengths - first]).ravel()
        return Ragged.from_lengths(np.tile([0, self._second_type], len(batch)).repeat(runs), lengths)

    def _first_lengths(self, batch: BatchPlan) -> tuple[Array, Array]:
        """The tokens of each entry's first text, and how many of them are kept."""
        first = np.array([self.table.number(self.column("first"), index) for index in batch.indices.tolist()], np.int64)
        second, room = batch.sizes.ravel() - self._added - first, batch.lengths.ravel() - self._added
        shorter = np.minimum(np.minimum(first, second), room // 2)
        return first, np.where(first <= second, shorter, room - shorter)
