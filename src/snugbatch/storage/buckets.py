"""Reading and writing whole files in object storage through fsspec, with retries, and no credential in a message."""

import errno
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from snugbatch.core.credentials import client_error, without_credentials
from snugbatch.core.digests import digest_bytes
from snugbatch.core.extras import MissingExtraError, require
from snugbatch.core.retries import UnreachableError, with_retries
from snugbatch.storage.manifest import FileEntry

T = TypeVar("T")

TRANSFERS_AT_ONCE = 8


class Bucket:
    """The folder at a URL."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        self.name = without_credentials(url).rstrip("/")
        self._connections: dict[int, tuple[Any, str]] = {}  # by process, since a client does not survive a fork
        self._connect()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options)

    def read_json(self, name: str) -> bytes | None:
        """A JSON file's content, or None if there is no such file. One that comes cut off is fetched again."""

        def fetch(system: Any, path: str) -> bytes:
            json.loads(content := bytes(system.cat_file(path)))
            return content

        return self._if_there("fetch", name, fetch)

    def read_checked(self, entry: FileEntry) -> bytes:
        def fetch(system: Any, path: str) -> bytes:
            content: bytes = system.cat_file(path)
            if len(content) != entry.bytes:
                raise OSError(f"{len(content):,} bytes came, of {entry.bytes:,}")
            if digest_bytes(content) != entry.digest:
                raise OSError("its content does not match its hash")
            return content

        if (content := self._if_there("fetch", entry.file, fetch)) is None:
            message = "this file of the store is missing; upload the store again"
            raise UnreachableError(errno.ENOENT, message, f"{self.name}/{entry.file}")
        return content

    def holds(self, entry: FileEntry) -> bool:
        """Whether that file is there and sound, which takes fetching it."""
        content = self._if_there("fetch", entry.file, lambda system, path: system.cat_file(path))
        return content is not None and digest_bytes(content) == entry.digest

    def write(self, files: Mapping[str, Any]) -> None:
        """Write these contents by name, several at once. A repository on the Hub limits commits, so it gets one."""

        def send(name: str) -> None:
            def pipe(system: Any, path: str) -> None:
                if "file" in system.protocol:  # Elsewhere there are no folders, or this would make a bucket.
                    system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.pipe_file(path, bytes(files[name]))

            self._with_retries("write", name, pipe)

        try:
            if files and self.name.startswith("hf://") and not self.name.startswith("hf://buckets/"):
                self._with_retries("write", "", lambda system, path: _commit(system, path, files))
            else:
                in_threads(send, files)
        except FileNotFoundError:
            message = "there is no such bucket or folder; make it first"
            raise UnreachableError(errno.ENOENT, message, self.name) from None

    def sizes(self) -> dict[str, int]:
        """The size of each file in the folder, by name."""
        listed = self._if_there("list", "", lambda system, path: system.ls(path, detail=True, refresh=True))
        return {file["name"].rpartition("/")[2]: file["size"] for file in listed or () if file["type"] == "file"}

    def _connect(self) -> tuple[Any, str]:
        if os.getpid() not in self._connections:
            fsspec = require("fsspec", extra="remote", purpose="A store at a URL")
            try:
                self._connections[os.getpid()] = fsspec.url_to_fs(self._url, **self._options)
            except Exception as error:  # noqa: BLE001
                kind = MissingExtraError if isinstance(error, ImportError) else ValueError
                raise kind(f"{self.name} cannot be opened: {client_error(error, self._url, self._options)}") from None
        return self._connections[os.getpid()]

    def _if_there(self, verb: str, name: str, act: Callable[[Any, str], T]) -> T | None:
        """As `_with_retries`, but None for a missing file or folder."""
        try:
            return self._with_retries(verb, name, act)
        except FileNotFoundError:
            return None
        except UnreachableError as error:
            if error.errno == errno.EACCES and self.name.startswith("s3"):
                error.strerror = f"{error.strerror}; this takes the permissions s3:GetObject and s3:ListBucket"
            elif error.errno == errno.EIO and name:
                error.strerror = f"{error.strerror}; if it is damaged there, upload again with overwrite=True"
            raise

    def _with_retries(self, verb: str, name: str, act: Callable[[Any, str], T]) -> T:
        """Call `act(file system, path)`."""
        system, root = self._connect()
        folder, mark, query = root.partition("?")
        path = f"{folder.rstrip('/')}/{name}{mark}{query}"
        return with_retries(lambda: act(system, path), verb, self._url, self._options, name)


def in_threads(transfer: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Run a few transfers at once. After an error, no more are begun."""
    with ThreadPoolExecutor(TRANSFERS_AT_ONCE, "snugbatch-transfer") as threads:
        return list(threads.map(transfer, items))


def _commit(system: Any, folder: str, files: Mapping[str, Any]) -> None:
    from huggingface_hub import CommitOperationAdd, HfApi

    place = system.resolve_path(folder.rstrip("/"))
    added = [CommitOperationAdd(f"{place.path_in_repo}/{name}".lstrip("/"), bytes(files[name])) for name in files]
    HfApi(system.endpoint, system.token).create_commit(
        place.repo_id, added, commit_message="Upload a store", repo_type=place.repo_type, revision=place.revision
    )
    system.invalidate_cache()
