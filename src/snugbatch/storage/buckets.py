"""Reading and writing whole files in object storage through fsspec, with retries, and no credential in a message."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from snugbatch.core.digests import digest_bytes
from snugbatch.core.extras import MissingExtraError, require
from snugbatch.storage.manifest import FileEntry
from snugbatch.storage.shards import UnreachableError

T = TypeVar("T")

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
# A URL's user and password, and its query.
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*")
_SECRET_NAME = re.compile("key|secret|token|password|credential|auth|header|connection_string", re.IGNORECASE)
_PAUSES = (0.25, 0.5, 1, 2, 4, 8)


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_URL.match(path))


def without_credentials(path: str) -> str:
    return _CREDENTIALS.sub("", path).rstrip("/") if is_url(path) else path


class Bucket:
    """The folder at a URL."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url, self._options = url, dict(options or {})
        self.name = without_credentials(url)
        self._connections: dict[int, tuple[Any, str]] = {}  # by process, since a client does not survive a fork
        self._connect()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        try:
            return self._with_retries("fetch", name, lambda system, path: bytes(system.cat_file(path)))
        except FileNotFoundError:
            return None

    def read_checked(self, entry: FileEntry) -> bytes:
        def fetch(system: Any, path: str) -> bytes:
            content: bytes = system.cat_file(path)
            if len(content) != entry.bytes:
                raise OSError(f"{len(content):,} bytes came, of {entry.bytes:,}")
            if digest_bytes(content) != entry.digest:
                raise OSError("its content does not match its hash")
            return content

        try:
            return self._with_retries("fetch", entry.file, fetch)
        except FileNotFoundError:
            message = "this file of the store is missing; upload the store again"
            raise UnreachableError(errno.ENOENT, message, f"{self.name}/{entry.file}") from None

    def write(self, name: str, content: bytes) -> None:
        def send(system: Any, path: str) -> None:
            if "file" in system.protocol:  # Elsewhere there are no folders, or this would make a bucket.
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, content)

        try:
            self._with_retries("write", name, send)
        except FileNotFoundError:
            raise UnreachableError(
                errno.ENOENT, "there is no such bucket or folder; make it first", self.name
            ) from None

    def sizes(self) -> dict[str, int]:
        """The size of each file in the folder, by name."""
        try:
            listed = self._with_retries("list", "", lambda system, path: system.ls(path, detail=True, refresh=True))
        except FileNotFoundError:
            return {}
        return {file["name"].rpartition("/")[2]: file["size"] for file in listed if file["type"] == "file"}

    def _connect(self) -> tuple[Any, str]:
        if os.getpid() not in self._connections:
            fsspec = require("fsspec", extra="remote", purpose="A store at a URL")
            try:
                self._connections[os.getpid()] = fsspec.url_to_fs(self._url, **self._options)
            except ImportError as error:
                raise MissingExtraError(f"{self.name}: {error}") from None
            except Exception as error:  # noqa: BLE001
                raise ValueError(f"{self.name} cannot be opened: {self._without_secrets(error)}") from None
        return self._connections[os.getpid()]

    def _with_retries(self, verb: str, name: str, act: Callable[[Any, str], T]) -> T:
        """Call `act(file system, path)` with exponential backoff. Only a missing file or a refusal is not retried."""
        system, root = self._connect()
        folder, mark, query = root.partition("?")
        for tries, pause in enumerate((*_PAUSES, None), 1):
            try:
                return act(system, f"{folder.rstrip('/')}/{name}{mark}{query}")
            except FileNotFoundError:
                raise FileNotFoundError from None
            except Exception as error:  # noqa: BLE001
                cause = self._without_secrets(error) + (f"; tried {tries} times" if tries > 1 else "")
                if pause is None or isinstance(error, PermissionError):
                    break
            time.sleep(pause)
        # Raised outside the handler, or the traceback would show the client's message, secrets and all.
        raise UnreachableError(errno.EIO, f"cannot {verb} it ({cause})", f"{self.name}/{name}")

    def _without_secrets(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}"
        in_url = re.split("[:@?&=]", unquote(":".join(_CREDENTIALS.findall(self._url))))
        secrets = {*in_url, *_secrets_in(self._options), *_secrets_in(os.environ)}
        for secret in sorted((secret for secret in secrets if len(secret) > 5), key=len, reverse=True):
            text = text.replace(secret, "***")
        return re.sub(r"(?<=://)[^/\s]*@|\?\S*=\S*", "", text)


def _secrets_in(options: Mapping[Any, Any], *, all_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_secret = all_secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets_in(value, all_secret=is_secret)
        elif is_secret and isinstance(value, str):
            yield value
