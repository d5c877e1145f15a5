"""Turning some photos into a shard of paths, sizes and captions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugbatch.building.jobs import Job, Made
from snugbatch.core.digests import digest_bytes, digest_file, digest_json
from snugbatch.core.problems import Problem, Problems
from snugbatch.datasets.images.captions import caption_in_name, read_note
from snugbatch.datasets.images.files import HEADER_BYTES, checksum
from snugbatch.datasets.images.folder import Photo
from snugbatch.datasets.images.metadata import NEXT_SOURCE
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.images import BadImageError, check_image, read_size


class _Facts(NamedTuple):
    """The shard's columns of numbers."""

    width: int
    height: int
    file_bytes: int
    checksum: int


def files_of(photos: Sequence[Photo]) -> list[InputFile]:
    return list({file.name: file for photo in photos for file in (photo.image, *photo.caption_files)}.values())


@dataclass(frozen=True)
class PhotoJob(Job):
    photos: Sequence[Photo]
    input_bytes: int
    quick: bool
    encoding: str | None

    @cached_property
    def files(self) -> Sequence[InputFile]:
        return files_of(self.photos)

    @property
    def size(self) -> int:
        return self.input_bytes

    def digests(self) -> Mapping[str, str]:
        digests = {photo.image.name: self._image_digest(photo.image.path) for photo in self.photos}
        for name, note in self._notes.items():
            digests[name] = digest_bytes((f"\0{note.message}" if isinstance(note, Problem) else note).encode())
        listed = [photo for photo in self.photos if photo.caption is not None]
        if listed:
            # Every row, since an image may have several.
            rows = digest_json([[photo.image.name, photo.caption] for photo in self.photos])
            digests.update((photo.caption_files[0].name, rows) for photo in listed)
        return digests

    def make(self, shared: Any, problems: Problems) -> Made:
        kept, facts = [], []
        for photo in self.photos:
            try:
                facts.append(self._examine(photo.image.path))
            except BadImageError as error:
                problems.error(photo.image.path, None, str(error))
            except OSError as error:
                problems.error(photo.image.path, None, f"cannot be read ({error.strerror}); mend it, or remove it")
            else:
                kept.append(photo)
        numbers = np.array(facts, np.int64).reshape(-1, len(_Facts._fields))
        columns = {
            "path": [photo.image.name for photo in kept],
            "caption": [self._caption(photo, problems) for photo in kept],
            **dict(zip(_Facts._fields, numbers.T, strict=True)),
        }
        # Repeats stay out of the shard, so that editing a multiply.txt decodes nothing again.
        folders = [[folder, len(list(run))] for folder, run in groupby(photo.image.folder for photo in kept)]
        return Made(columns, {"folders": folders})

    @cached_property
    def _notes(self) -> dict[str, str | Problem]:
        files = (file for photo in self.photos if photo.caption is None for file in photo.caption_files)
        return {file.name: read_note(file.path, self.encoding) for file in files}

    def _caption(self, photo: Photo, problems: Problems) -> str:
        if photo.caption is not None:
            return photo.caption
        for file in photo.caption_files:
            if isinstance(note := self._notes[file.name], str):
                return note
            problems.append(replace(note, message=f"{note.message}; until then {NEXT_SOURCE}", severity="warning"))
        return caption_in_name(photo.image.path)

    def _image_digest(self, path: Path) -> str:
        try:
            if not self.quick:
                return digest_file(path)
            with path.open("rb", buffering=0) as file:
                return digest_bytes(b"%d/" % os.fstat(file.fileno()).st_size, file.read(HEADER_BYTES))
        except OSError:
            return "unreadable"

    def _examine(self, path: Path) -> _Facts:
        with path.open("rb") as file:
            size = read_size(file)  # First, so that a huge file that is no image is never read whole.
            file.seek(0)
            content = file.read(HEADER_BYTES if self.quick else -1)
            file_bytes = os.fstat(file.fileno()).st_size
        if not self.quick:
            check_image(content)
        return _Facts(*size, file_bytes, checksum(content, quick=self.quick))
