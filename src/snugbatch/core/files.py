"""Writing files so that each is whole or absent, and telling when one has changed."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from snugbatch.core.problems import quote
from snugbatch.core.remote_files import RemoteFile

UNFINISHED_NAME = re.compile(r"\.snugbatch-[0-9a-f]{16}\.tmp")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+")


def local_path(out: str | os.PathLike[str]) -> Path:
    """A path to write to, where `~` is the home folder. A URL is refused, also once `Path` has made its `//` one."""
    if url := _URL.match(text := os.fspath(out)):
        named = quote(f"{url[1]}://{text[url.end() :]}")
        raise ValueError(
            f"{named} is a URL, and only a local folder can be written;"
            " build into one, and then upload the store with data.upload(url) (snugbatch upload)"
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 - leaves the name of an unknown user as it is


def unfinished_path(folder: Path) -> Path:
    """A fresh name in `folder` for something that will be renamed once it is whole."""
    return folder / f".snugbatch-{secrets.token_hex(8)}.tmp"


@dataclass(frozen=True)
class UnfinishedFile:
    path: Path
    file: BinaryIO

    def finish(self, name: str) -> Path:
        """Sync the file, and only then give it its name."""
        self.file.flush()
        os.fsync(self.file.fileno())
        return self.path.replace(self.path.with_name(name))


@contextmanager
def unfinished_file(folder: Path, *, known_as: Path | None = None) -> Iterator[UnfinishedFile]:
    """A file to write, which is removed unless the block finishes it. Errors name `known_as`, or else the folder."""
    path = unfinished_path(folder)
    try:
        with path.open("xb") as file:
            yield UnfinishedFile(path, file)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(path)):
            raise OSError(error.errno, error.strerror, str(known_as or folder)) from error
        raise
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    with unfinished_file(path.parent, known_as=path) as unfinished:
        yield unfinished.file
        unfinished.finish(path.name)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise OSError(error.errno, error.strerror, str(folder)) from error
    finally:
        os.close(descriptor)


def stamp(path: str | Path) -> str:
    """Changes whenever the file does, even if its size and modification time are put back."""
    if isinstance(path, RemoteFile):
        return path.stamp  # From when it was listed.
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}/{status.st_ino}"


def file_size(path: str | Path) -> int:
    """0 for a file that cannot be seen: whoever opens it will report that."""
    if isinstance(path, RemoteFile):
        return path.size
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except (OSError, ValueError):
        return 0
