"""Text that is stored as it is: captions, labels, paths."""

import os
from typing import TYPE_CHECKING, Any

from snugbatch.core.problems import encodable, quote
from snugbatch.core.ragged import Values
from snugbatch.fields.base import Field
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.block_records import BlockRecords


class String(Field):
    """Its column has the name of its key."""

    def encode(self, value: Any) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"the {self._key} {quote(value)} is not text; mend or remove the record")
        return encodable(str(value), f"the {self._key}")

    def _take(self, records: "BlockRecords") -> dict[str, Values]:
        return {self._key: records.each(self._key, self.encode, "")}


class StringReader(FieldReader):
    """With a `folder`, the column holds paths that start there."""

    def __init__(self, name: str, table: Table, column: str, *, folder: str | None = None) -> None:
        super().__init__(name, table)
        self._column, self._folder = column, folder
        self.join_key = (column, folder)

    def read(self, batch: BatchPlan) -> Any:
        return list(map(self.value, batch.indices.tolist()))

    def value(self, index: int) -> str:
        text = self.table.text(self._column, index)
        return text if self._folder is None else os.path.join(self._folder, text)  # noqa: PTH118

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(text=self.value(entry.indices.item()) if self._folder is None else None)
