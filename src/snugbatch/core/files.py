"""Writing files so that each is whole or absent."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

UNFINISHED_NAME = re.compile(r"\.snugbatch-[0-9a-f]{16}\.tmp")


def unfinished_path(folder: Path) -> Path:
    """A fresh name in `folder` for something that will be renamed once it is whole."""
    return folder / f".snugbatch-{secrets.token_hex(8)}.tmp"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    unfinished = unfinished_path(path.parent)
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(unfinished)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        if unfinished.exists():
            unfinished.unlink()


def write_whole(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
