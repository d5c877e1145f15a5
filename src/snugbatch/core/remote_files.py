"""Input files at URLs: listed with their sizes and versions, and read by blocks, through fsspec."""

import errno
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from snugbatch.core.credentials import without_credentials
from snugbatch.core.extras import MissingExtraError, require
from snugbatch.core.problems import DataError
from snugbatch.core.retries import UnreachableError, with_retries

T = TypeVar("T")

_BLOCK_BYTES = 2 << 20
# Enough for a few chunks, each of which is read twice: for its hash, and for its records.
_BLOCKS_HELD = 48
#: What file systems call a file's version, the surest first.
_VERSIONS = ("blob_id", "ETag", "etag", "generation", "Last-Modified", "mtime", "created")


class RemoteFile(str):
    """Stands where a local file has its path. Its text is its URL without credentials, so it is safe to show."""

    host: "Host"
    #: As its file system knows it, which may include credentials.
    path: str
    size: int
    version: str

    @property
    def stamp(self) -> str:
        return f"{self.size}/{self.version}"


@dataclass(frozen=True, repr=False)
class Host:
    """The file system of a URL as the user gave it."""

    url: str
    options: Mapping[str, Any]

    def call(self, verb: str, act: Callable[[Any, str], T]) -> T:
        """Call `act(file system, the URL's path in it)`, with retries."""
        fsspec = require("fsspec", extra="remote", purpose="An input at a URL")
        is_web, options = self.url.startswith(("http://", "https://")), dict(self.options)
        if is_web:  # Ranges must count the file's own bytes.
            options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        try:
            fsspec.get_filesystem_class(protocol := self.url.partition(":")[0])
        except ImportError as error:
            raise MissingExtraError(f"{protocol}://: {error}") from None

        def attempt() -> T:
            try:
                return act(*fsspec.url_to_fs(self.url, **options))
            except FileNotFoundError as error:
                raise _real_cause(error) if is_web else error from None

        return with_retries(attempt, verb, self.url, self.options)

    def files(self) -> tuple[dict[str, RemoteFile], bool]:
        """The URL's files in sorted order, by their paths from it; and whether it is a folder."""

        def listed(system: Any, path: str) -> tuple[dict[str, RemoteFile], bool]:
            system.invalidate_cache()
            is_folder = False
            if "*" in without_credentials(self.url):
                found = system.glob(path, detail=True)
            elif is_folder := self.url.endswith("/") or (own := system.info(path))["type"] == "directory":
                found = system.find(path, detail=True)
            else:
                found = {path: own}
            files = {name: own for name, own in found.items() if own["type"] == "file"}
            # A pattern gives all the files of a folder that it matches.
            for folder in found.keys() - files.keys():
                files |= system.find(folder, detail=True)
            if not files:
                raise FileNotFoundError
            top = f"{path.rstrip('/')}/" if is_folder else ""
            in_order = sorted(files, key=lambda name: name.split("/"))
            return {name.removeprefix(top): self._file(system, name, files[name]) for name in in_order}, is_folder

        return self.call("list", listed)

    def _file(self, system: Any, path: str, info: Mapping[str, Any]) -> RemoteFile:
        info = system.info(path) if info.get("size") is None else info  # A web page lists only names.
        file = RemoteFile(without_credentials(system.unstrip_protocol(path)))
        file.host, file.path, file.size = self, path, -1 if info.get("size") is None else info["size"]
        file.version = next((str(info[key]) for key in _VERSIONS if info.get(key)), "")
        return file


@dataclass
class RemoteInputs:
    """The URLs among one build's inputs."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    hosts: list[Host] = field(default_factory=list)
    #: Why they could not be listed. The build may yet find that it needs nothing from them.
    failure: UnreachableError | None = None

    def files_at(self, url: str) -> tuple[dict[str, RemoteFile], bool]:
        """As `Host.files`. After a `failure`, the URL stands for one file that cannot be read."""
        if (host := Host(url, self.options)) not in self.hosts:
            self.hosts.append(host)
        forget_blocks()
        try:
            if self.failure is None:
                return host.files()
        except UnreachableError as error:
            if error.errno == errno.EACCES:
                raise
            self.failure = error
        file = RemoteFile(without_credentials(url))
        file.host, file.path, file.size, file.version = host, url, 0, ""
        return {url: file}, False

    def stamps_now(self) -> dict[str, str]:
        return {file: file.stamp for host in self.hosts for file in host.files()[0].values()}


class RemoteReader(io.RawIOBase):
    """A remote file, opened. Only the blocks that are read are fetched."""

    def __init__(self, file: RemoteFile) -> None:
        if file.size < 0:
            raise DataError.at(file, None, "the server does not say how large this file is; download it")
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        number, start = divmod(self._position, _BLOCK_BYTES)
        piece = memoryview(_block(self._file, self._file.stamp, number))[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


@lru_cache(maxsize=_BLOCKS_HELD)
def _block(file: RemoteFile, _stamp: str, number: int) -> bytes:
    start, end = number * _BLOCK_BYTES, min((number + 1) * _BLOCK_BYTES, file.size)

    def fetch(system: Any, _: str) -> bytes:
        if len(content := bytes(system.cat_file(file.path, start, end))) < end - start:
            raise OSError(f"{len(content):,} bytes came, of {end - start:,}")
        return content

    if len(content := file.host.call("fetch", fetch)) > end - start:
        raise DataError.at(file, None, "the server cannot send a part of this file; download it")
    return content


def forget_blocks() -> None:
    _block.cache_clear()


def _real_cause(error: FileNotFoundError) -> BaseException:
    """For the web, fsspec reports any failure as a missing file."""
    status = getattr(cause := error.__cause__, "status", None)
    if status in (401, 403):
        return PermissionError(f"the server answers {status}")
    return error if cause is None or status == 404 else cause
