"""Finding a photo's file again, and knowing whether it is still the one that was built from."""

import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote_from_bytes, unquote_to_bytes

from snugbatch.core.problems import DataError, Problem
from snugbatch.core.types import Array
from snugbatch.engines.progress import Progress
from snugbatch.inputs.files import locate, portable_name
from snugbatch.inputs.images import BadImageError, check_image, read_size
from snugbatch.storage.manifest import REBUILD
from snugbatch.storage.store import Store

HEADER_BYTES = 4096
_MOVED = "if the folder has moved, open the store with root= (--root)"


class PhotoFiles:
    """The files that a store's rows stand for, below `root`. That is None if the store no longer says where."""

    def __init__(self, store: Store, root: Path | None) -> None:
        self._store, self._root = store, root
        self._quick = bool(store.manifest.options.get("quick"))

    def path(self, row: int) -> Path:
        name = self._store.table().text("path", row)
        return Path(name) if self._root is None else _stored_path(self._root, name)

    @contextmanager
    def content(self, row: int) -> Iterator[bytes]:
        """The photo's bytes, if they are still those of the build. What fails to decode in the block is named too."""
        if self._root is None:
            raise DataError.at(self._store.path, None, f"the store has lost track of its photos; {_MOVED}")
        path = self.path(row)
        try:
            with path.open("rb") as file:
                content = file.read(self._store.table().number("file_bytes", row) + 1)
        except OSError as error:
            raise DataError.at(path, None, f"cannot be read ({error.strerror}); {_MOVED}, or else {REBUILD}") from None
        try:
            if not self._is_as_built(row, content):
                message = f"this image changed since the store was built; restore it, or {REBUILD}"
                raise DataError.at(path, None, message)
            yield content
        except BadImageError as error:
            raise DataError.at(path, None, f"{error}, and {REBUILD}") from error

    def check(self, rows: Array) -> list[Problem]:
        """A problem for each photo that would fail to load."""
        if self._root is None or not self._root.is_dir():
            return [Problem(str(self._root or self._store.path), None, f"the folder of photos is not there; {_MOVED}")]
        problems = []
        with Progress("checking photos", len(rows), unit="photos") as progress:
            for row in rows.tolist():
                try:
                    with self.content(row) as content:
                        if self._quick:  # The build did not decode it.
                            check_image(content)
                except DataError as error:
                    problems.extend(error.problems)
                progress.advance()
        return problems

    def _is_as_built(self, row: int, content: bytes) -> bool:
        def stored(*columns: str) -> tuple[int, ...]:
            return tuple(self._store.table().number(column, row) for column in columns)

        if (len(content), checksum(content, quick=self._quick)) != stored("file_bytes", "checksum"):
            return False
        return not self._quick or read_size(io.BytesIO(content)) == stored("width", "height")


def stored_name(root: Path, relative: str) -> str:
    """The file's portable name or, where that would lead to no file or to another, its bytes percent-encoded."""
    if relative.isascii():
        return relative
    name = portable_name(Path(relative))
    return name if locate(root, name) == root / relative else quote_from_bytes(os.fsencode(relative))


def _stored_path(root: Path, name: str) -> Path:
    """Undoes `stored_name`."""
    path = locate(root, name)
    if "%" in name and not path.exists() and (decoded := root / os.fsdecode(unquote_to_bytes(name))).exists():
        return decoded
    return path


def checksum(content: bytes, *, quick: bool) -> int:
    """Checked each time a photo is loaded, so it is a CRC: a cryptographic hash would add a tenth to that time."""
    return zlib.crc32(content[:HEADER_BYTES] if quick else content)
