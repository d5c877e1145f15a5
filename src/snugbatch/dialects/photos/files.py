"""The files below a folder of pictures, sorted by what they are for.

A folder may hold a million, so paths are strings: making a `Path` takes longer than reading a header.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from snugbatch.core.types import StrPath
from snugbatch.inputs.files import InputFile, stored_name
from snugbatch.inputs.folders import relative_paths

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".jfif")
OTHER_IMAGE_SUFFIXES = (".gif", ".tif", ".tiff", ".avif", ".heic", ".heif", ".jxl", ".jp2")


class FolderFile(InputFile):
    __slots__ = ()
    location: str
    path: Path

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def base_name(self) -> str:
        return self.location.rpartition(os.sep)[2]

    @property
    def stem(self) -> str:
        """Its path without the extension, the same in either Unicode form."""
        return unicodedata.normalize("NFC", self.location.rpartition(".")[0])


class FolderFiles:
    def __init__(self, folder: StrPath, *, skip: StrPath) -> None:
        self.root = Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100 - a link keeps its own name
        self._top = os.path.join(self.root, "")  # noqa: PTH118
        self._by_suffix: dict[str, list[FolderFile]] = defaultdict(list)
        for relative in relative_paths(self.root, skip=skip):
            file = FolderFile(self._top + relative, stored_name(self.root, relative))
            self._by_suffix[relative[relative.rfind(".") :].lower()].append(file)

    def at(self, path: Path) -> FolderFile:
        return FolderFile(path, stored_name(self.root, str(path).removeprefix(self._top)))

    def ending_in(self, *suffixes: str) -> list[FolderFile]:
        """In order of path."""
        runs = [self._by_suffix[suffix] for suffix in suffixes if suffix in self._by_suffix]
        return list(runs[0]) if len(runs) == 1 else sorted(chain(*runs), key=lambda file: file.name.split("/"))

    def called(self, names: Sequence[str]) -> list[FolderFile]:
        """Those with one of these names, which are in lower case."""
        files = self.ending_in(*dict.fromkeys(name[name.rfind(".") :] for name in names))
        return [file for file in files if file.base_name.lower() in names]

    def by_stem(self, suffix: str) -> dict[str, FolderFile]:
        return {file.stem: file for file in reversed(self.ending_in(suffix))}


def whole_stem(image: FolderFile) -> str:
    """The stem of `IMG_1.jpg.txt`, for `IMG_1.jpg`."""
    return unicodedata.normalize("NFC", image.location)
