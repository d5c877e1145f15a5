"""The label of a text line: stored as text, and read as the ids of an alphabet."""

from typing import Any

import numpy as np

from snugbatch.core.ragged import Ragged, padded, ranges
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Batch
from snugbatch.fields.alphabet import FIRST_CHARACTER, MASK, PAD, Alphabet, Normalization, normalized
from snugbatch.fields.findings import Findings
from snugbatch.fields.marks import marked, unmarked
from snugbatch.fields.strings import String, StringReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.tables import Table


class Label(String):
    """Without an `alphabet`, one is learnt."""

    def __init__(self, alphabet: Alphabet | None, form: Normalization) -> None:
        super().__init__("label")
        self._alphabet, self._form = alphabet, form

    def encode(self, value: Any) -> str:
        label = normalized(super().encode(value), self._form)
        if self._alphabet is not None and (objection := self._alphabet.objection(label)):
            raise ValueError(objection)
        return label

    def _store(self, columns: dict[str, Any], info: dict[str, Any]) -> None:
        info["characters"] = "".join(sorted(set("".join(columns["label"]))))

    def _finish(self, found: Findings) -> None:
        learnt = "".join(sorted({character for shard in found.shards for character in shard.info["characters"]}))
        found.info["alphabet"] = learnt if self._alphabet is None else self._alphabet.characters


class LabelReader(StringReader):
    """Reads start, characters and end. A character that is to be masked comes marked."""

    def __init__(self, table: Table, alphabet: Alphabet, mask_prob: float) -> None:
        super().__init__("labels", table, "label")
        self._alphabet, self._mask_prob = alphabet, mask_prob
        self.join_key, self.augments = None if mask_prob else alphabet.characters, bool(mask_prob)

    def traits(self) -> dict[str, object]:
        return {"alphabet": self._alphabet.characters}

    def read(self, batch: BatchPlan) -> Ragged:
        cells = self.table.cells("label", batch.indices)
        ids = self._alphabet.encode([cell.tobytes().decode(errors="replace") for cell in cells])
        if not self._mask_prob:
            return ids
        places = ranges((batch.copies << 32) - 1, ids.lengths)
        chances = uniforms(stream_key(batch.seed, batch.epoch, "mask"), np.repeat(batch.indices, ids.lengths), places)
        return Ragged(marked(ids.values, (chances >= self._mask_prob) | (ids.values < FIRST_CHARACTER)), ids.offsets)

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        """`targets` are the labels before masking."""
        ids = padded(values, int(values.lengths.max(initial=0)), PAD)
        return {"labels": np.where(ids < 0, MASK, ids), "targets": unmarked(ids), "label_lengths": values.lengths}
