"""What the exports of all kinds share."""

import errno
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from snugbatch.core.files import replacing


def refuse_existing(path: Path, *, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(errno.EEXIST, "exists; pass overwrite=True (--overwrite) to replace it", str(path))


@contextmanager
def exported_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A file that appears, with its folders, once it is whole."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder; name the file to write", str(path))
    refuse_existing(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        yield file


def write_json_lines(path: Path, records: Iterable[object], *, overwrite: bool) -> None:
    with exported_file(path, overwrite=overwrite) as file:
        for record in records:
            file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
