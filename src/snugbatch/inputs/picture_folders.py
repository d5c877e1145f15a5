"""The files below a folder of pictures, and the small text files that lie beside them."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snugbatch.core.credentials import is_url, without_credentials
from snugbatch.core.files import file_size
from snugbatch.core.problems import DataError, Problem
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import plain_suffix
from snugbatch.inputs.files import InputFile, locate, stored_name
from snugbatch.inputs.folders import relative_paths
from snugbatch.inputs.splits import SplitChoice
from snugbatch.inputs.text import read_text

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".jfif")
IMAGE_SUFFIXES = (*PHOTO_SUFFIXES, ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif", ".jxl", ".jp2")
#: Files of records that usually hold their images themselves.
PACKED_SUFFIXES = (".parquet", ".pq", ".arrow", ".tar", ".tgz")

_MOST_NOTE_BYTES = 1 << 20


class PictureFolder:
    """A path here is a string that starts below the `root`, has forward slashes, and is spelt as on the disk."""

    def __init__(self, folder: StrPath, *, skip: StrPath | None, splits: SplitChoice | None = None) -> None:
        self.root = Path(os.path.abspath(os.path.expanduser(folder)))  # Unlike `resolve`, leaves a link its own name.
        self._top = os.path.join(self.root, "")
        self.paths = relative_paths(self.root, skip=skip)
        self.images = self.ending_in(*IMAGE_SUFFIXES)
        #: The images of other splits.
        self.left_out: set[str] = set()
        if splits is not None and self.images:
            self._keep_to(splits)
        self._files: dict[str, InputFile] = {}

    def _keep_to(self, splits: SplitChoice) -> None:
        """Leave out the images of other splits, and whatever else is named for those."""
        chosen = splits.among(str(self.root), self.images, pictures=True)
        self.left_out, self.images = set(self.images).difference(chosen), chosen
        if self.left_out:
            starts = {
                part.partition(".")[0] if part in self.left_out else part
                for part in splits.left_out.get(str(self.root), ())
            }
            self.paths = [path for path in self.paths if path not in self.left_out and not _is_below(path, starts)]

    @property
    def holds_records(self) -> bool:
        """Whether it has no image, but files of records."""
        return not self.images and any(plain_suffix(path) in (*PACKED_SUFFIXES, ".jsonl") for path in self.paths)

    def ending_in(self, *suffixes: str) -> list[str]:
        return [path for path in self.paths if path.lower().endswith(suffixes)]

    def called(self, *names: str) -> list[str]:
        """The files with these names, which are in lower case, name by name."""
        paths = self.ending_in(*names)
        return [path for name in names for path in paths if path.rpartition("/")[2].lower() == name]

    def by_stem(self, suffix: str) -> dict[str, str]:
        """The files with this extension, each by the last of its `stems`."""
        return {stems(path)[1]: path for path in reversed(self.ending_in(suffix))}

    def file(self, path: str) -> InputFile:
        if (file := self._files.get(path)) is None:
            file = self._files[path] = InputFile(self._top + path, stored_name(self.root, path))
        return file

    def files(self, paths: Iterable[str]) -> list[InputFile]:
        return list(map(self.file, dict.fromkeys(paths)))

    def size(self, path: str) -> int:
        return file_size(self._top + path)

    def find(self, written: str, start: str = "") -> str:
        """The path that someone meant from the folder `start`, who may have spelt it otherwise. A URL stays one."""
        if is_url(written):
            return without_credentials(written)
        written = posixpath.join(start, written)
        if not os.path.lexists(location := os.path.join(self._top, written)):
            location = os.fspath(locate(self.root, written))
        return os.path.normpath(location).removeprefix(self._top).replace(os.sep, "/")


def _is_below(path: str, starts: set[str]) -> bool:
    """Whether it is in one of these folders, or is one of these names with an extension."""
    return any(path[: end.start()] in starts for end in re.finditer(r"[./]", path))


def stems(path: str) -> tuple[str, str]:
    """What the name of a file beside it may start with, in either Unicode form: `a.jpg` or `a`, for `a.jpg`."""
    whole = unicodedata.normalize("NFC", path)
    return whole, whole.rpartition(".")[0]


def read_note(file: InputFile, encoding: str | None, *, limit: int | None = _MOST_NOTE_BYTES) -> str | Problem:
    """Read a small text file without its outer whitespace, or say why it cannot be read.

    A folder's files were often saved by several programs, so `encoding` is only for those that are not Unicode.
    """
    assert file.location is not None
    try:
        with open(file.location, "rb", buffering=0) as opened, suppress(UnicodeDecodeError):
            content = opened.read(4096)
            if len(content) < 4096 and (text := content.decode().strip()).isprintable():
                return text  # Nearly every caption, for a tenth of the time that the full reader takes.
        try:
            return read_text(file.location, limit=limit).strip()
        except DataError:
            return read_text(file.location, encoding=encoding, limit=limit).strip()
    except DataError as error:
        return replace(error.problems[0], file=file.name)
    except OSError as error:
        return Problem(file.name, None, f"cannot be read ({error.strerror}); mend it, or remove it")
