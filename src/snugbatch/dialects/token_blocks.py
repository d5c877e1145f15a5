"""The contents of a block of token records: by the fast ways where they are sure, and else record by record."""

import copy
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from snugbatch.core.problems import BadRecordError, Problems, count, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.dialects.arrow_ids import id_keys, ids_of_table
from snugbatch.dialects.dialogues.images import with_images
from snugbatch.dialects.dialogues.parts import HAS_IMAGE_PARTS
from snugbatch.dialects.record import Record
from snugbatch.dialects.token_records import BESIDE_IDS, USUAL_FIELDS, read_record
from snugbatch.dialects.token_scanner import scan_lines
from snugbatch.fields.contents import Content
from snugbatch.fields.findings import Findings
from snugbatch.fields.sequence import BlockContents
from snugbatch.inputs.block_records import READ, UNREAD, BlockRecords, KeysMet
from snugbatch.inputs.blocks import ArrowBlock, Block, JsonBlock, TextBlock, keys_of_table
from snugbatch.inputs.jobs import SMALL_BYTES, unpacked_by_workers
from snugbatch.inputs.names import find_field, folded
from snugbatch.inputs.opening import FoundSources
from snugbatch.inputs.sources import Cutting, Source
from snugbatch.inputs.text_parts import TextSource
from snugbatch.inputs.texts import plain_texts
from snugbatch.storage.store import Store

_FILES_JUDGED, _RECORDS_JUDGED = 8, 1000


@dataclass(frozen=True)
class TokenDialect:
    """`field` is the one to read, if it is no usual one."""

    field: str | None
    has_tokenizer: bool
    has_template: bool
    has_processor: bool = False

    def __call__(self, records: BlockRecords) -> BlockContents:
        contents, left, met = self._without_python(records.block, records.read_keys)
        by_key: dict[tuple[Any, bool], list[int]] = defaultdict(list)
        for number, value in records.records(left) if left.any() else ():
            record = Record(value, records.read_keys)
            try:
                contents.others[number] = self._read(record)
            except BadRecordError as error:
                records.reject(number, str(error))
                continue
            for topic, name in sorted(record.notes):
                records.tally(topic, name, number)
            for key, given in record.fields.items():
                if given is not None:
                    by_key[key, key in record.read].append(number)
        records.keys_met = met + [(str(key), is_read, np.array(own)) for (key, is_read), own in by_key.items()]
        return contents

    def warn_of_unread_dialogues(self, found: Findings) -> None:
        """A record's `text` comes first, though beside a dialogue it is mostly that dialogue in some other format."""
        if self.field is not None or not self.has_template or "text" not in map(folded, found.tallies(READ)):
            return
        for name, tally in found.tallies(UNREAD).items():
            if folded(name) in ("instruction", "conversations"):
                message = (
                    f"{quote(name)} is not read, in {count(tally.count, 'record')}, but looks like a dialogue's: the"
                    " 'text' is taken instead, with no chat template and with loss on all of it; remove 'text' to train"
                    " on the dialogue, or pass field='text' (--field text) if this is meant"
                )
                found.warn(tally, message)

    def may_change(self, found: FoundSources, store: Store) -> bool:
        """Whether the first release may have misread this input: dialogues, or ids with masks that it passed over.

        Judged by the store and by the heads of the first files.
        """
        if store.manifest.info["masked"] and self.has_tokenizer:
            return True
        if any(file.location is None for file in found.files):
            return True  # Records from Python cannot be looked at again.
        for source in replace(found, files=found.files[:_FILES_JUDGED]).open():
            for _, value in islice(_head(source).records(Problems()), _RECORDS_JUDGED):
                record = Record(value)
                if record.first("messages") or (record.first("tokens") and record.first(*BESIDE_IDS)):
                    return True
        return False

    def is_work_for_kernels(self, sources: Sequence[Source], workers: int) -> bool:
        """Whether threads will do, judged by the head of the largest file. A wrong guess costs only time."""
        sizes = [source.size or 0 for source in sources]
        if unpacked_by_workers(sources, workers) or sum(sizes) <= SMALL_BYTES * len(sizes):
            return False
        if not all(isinstance(source, TextSource) for source in sources):
            return False
        _, left, _ = self._without_python(_head(sources[sizes.index(max(sizes))]), ())
        return bool(left.sum() <= len(left) / 50)

    def _read(self, record: Record) -> Content:
        content = read_record(record, self.field, has_template=self.has_template)
        if self.has_processor:
            return with_images(content, record)
        if HAS_IMAGE_PARTS in record.notes:
            raise BadRecordError("this dialogue has an image; pass processor= (--processor) in place of the tokenizer")
        return content

    def _without_python(self, block: Block, kept: Collection[str]) -> tuple[BlockContents, Array, KeysMet]:
        """Also gives a mask of the records that are left, and the keys of the others."""
        contents, left = BlockContents(), np.ones(len(block), bool)
        met: KeysMet = []
        if isinstance(block, TextBlock):
            return BlockContents(texts=(block, np.arange(len(block))) if len(block) else None), ~left, met
        if self.has_processor:  # Any record may have images.
            return contents, left, met
        if find_field(kept, "labels") is None and (found := self._ids(block)) is not None:
            ids, numbers, layouts = found
            contents.ids, left[numbers] = (ids, numbers), False
            for keys in layouts:
                read = id_keys([key for key, _ in keys], self.field)
                met += [(key, key in read, own) for key, own in keys]
        if left.any() and self.has_tokenizer:
            wanted, keys = self.field or "text", []
            contents.texts = plain_texts(block, wanted, unless=() if self.field else USUAL_FIELDS[:-1], keys=keys)
            left[contents.texts[1]] = False
            met += [(key, folded(key) == folded(wanted), own[~left[own]]) for key, own in keys]
        return contents, left, met

    def _ids(self, block: Block) -> tuple[Ragged, Array, list[list[tuple[str, Array]]]] | None:
        """Marked ids, their records' numbers, and for each run of like records its keys with those that have them."""
        if isinstance(block, JsonBlock):
            scanned = scan_lines(block.data, block.starts, block.ends, self.field)
            numbers, order = np.flatnonzero(scanned.recognised), np.argsort(scanned.key_hashes, kind="stable")
            alike = np.split(numbers[order], np.flatnonzero(np.diff(scanned.key_hashes[order])) + 1)
            firsts = ((block.parse(int(own[0]), Problems()), own) for own in alike if len(own))
            return scanned.ids, numbers, [[(key, own) for key in first] for first, own in firsts if type(first) is dict]
        if isinstance(block, ArrowBlock) and (ids := ids_of_table(block.table, self.field)) is not None:
            return ids, np.arange(len(block)), [keys_of_table(block.table)]
        return None


def checked_field(field: str | None) -> str | None:
    if not isinstance(field, str | None):
        raise TypeError(f"field must be the name of a field, not {quote(field)}")
    return "input_ids" if field and field.lower() == "input_ids" else field  # In any case, it comes with its labels.


def _head(source: Source) -> Block:
    source = copy.copy(source)
    source.cutting = Cutting(SMALL_BYTES, group=1)
    return next(source.parts()).read(Problems())
