"""The field of `Preferences`: two token sequences with one prompt, of which the first is preferred."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snugbatch.core.problems import count
from snugbatch.core.ragged import Ragged, Values
from snugbatch.core.types import Array
from snugbatch.fields.base import Field
from snugbatch.fields.findings import Findings
from snugbatch.fields.ids import store_ids
from snugbatch.fields.marks import marked, unmarked
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.fields.chat.dialogues import Dialogues
    from snugbatch.fields.contents import Content
    from snugbatch.inputs.block_records import BlockRecords

SIDES = ("chosen", "rejected")
#: The columns of numbers: the longer side's length, the prompt's, and how many tokens both sides start with.
LONGER, PROMPT, SHARED = "longer", "prompt", "shared"


class Preference(Field):
    """`read` is the dialect. As in TRL, all that follows the prompt is flagged, to the very end of the sequence."""

    def __init__(self, read: Callable[["BlockRecords"], dict[int, list["Content"]]], dialogues: "Dialogues") -> None:
        super().__init__()
        self._read, self._dialogues = read, dialogues

    def _options(self) -> dict[str, Any]:
        return self._sequence({})._options()

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        pairs = self._read(records)
        encoded = [self._encoded(pairs, side, records) for side in range(len(SIDES))]
        sides, numbers = [[np.empty(0, np.int64)] * len(records) for _ in SIDES], np.zeros((3, len(records)), np.int64)
        for number in np.flatnonzero(records.sound).tolist():
            given = [
                own if isinstance(own, np.ndarray) else ids[number]
                for own, ids in zip(pairs[number], encoded, strict=True)
            ]
            chosen, rejected = both = [unmarked(values) for values in given]
            shorter, longer = sorted(map(len, both))
            shared = int(np.append(chosen[:shorter] != rejected[:shorter], True).argmax())
            prompt = min(shared, shorter - 1)
            if not isinstance(pairs[number][0], str):  # Of two whole texts, nothing else tells the prompt.
                prompt = min(prompt, *(int(np.append(values >= 0, True).argmax()) for values in given))
            for side, ids in zip(sides, both, strict=True):
                side[number] = marked(ids, np.arange(len(ids)) >= prompt)
            numbers[:, number] = longer, prompt, shared
            if shared == longer:
                records.tally("identical", "", number)
        columns = {f"{name}.tokens": Ragged.from_rows(side, np.int64) for name, side in zip(SIDES, sides, strict=True)}
        return {**columns, **dict(zip((LONGER, PROMPT, SHARED), numbers, strict=True))}

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        info["max_id"], info["masked"] = max(store_ids(columns, f"{side}.") for side in SIDES), True

    def _finish(self, found: Findings) -> None:
        self._sequence({})._finish(found)
        found.info["identical"] = 0
        for tally in found.tallies("identical").values():
            found.info["identical"] = tally.count
            same = f"'chosen' and 'rejected' are identical in {count(tally.count, 'record')}"
            found.warn(tally, f"{same}, which teaches nothing; remove them")

    def _encoded(self, pairs: dict[int, list["Content"]], side: int, records: "BlockRecords") -> Any:
        """A row of marked ids for each record. Ids that come ready are left out, since they need no EOS."""
        texts = {number: pair[side] for number, pair in pairs.items() if not isinstance(pair[side], np.ndarray)}
        sound = {number: text for number, text in texts.items() if records.sound[number]}
        return self._sequence(sound)._take(records)["tokens"]

    def _sequence(self, contents: dict[int, "Content"]) -> Field:
        from snugbatch.fields.sequence import BlockContents, TokenSequence  # Opening a store does without them.

        return TokenSequence(lambda records: BlockContents(others=contents), self._dialogues, dtype=None, alone=False)


class LongerSide(FieldReader):
    """Gives a pair its size. Both sides are padded to one length, so only the longer counts."""

    size_names = ("length",)
    join_key = LONGER

    def __init__(self, table: Table) -> None:
        super().__init__(LONGER, table)

    @cached_property
    def stored_sizes(self) -> Array:
        return self.table.numbers(LONGER, np.int64)

    def read(self, batch: BatchPlan) -> Array:
        return batch.lengths

    def value(self, index: int) -> int:
        return self.table.number(LONGER, index)
