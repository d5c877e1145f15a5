"""Two token sequences with one prompt, of which the first is preferred."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from snugbatch.chat.contents import Conversation
from snugbatch.core.columns import joined
from snugbatch.core.findings import Findings
from snugbatch.core.hashing import hash_columns, hash_ids
from snugbatch.core.ragged import Ragged, length_mask, padded
from snugbatch.core.types import Array, Batch
from snugbatch.fields import rows
from snugbatch.fields.base import Columns, Field, Learnt
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.prefixes import read_prefixes
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.sequences import Sequences
from snugbatch.storage.shards import PREFIX_PARTS
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.marks import MarkedIds, marked, unmarked

if TYPE_CHECKING:
    from snugbatch.fields.text import Text
    from snugbatch.inputs.blocks import Block, Values

SIDES = ("chosen", "rejected")
#: The columns of numbers: the longer side's length, the prompt's, and how many tokens both sides start with.
LONGER, PROMPT, SHARED = "longer", "prompt", "shared"
IDENTICAL = "identical"
_IDENTICAL = "'chosen' and 'rejected' are identical in {n record}, which teaches nothing; remove them"


class Preference(Field):
    """A value is the two sides, which `text` encodes. What the model writes after the prompt is flagged."""

    opening_options = ("pad_id",)

    def __init__(self, text: "Text") -> None:
        super().__init__()
        self._text = text

    def bound_to(self, name: str) -> Self:
        bound = super().bound_to(name)
        bound._text = self._text.bound_to(name)
        return bound

    def stored_options(self) -> dict[str, Any]:
        return self._text.stored_options()

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        pairs: Any = values
        chosen, rejected = (self._encoded_side(pairs, side, block) for side in range(len(SIDES)))
        sides = [[np.empty(0, np.int64)] * len(block) for _ in SIDES]
        numbers, subjects = np.zeros((3, len(block)), np.int64), chosen["subject"]
        for row in np.flatnonzero(block.sound).tolist():
            given = [
                own.values if isinstance(own, MarkedIds) else encoded["tokens"][row]
                for own, encoded in zip(pairs[row], (chosen, rejected), strict=True)
            ]
            both = [unmarked(ids) for ids in given]
            shorter, longer = sorted(map(len, both))
            shared = int(np.append(both[0][:shorter] != both[1][:shorter], True).argmax())
            prompt = min(shared, shorter - 1)
            if isinstance(pairs[row][0], str):  # Of two whole texts, nothing else tells the prompt.
                subjects[row] = hash_columns([[_common_question(*pairs[row])]], 1)[0]
            else:
                prompt = min(prompt, *(int(np.append(ids >= 0, True).argmax()) for ids in given))
            if isinstance(pairs[row][0], MarkedIds):
                subjects[row] = hash_ids(Ragged.from_rows([both[0][: prompt or None]], np.int64))[0]
            for side, ids, marks, own in zip(sides, both, given, pairs[row], strict=True):
                side[row] = marked(ids, (np.arange(len(ids)) >= prompt) & _is_written(marks, own))
            numbers[:, row] = longer, prompt, shared
        identical = np.flatnonzero(block.sound & (numbers[0] == numbers[2]))
        if len(identical):
            block.doubt(identical, _IDENTICAL)
            block.tally(IDENTICAL, "", identical[0], len(identical))
        columns = {name: Ragged.from_rows(side, np.int64) for name, side in zip(SIDES, sides, strict=True)}
        return {**columns, **dict(zip((LONGER, PROMPT, SHARED), numbers, strict=True)), "subject": subjects}

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        sealed, keys = dict(columns), []
        for side in SIDES:
            own = self._text.seal_columns({"tokens": sealed.pop(side)}, found)
            keys.append(own.pop("key"))
            sealed |= {f"{side}.{part}": column for part, column in own.items()}
        for part in PREFIX_PARTS:  # They are of the prompt, and so the same for both.
            sealed.pop(f"{SIDES[1]}.{part}", None)
        return {**sealed, "key": hash_columns(keys, len(keys[0]))}

    def finish_build(self, found: Findings) -> Learnt:
        info, asset = self._text.finish_build(found)
        return Learnt({**info, "closing": []}, asset)

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return PreferenceReader(stored, table, **options)

    def _encoded_side(self, pairs: list[Any], side: int, block: "Block") -> dict[str, Any]:
        """Ids that come ready are left out, since they need no EOS."""
        values = [
            pair[side] if is_sound and not isinstance(pair[side], MarkedIds) else None
            for pair, is_sound in zip(pairs, block.sound, strict=True)
        ]
        return self._text.encode_block(values, block)


class PreferenceReader(FieldReader):
    """A pair's size is that of its longer side, to which a padded batch, with TRL's keys, pads both."""

    size_names = ("length",)
    join_key = "preference"

    def __init__(self, stored: StoredField, table: Table, *, pad_id: int | None = None) -> None:
        super().__init__(stored.name, table)
        self._stored, self._pad_id = stored, pad_id

    @cached_property
    def sides(self) -> dict[str, IdsReader]:
        stored = {side: replace(self._stored, name=self.column(side)) for side in SIDES}
        return {side: IdsReader(stored[side], self.table, pad_id=self._pad_id) for side in SIDES}

    @cached_property
    def stored_sizes(self) -> Array:
        return self.numbers(LONGER)

    def numbers(self, part: str) -> Array:
        return self.table.numbers(self.column(part), np.int64)

    def traits(self) -> dict[str, object]:
        return {"tokenizer": next(iter(self.sides[SIDES[0]].traits().values()))}

    def _side_entries(self, batch: BatchPlan, side: str) -> BatchPlan:
        """The batch plan with that side's own sizes."""
        sizes = self.sides[side].stored_sizes[batch.indices].reshape(batch.lengths.shape)
        return replace(batch, sizes=sizes, lengths=np.minimum(sizes, batch.lengths))

    def read(self, batch: BatchPlan) -> Ragged:
        """Marked ids, with all the chosen first."""
        both: Ragged = joined([reader.read(self._side_entries(batch, side)) for side, reader in self.sides.items()])
        return both

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        ids = padded(values, batch.shape[0], ~self.sides[SIDES[0]].pad_id)
        return {
            "input_ids": unmarked(ids),
            "attention_mask": length_mask(values.lengths, batch.shape[0]).astype(np.int64),
            "completion_mask": ((ids >= 0) & ~np.tile(batch.filler, 2)[:, None]).astype(np.int64),
        }

    def packed_sides(self, batch: BatchPlan) -> BatchPlan:
        """The batch plan with two entries for each pair: its chosen side, and then its rejected one."""
        sides = batch.take(np.arange(len(batch)).repeat(2))
        sides.sizes = np.column_stack([side.stored_sizes[batch.indices] for side in self.sides.values()]).ravel()
        sides.lengths = np.minimum(sides.sizes, sides.lengths)
        sides.truncated = sides.lengths < sides.sizes
        if sides.shared is not None:
            sides.shared[1::2] = np.maximum(np.minimum(self._prompts[batch.indices], batch.lengths) - 1, 0)
        return sides

    def pack(self, batch: BatchPlan) -> Batch:
        """Packed rows. As in a padded batch, the sides are numbered with all the chosen first."""
        numbers = np.arange(2 * len(batch)).reshape(2, -1).T.ravel()
        pieces, sides = self.read(batch).take(numbers), self.packed_sides(batch)
        laid_out = rows.lay_out(sides, pieces, self.sides[SIDES[0]].pad_id)
        by_number = np.argsort(numbers)
        return {
            "input_ids": laid_out.input_ids,
            "labels": laid_out.labels,
            **rows.packing_keys(laid_out),
            "side_ids": rows.per_token(sides, numbers, padding=-1),
            "side_lengths": sides.lengths[by_number],
            "last_tokens": (rows.entry_starts(sides) + sides.own_lengths - 1)[by_number],
        }

    def sequences(self, *, share: bool) -> Sequences:
        shorter = np.minimum(*(side.stored_sizes for side in self.sides.values()))
        return Sequences(read_prefixes(self.sides[SIDES[0]]) if share else None, shorter)

    @cached_property
    def _prompts(self) -> Array:
        return self.numbers(PROMPT)

    def value(self, index: int) -> dict[str, Any]:
        sides = {side: unmarked(reader.stored(index)) for side, reader in self.sides.items()}
        return {**sides, "prompt_length": self.table.number(self.column(PROMPT), index)}


def _is_written(marks: Array, side: Any) -> Array:
    """The tokens that the model must write and, as in TRL, those that follow the stop token of the last turn."""
    is_written: Array = marks >= 0
    if isinstance(side, Conversation) and is_written.any():
        last = len(side.messages) - 1
        if side.messages[last]["role"] == "assistant" and last not in side.untrained:
            is_written[np.flatnonzero(is_written)[-1] :] = True
    return is_written


def _common_question(chosen: str, rejected: str) -> str:
    """The first turn of Anthropic's transcripts; of other texts, the whole lines or else words that both start with."""
    first, speaker, _ = chosen.partition("\n\nAssistant:")
    if speaker:
        return first.strip().removeprefix("Human:").strip()
    differ = (place for place, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1])
    common = chosen[: next(differ, min(len(chosen), len(rejected)))]
    return common.rpartition("\n")[0].strip() or common.rpartition(" ")[0].strip() or chosen
