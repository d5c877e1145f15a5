"""The contents of a block of token records: by the fast ways where they are sure, and else record by record."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugbatch.core.problems import BadRecordError, Problems, quote
from snugbatch.core.types import Array
from snugbatch.dialects.arrow_ids import ids_of_table
from snugbatch.dialects.token_records import USUAL_FIELDS, read_record
from snugbatch.dialects.token_scanner import scan_lines
from snugbatch.fields.sequence import BlockContents
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.blocks import ArrowBlock, Block, JsonBlock, TextBlock
from snugbatch.inputs.jobs import SMALL_BYTES, unpacked_by_workers
from snugbatch.inputs.sources import Cutting, Source
from snugbatch.inputs.text_parts import TextSource
from snugbatch.inputs.texts import plain_texts


@dataclass(frozen=True)
class TokenDialect:
    """`field` is the one to read, if it is no usual one."""

    field: str | None
    has_tokenizer: bool

    @classmethod
    def checked(cls, field: str | None, *, has_tokenizer: bool) -> "TokenDialect":
        if not isinstance(field, str | None):
            raise TypeError(f"field must be the name of a field, not {quote(field)}")
        # In any case, "input_ids" comes with its labels.
        return cls("input_ids" if field and field.lower() == "input_ids" else field, has_tokenizer)

    def __call__(self, records: BlockRecords) -> BlockContents:
        contents, left = self._without_python(records.block)
        for number, record in records.records(left) if left.any() else ():
            try:
                contents.others[number] = read_record(record, self.field)
            except BadRecordError as error:
                records.reject(number, str(error))
        return contents

    def is_work_for_kernels(self, sources: Sequence[Source], workers: int) -> bool:
        """Whether threads will do, judged by the head of the largest file. A wrong guess costs only time."""
        sizes = [source.size or 0 for source in sources]
        if unpacked_by_workers(sources, workers) or sum(sizes) <= SMALL_BYTES * len(sizes):
            return False
        if not all(isinstance(source, TextSource) for source in sources):
            return False
        largest = copy.copy(sources[sizes.index(max(sizes))])
        largest.cutting = Cutting(SMALL_BYTES, group=1)
        _, left = self._without_python(next(largest.parts()).read(Problems()))
        return bool(left.sum() <= len(left) / 50)

    def _without_python(self, block: Block) -> tuple[BlockContents, Array]:
        """Also gives a mask of the records that are left."""
        contents, left = BlockContents(), np.ones(len(block), bool)
        if isinstance(block, JsonBlock):
            scanned = scan_lines(block.data, block.starts, block.ends, self.field)
            contents.ids, left = (scanned.ids, np.flatnonzero(scanned.recognised)), ~scanned.recognised
        elif isinstance(block, ArrowBlock) and (ids := ids_of_table(block.table, self.field)) is not None:
            contents.ids, left = (ids, np.arange(len(block))), ~left
        if left.any() and isinstance(block, TextBlock):
            contents.texts, left = (block, np.arange(len(block))), ~left
        elif left.any() and self.has_tokenizer:
            contents.texts = plain_texts(block, self.field or "text", unless=() if self.field else USUAL_FIELDS[:-1])
            left[contents.texts[1]] = False
        return contents, left
