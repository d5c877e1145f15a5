"""The field of `Tokens` that were built with a processor: their ids, and each sample's images."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from snugbatch.core.digests import digest_json
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import Ragged, Values
from snugbatch.core.types import Array
from snugbatch.fields.findings import Findings
from snugbatch.fields.sequence import TokenSequence
from snugbatch.fields.vision.dialogues import Illustrated, ImageDialogues
from snugbatch.fields.vision.opening import family_to_json
from snugbatch.fields.vision.other import OtherFamily
from snugbatch.fields.vision.reader import CALL, COUNT, FILES, IMAGES, PlacedImage
from snugbatch.inputs.block_records import GUESSED, BlockRecords


class ImageSequence(TokenSequence):
    _dialogues: ImageDialogues

    def _options(self) -> dict[str, Any]:
        processor = digest_json(family_to_json(self._dialogues.family))
        return {**super()._options(), "processor": processor, "quick": self._dialogues.quick}

    def _take(self, records: BlockRecords) -> dict[str, Values]:
        blanks = {IMAGES: "[]", FILES: b"", CALL: ""}
        records.encoded |= {name: [blank] * len(records) for name, blank in blanks.items()}
        records.encoded[COUNT] = np.zeros(len(records), np.uint32)
        records.links_by_head = self._dialogues.quick
        return super()._take(records)

    def _finish(self, found: Findings) -> None:
        super()._finish(found)
        found.assets["processor"] = family_to_json(self._dialogues.family)

    def _chats(self, renderings: Sequence[Illustrated], numbers: Array, records: BlockRecords) -> Ragged:
        rows, columns = list(super()._chats(renderings, numbers, records)), dict[str, Any](records.encoded)
        for row, (rendering, number) in enumerate(zip(renderings, numbers.tolist(), strict=True)):
            try:
                rows[row], spans = self._dialogues.expanded(rows[row], rendering)
            except BadRecordError as error:
                records.reject(number, str(error))
                continue
            images = [
                PlacedImage(*span, picture.path, picture.width, picture.height, picture.file_bytes, picture.checksum)
                for span, picture in zip(spans, rendering.pictures, strict=True)
            ]
            columns[IMAGES][number], columns[COUNT][number] = json.dumps(images), len(images)
            columns[FILES][number] = b"".join(picture.file for picture in rendering.pictures)
            if isinstance(family := self._dialogues.family, OtherFamily) and rendering.shown:
                columns[CALL][number] = json.dumps(rendering.shown.call)
                note = f"{family.name} is of no known family, so it ran on each sample, and batches are padded"
                records.tally(GUESSED, note, number)
        return Ragged.from_rows(rows, np.int64)

    def _check(self, ids: Ragged, numbers: Array, records: BlockRecords) -> None:
        super()._check(ids, numbers, records)
        token_id, counts = self._dialogues.token_id, np.asarray(records.encoded[COUNT])
        rows = ids.offsets.searchsorted(np.flatnonzero((ids.values == token_id) | (ids.values == ~token_id)), "right")
        token = quote(self._dialogues.family.token)
        holders = numbers[np.unique(rows) - 1]
        for number in holders[(counts[holders] == 0) & records.sound[holders]].tolist():
            records.reject(number, f"it holds the token {token}, but no image; remove the token")
