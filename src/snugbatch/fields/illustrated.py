"""Dialogues with images: their ids, and each sample's images."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.chat.contents import Conversation
from snugbatch.core.columns import as_strings, to_arrow, to_ragged
from snugbatch.core.digests import digest_json
from snugbatch.core.findings import GUESSED, Findings
from snugbatch.core.hashing import hash_columns
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.fields.base import Columns, Learnt, rows_of
from snugbatch.fields.chat_text import ChatText
from snugbatch.fields.illustrated_reader import ImageIdsReader, PlacedImage
from snugbatch.fields.image import LINKED_IMAGE_BYTES
from snugbatch.fields.readers import FieldReader
from snugbatch.inputs.blocks import Block, Values
from snugbatch.inputs.pictures import is_path
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table
from snugbatch.tokenizing.marks import unmarked
from snugbatch.vision.dialogues import Illustrated, ImageDialogues
from snugbatch.vision.other import OtherFamily
from snugbatch.vision.processors import family_to_json


class IllustratedText(ChatText):
    """The subject of a dialogue with images is its first image. `ImageIdsReader` describes the columns."""

    takes_paths = True
    _dialogues: ImageDialogues

    def stored_options(self) -> dict[str, Any]:
        processor = digest_json(family_to_json(self._dialogues.family))
        return {**super().stored_options(), "processor": processor, "quick": self._dialogues.quick}

    def linked_bytes(self, value: Any) -> float:
        return LINKED_IMAGE_BYTES * sum(map(is_path, value.images)) if isinstance(value, Conversation) else 0

    @property
    def suits_threads(self) -> bool:
        return False

    def encode_block(self, values: Values, block: Block) -> Columns:
        columns: Any = super().encode_block(values, block)
        ids, token = columns["tokens"], self._dialogues.family.token
        places = np.flatnonzero(unmarked(ids.values) == self._dialogues.token_id)
        holders = np.unique(ids.offsets.searchsorted(places, "right") - 1)
        rows = rows_of(columns, block)[holders[columns["hashes"].lengths[holders] == 0]]
        for row in rows[block.sound[rows]].tolist():
            block.reject(row, f"it holds the token {quote(token)}, but no image; remove the token")
        return dict(columns)

    def seal_columns(self, columns: Columns, found: Findings) -> Columns:
        sealed: Any = super().seal_columns(columns, found)
        hashes = sealed.pop("hashes")
        return {
            **sealed,
            "key": hash_columns([sealed["key"], hashes], len(hashes)),
            "count": hashes.lengths.astype(np.uint32),
            **{part: as_strings(sealed[part], binary=part == "files") for part in ("images", "files", "call")},
        }

    def finish_build(self, found: Findings) -> Learnt:
        info, asset = super().finish_build(found)
        return Learnt(info, {**asset, "processor": family_to_json(self._dialogues.family)})

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return ImageIdsReader(stored, table, root, **options)

    def _no_columns(self) -> dict[str, Any]:
        texts = dict.fromkeys(("images", "files", "call"), Ragged.from_rows([], np.uint8))
        return {**super()._no_columns(), **texts, "hashes": Ragged.from_rows([], np.uint64)}

    def _subjects(self, dialogues: Sequence[Any], renderings: Sequence[Any] = (), rows: Sequence[int] = ()) -> Array:
        subjects = super()._subjects(dialogues)
        firsts = {row: own.pictures[0].hash for row, own in zip(rows, renderings, strict=True) if own.pictures}
        for place, row in enumerate(rows):  # A dialogue's first samples may end before its first image.
            subjects[place] = firsts.get(row, subjects[place])
        return subjects

    def _chats(self, renderings: Sequence[Illustrated], rows: Array, block: Block) -> dict[str, Any]:
        ids, family = list(super()._chats(renderings, rows, block)["tokens"]), self._dialogues.family
        images, calls = [""] * len(rows), [""] * len(rows)
        for place, (rendering, row) in enumerate(zip(renderings, rows.tolist(), strict=True)):
            try:
                ids[place], spans = self._dialogues.expanded(ids[place], rendering)
            except BadRecordError as error:
                block.reject(row, str(error))
                continue
            placed = zip(spans, rendering.pictures, strict=True)
            images[place] = json.dumps(
                [
                    PlacedImage(*span, own.path, own.width, own.height, own.file_bytes, own.checksum)
                    for span, own in placed
                ]
            )
            if isinstance(family, OtherFamily) and rendering.shown:
                calls[place] = json.dumps(rendering.shown.call)
                note = f"{family.name} is of no known family, so it ran on each sample, and batches are padded"
                block.tally(GUESSED, note, row)
        files = [b"".join(picture.file for picture in rendering.pictures) for rendering in renderings]
        hashes = ([picture.hash for picture in rendering.pictures] for rendering in renderings)
        return {
            "tokens": Ragged.from_rows(ids, np.int64),
            "hashes": Ragged.from_rows(hashes, np.uint64),
            **{part: to_ragged(to_arrow(own)) for part, own in (("images", images), ("files", files), ("call", calls))},
        }
