"""A folder of fetched files that the processes of one machine share, with no daemon and no shared memory.

They agree through locks on single bytes of one empty file, which the system drops when a process dies. Each cached
file has two such bytes: a shared lock on the first *pins* it, and an exclusive one on the second says that it is being
fetched. Whatever nobody pins may be removed, so what a killed process leaves is only ever in the way of room.
"""

import errno
import fcntl
import os
import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from snugbatch.core.checks import whole_number
from snugbatch.core.problems import quote
from snugbatch.core.types import StrPath
from snugbatch.storage.manifest import FileEntry
from snugbatch.storage.shards import UnreachableError, map_file

# A file is named by its hash alone, so stores that have a shard in common share it. Other files are left alone.
_CACHED_NAME = re.compile(r"(?P<digest>[0-9a-f]{32})\.(whole|part)")
_LOCKS = ".snugbatch.locks"
_ROOM_BYTE = 0
_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 300
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Pin:
    """Keeps a file in the cache, once it is there, for as long as this object lives."""

    def __init__(self, locks: "_Locks", digest: str) -> None:
        while not locks.take(_pin_byte(digest), shared=True):
            time.sleep(_POLL_SECONDS)
        weakref.finalize(self, locks.release, _pin_byte(digest))


class Cache:
    """Its files never take more than `limit` bytes together: room is made before a file is begun."""

    def __init__(self, folder: StrPath | None, limit: int | str | None) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "snugbatch", "shards")
        self.folder = Path(usual if folder is None else folder).expanduser().resolve()
        self.limit = None if limit is None else _bytes(limit)

    def check_room(self, needed: int, reason: str) -> None:
        if self.limit is not None and needed > self.limit:
            lack = f"needs room for {needed:,} bytes, but cache_limit is {self.limit:,}"
            raise ValueError(f"the cache in {self.folder} {lack}; {reason}")

    def pin(self, entry: FileEntry) -> Pin:
        return Pin(_Locks.of(self.folder), entry.digest)

    def content(self, entry: FileEntry, download: Callable[[FileEntry], bytes]) -> pa.Buffer:
        """The file, which stays pinned while it is mapped. Only one process of the machine downloads it."""
        pin, whole = self.pin(entry), self.folder / f"{entry.digest}.whole"
        with _Locks.of(self.folder).exclusive(_pin_byte(entry.digest) + 1):
            if _size(whole) != entry.bytes:
                whole.unlink(missing_ok=True)
                self._fetch(entry, download, whole)
            os.utime(whole)
        mapped = map_file(whole)
        return pa.foreign_buffer(mapped.address, mapped.size, (mapped, pin))

    def _fetch(self, entry: FileEntry, download: Callable[[FileEntry], bytes], whole: Path) -> None:
        part = whole.with_suffix(".part")
        part.unlink(missing_ok=True)
        try:
            self._reserve(part, entry.bytes)
            content = download(entry)
            with part.open("r+b") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with _Locks.of(self.folder).exclusive(_ROOM_BYTE):  # or a count of the room might miss both names
                part.replace(whole)
        except OSError as error:
            if isinstance(error, UnreachableError):
                raise
            message = f"cannot write to this cache ({error.strerror}); set cache_limit, or choose another with cache="
            raise UnreachableError(error.errno, message, str(self.folder)) from None
        finally:
            part.unlink(missing_ok=True)

    def _reserve(self, part: Path, size: int) -> None:
        """Make the file at its full size. A rank that is ahead may have to wait for the others to let go of theirs."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with _Locks.of(self.folder).exclusive(_ROOM_BYTE):
                if self.limit is None or self._shrink_to(self.limit - size):
                    with part.open("wb") as file:
                        file.truncate(size)
                    return
            if time.monotonic() > deadline or size > self.limit:
                message = (
                    f"no room for {size:,} more bytes within cache_limit={self.limit:,}, as all that is in the cache"
                    " is in use; raise the limit, or give each run on this machine a cache of its own"
                )
                raise UnreachableError(errno.ENOSPC, message, str(self.folder))
            time.sleep(10 * _POLL_SECONDS)

    def _shrink_to(self, most: int) -> bool:
        """Remove files that nobody pins, the longest unused first."""
        found = []
        for file in os.scandir(self.folder):
            if name := _CACHED_NAME.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    found.append((file.stat().st_mtime_ns, file.stat().st_size, file.name, name["digest"]))
        total, locks = sum(size for _, size, _, _ in found), _Locks.of(self.folder)
        for _, size, file_name, digest in sorted(found):
            if total > most and locks.take(_pin_byte(digest), shared=False):
                try:
                    (self.folder / file_name).unlink(missing_ok=True)
                finally:
                    locks.release(_pin_byte(digest))
                total -= size
        return total <= most


class _Locks:
    """Locks on the bytes of a file. The system knows only processes, so this tells their threads apart.

    No lock is waited for in the system, which would take threads that wait for each other's process for a deadlock.
    """

    # Never closed: closing any descriptor of a file drops all of the process's locks on it.
    _by_file: ClassVar[dict[tuple[int, int, int], "_Locks"]] = {}

    def __init__(self, path: Path) -> None:
        self._descriptor, self._process = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), os.getpid()
        self._mutex = threading.RLock()  # A pin may be collected while its own thread is in here.
        self._holders: Counter[int] = Counter()  # -1 for an exclusive one

    @classmethod
    def of(cls, folder: Path) -> "_Locks":
        def key(status: os.stat_result) -> tuple[int, int, int]:
            return os.getpid(), status.st_dev, status.st_ino

        try:
            with suppress(FileNotFoundError, KeyError):
                return cls._by_file[key((folder / _LOCKS).stat())]
            folder.mkdir(parents=True, exist_ok=True)
            locks = cls(folder / _LOCKS)
        except OSError as error:
            message = f"cannot keep a cache here ({error.strerror}); choose another folder with cache="
            raise UnreachableError(error.errno, message, str(folder)) from None
        return cls._by_file.setdefault(key(os.fstat(locks._descriptor)), locks)

    def take(self, byte: int, *, shared: bool) -> bool:
        with self._mutex:
            if self._holders[byte] < 0 or (self._holders[byte] and not shared):
                return False
            self._holders[byte] += 1 if shared else -1
            try:
                fcntl.lockf(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):
                self.release(byte)
                return False
            return True

    def release(self, byte: int) -> None:
        if self._process != os.getpid():  # A forked child has its parent's pins, but none of its locks.
            return
        with self._mutex:
            self._holders[byte] -= 1
            if self._holders[byte] <= 0:
                del self._holders[byte]
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)

    @contextmanager
    def exclusive(self, byte: int) -> Iterator[None]:
        while not self.take(byte, shared=False):
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self.release(byte)


def _pin_byte(digest: str) -> int:
    return 2 + 2 * int(digest[:15], 16)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None


def _bytes(limit: Any) -> int:
    if not isinstance(limit, str):
        return whole_number("cache_limit", int(limit) if isinstance(limit, float) and limit.is_integer() else limit)
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kmgt]i?)?)b", limit.lower())):
        raise ValueError(f"cache_limit must be a number of bytes, or a size such as '200GB', not {quote(limit)}")
    return int(float(found[1]) * _UNITS[found[2]])
