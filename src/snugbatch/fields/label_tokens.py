"""The label of a text line as the ids of a tokenizer, for a model such as TrOCR."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snugbatch.core import utf8
from snugbatch.core.ragged import Ragged, Values, padded
from snugbatch.core.types import Array, Batch
from snugbatch.fields.alphabet import Normalization
from snugbatch.fields.findings import Findings
from snugbatch.fields.ids import tally_unknown, warn_of_unknown
from snugbatch.fields.label import Label
from snugbatch.fields.marks import IGNORED
from snugbatch.fields.sides import Side
from snugbatch.fields.strings import StringReader
from snugbatch.fields.tokenizing.encoders import PythonEncoder
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords


class LabelTokens(Label):
    """Stores the ids beside the text, since a store cannot keep the code of every tokenizer."""

    def __init__(self, side: Side, form: Normalization) -> None:
        super().__init__(None, form)
        self._side = side

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        labels = records.each("label", self.encode, "")
        ids, _ = self._side.encode(utf8.from_strings(labels), np.zeros(len(labels), bool), segmented=False)
        tally_unknown(records, "label", ids, self._side.unk_id, labels.__getitem__)
        return {"label": labels, "label_ids": Ragged(ids.values.astype(np.uint32), ids.offsets)}

    def _finish(self, found: Findings) -> None:
        super()._finish(found)
        found.assets["tokenizer"] = self._side.as_json()
        found.info["unknown"] = warn_of_unknown(found, "label")


class LabelTokensReader(StringReader):
    def __init__(self, store: Store, table: Table) -> None:
        super().__init__("labels", table, "label")
        self._store, self.join_key = store, store.manifest.options["tokenizer"]

    @cached_property
    def side(self) -> Side:
        return Side.from_store(self._store, "tokenizer")

    def encode(self, text: str) -> Array:
        if isinstance(self.side.encoder, PythonEncoder):
            raise ValueError(f"{self._store.path} cannot keep the code of its tokenizer; encode with that itself")
        return self.side.encode(utf8.from_strings([text]), np.zeros(1, bool), segmented=False)[0].values.astype(
            np.int64
        )

    def decode(self, ids: Iterable[int]) -> str:
        """TrOCR's decoder starts from EOS, so `generate` gives one first."""
        row = list(ids)
        return self.side.decode(row[len(row) > 1 and row[0] in self.side.suffix :], segmented=False)

    def traits(self) -> dict[str, object]:
        return {"tokenizer": self.join_key}

    def read(self, batch: BatchPlan) -> Ragged:
        return self.table.pieces("label_ids", batch.indices)

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        labels = padded(values, int(values.lengths.max(initial=0)), IGNORED)
        labels[batch.filler] = IGNORED
        return {"labels": labels, "label_lengths": values.lengths}
