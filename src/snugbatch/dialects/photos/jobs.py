"""A folder's photos as jobs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, groupby
from pathlib import Path

import numpy as np

from snugbatch.core.digests import digest_bytes, digest_file, digest_json
from snugbatch.core.files import file_size
from snugbatch.core.problems import Problem, Problems, quote
from snugbatch.dialects.photos.beside import path_beside
from snugbatch.dialects.photos.captions import caption_in_name, read_note
from snugbatch.dialects.photos.descriptions import Photo
from snugbatch.dialects.photos.folder import PhotoFolder
from snugbatch.dialects.photos.metadata import NEXT_SOURCE
from snugbatch.fields.image_reader import HEADER_BYTES
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.blocks import RecordBlock
from snugbatch.inputs.bundles import bundles
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.jobs import Job, ShardDraft

_MEAN_PHOTOS_IN_JOB = 512
_MOST_BYTES_IN_JOB = 64 << 20


def photo_jobs(folder: PhotoFolder, *, quick: bool, encoding: str | None) -> list[Job]:
    def size(photo: Photo) -> int:
        return HEADER_BYTES if quick else file_size(photo.image.location)

    runs = bundles(
        folder.photos, lambda one: one.image.name, mean=_MEAN_PHOTOS_IN_JOB, size=size, most_bytes=_MOST_BYTES_IN_JOB
    )
    return [PhotoJob(run, sum(map(size, run)), folder.root, folder.patterns, quick, encoding) for run in runs]


def files_of(photos: Sequence[Photo]) -> list[InputFile]:
    return list({file.name: file for photo in photos for file in (photo.image, *photo.caption_files)}.values())


class _PhotoRecords(BlockRecords):
    """Each record is a photo's row of metadata, and its place is the photo's own file."""

    def __init__(self, photos: Sequence[Photo], root: Path) -> None:
        rows = [photo.row[1] if photo.row else {} for photo in photos]
        file = next((photo.row[0] for photo in photos if photo.row), photos[0].image)
        super().__init__(RecordBlock(file, np.zeros(len(photos), np.int64), 0, rows), Problems())
        self._photos, self.root = photos, root

    def place(self, number: int) -> tuple[str, None]:
        return self._photos[number].image.name, None

    def file_beside(self, number: int, pattern: str) -> str:
        return os.path.relpath(path_beside(self._photos[number].image.location, pattern), self._start(number))

    def linked_file(self, written: str) -> InputFile:
        try:
            return super().linked_file(written)
        except ValueError:
            raise ValueError(f"its file {quote(written)} is missing; add that, or remove the photo") from None

    def _start(self, number: int) -> Path:
        row = self._photos[number].row
        return row[0].path.parent if row else self.root


@dataclass(frozen=True)
class PhotoJob(Job):
    photos: Sequence[Photo]
    input_bytes: int
    root: Path
    #: The keys of the kept fields that name a file beside each photo.
    patterns: Sequence[str]
    quick: bool
    encoding: str | None

    @cached_property
    def files(self) -> Sequence[InputFile]:
        return files_of(self.photos)

    @property
    def size(self) -> int:
        return self.input_bytes

    def digests(self) -> Mapping[str, str]:
        digests = {photo.image.name: self._image_digest(photo.image.location) for photo in self.photos}
        for name, note in self._notes.items():
            digests[name] = digest_bytes((f"\0{note.message}" if isinstance(note, Problem) else note).encode())
        listed = [photo for photo in self.photos if photo.caption is not None]
        if listed:
            # Every row, since an image may have several.
            rows = digest_json([[photo.image.name, photo.caption] for photo in self.photos])
            digests.update((photo.caption_files[0].name, rows) for photo in listed)
        if kept := [(photo.image.name, *photo.row) for photo in self.photos if photo.row]:
            rows = digest_json([[name, repr(row)] for name, _, row in kept])
            digests.update((file.name, rows) for _, file, _ in kept)
        return digests

    def depends_on(self) -> Sequence[object]:
        return sorted({photo.folder_caption for photo in self.photos if photo.folder_caption})

    def read(self) -> list[BlockRecords]:
        records = _PhotoRecords(self.photos, self.root)
        records.given["image"] = [photo.image for photo in self.photos]
        records.given["caption"] = [self._caption(photo, Problems()) for photo in self.photos]
        for pattern in self.patterns:
            records.given[pattern] = [records.file_beside(number, pattern) for number in range(len(records))]
        return [records]

    def complete(self, shard: ShardDraft) -> None:
        kept = list(compress(self.photos, shard.blocks[0].sound))
        if any(isinstance(note, Problem) for note in self._notes.values()):
            for photo in kept:  # What is wrong with the caption of a bad photo need not be said.
                self._caption(photo, shard.problems)
        shard.arrange("path", "caption")
        del shard.columns["line"]
        # Repeats stay out of the shard, so that editing a multiply.txt decodes nothing again.
        shard.info["folders"] = [[name, len(list(run))] for name, run in groupby(photo.image.folder for photo in kept)]

    @cached_property
    def _notes(self) -> dict[str, str | Problem]:
        files = (file for photo in self.photos if photo.caption is None for file in photo.caption_files)
        return {file.name: read_note(file.location, self.encoding) for file in files}

    def _caption(self, photo: Photo, problems: Problems) -> str:
        if photo.caption is not None:
            return photo.caption
        for file in photo.caption_files:
            if isinstance(note := self._notes[file.name], str):
                return note
            problems.append(replace(note, message=f"{note.message}; until then {NEXT_SOURCE}", severity="warning"))
        return photo.folder_caption or caption_in_name(photo.image)

    def _image_digest(self, path: str) -> str:
        try:
            if not self.quick:
                return digest_file(Path(path))
            descriptor = os.open(path, os.O_RDONLY)  # In half the time of `open`.
            try:
                return digest_bytes(b"%d/" % os.fstat(descriptor).st_size, os.read(descriptor, HEADER_BYTES))
            finally:
                os.close(descriptor)
        except OSError:
            return "unreadable"
