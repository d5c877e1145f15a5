"""A folder of downloaded files that the processes of one machine share, with no daemon and no shared memory.

A file that is in use is *pinned* by an empty marker file, and any other may be evicted to make room. Each process keeps
its markers in a folder that it locks for life, so the pins of a killed process lapse with its lock.
"""

import errno
import os
import re
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import pyarrow as pa

from snugbatch.core.checks import whole_number
from snugbatch.core.digests import digest_file
from snugbatch.core.problems import quote
from snugbatch.core.retries import UnreachableError
from snugbatch.core.types import StrPath
from snugbatch.storage.manifest import FileEntry
from snugbatch.storage.shards import map_file

if TYPE_CHECKING:
    from filelock import BaseFileLock

# A file is named by its hash alone, so stores that have a shard in common share it. Other files are left alone.
_CACHED_NAME = re.compile(r"(?P<digest>[0-9a-f]{32})\.(whole|partial)")
_POLL_SECONDS = 0.005
_PATIENCE_SECONDS = 300
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

# The folder of pins of each process and cache, and the locks on them, which are held until the process ends.
_pin_folders: dict[tuple[int, Path], Path] = {}
_held_locks: list[object] = []


class Pin:
    """Keeps a file in the cache, once it is there, for as long as this object lives."""

    def __init__(self, folder: Path, digest: str) -> None:
        marker, process = folder / f"{digest}.{uuid4().hex}", os.getpid()
        marker.touch()

        def unpin() -> None:
            if os.getpid() == process:  # A forked child must leave its parent's pins alone.
                marker.unlink(missing_ok=True)

        weakref.finalize(self, unpin)


class Cache:
    """Keeps downloads within `limit` bytes, by evicting the least recently used before a new one is begun."""

    def __init__(self, folder: StrPath | None, limit: int | str | None) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "snugbatch", "shards")
        self.folder = Path(usual if folder is None else folder).expanduser().resolve()
        self.limit = None if limit is None else _parse_limit(limit)
        self._locks = self.folder / "snugbatch-locks"
        self._verified: set[str] = set()

    def check_room(self, needed: int, reason: str) -> None:
        if self.limit is not None and needed > self.limit:
            lack = f"needs room for {needed:,} bytes, but cache_limit is {self.limit:,}"
            raise ValueError(f"the cache in {self.folder} {lack}; {reason}")

    def pin(self, entry: FileEntry) -> Pin:
        with self._blamed():
            return Pin(self._own_pin_folder(), entry.digest)

    def content(self, entry: FileEntry, download: Callable[[FileEntry], bytes]) -> pa.Buffer:
        """Map a file, which stays pinned while it is mapped. If it is missing, one process downloads it for all.

        One that is there is verified on its first use, and downloaded again if it is damaged.
        """
        pin, whole = self.pin(entry), self.folder / f"{entry.digest}.whole"
        with self._blamed():
            with self._lock("room"):  # waits for an eviction that began before the pin
                is_ready = entry.digest in self._verified and _size(whole) == entry.bytes
            if not is_ready:
                self._fetch(entry, download, whole)
                self._verified.add(entry.digest)
            os.utime(whole)
            mapped = map_file(whole)
        return pa.foreign_buffer(mapped.address, mapped.size, (mapped, pin))

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Blames the cache's folder, and not the store, for what the system refuses in the block."""
        try:
            yield
        except UnreachableError:
            raise
        except OSError as error:
            fix = "set cache_limit, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "choose"
            message = f"cannot keep a cache here ({error.strerror or error}); {fix} another folder with cache="
            raise UnreachableError(error.errno, message, str(self.folder)) from None

    def _fetch(self, entry: FileEntry, download: Callable[[FileEntry], bytes], whole: Path) -> None:
        partial = whole.with_suffix(".partial")
        with self._lock(entry.digest), ExitStack() as cleanup:
            if _size(whole) == entry.bytes and digest_file(whole) == entry.digest:
                return
            whole.unlink(missing_ok=True)
            partial.unlink(missing_ok=True)
            cleanup.callback(partial.unlink, missing_ok=True)
            self._reserve(partial, entry.bytes)
            content = download(entry)
            with partial.open("r+b") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with self._lock("room"):  # or a count of the room might miss both names
                partial.replace(whole)

    def _reserve(self, partial: Path, size: int) -> None:
        """Create the file at its full size. A rank that is ahead may have to wait until the others unpin theirs."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with self._lock("room"):
                if self.limit is None or self._evict_down_to(self.limit - size):
                    with partial.open("wb") as file:
                        file.truncate(size)
                    return
            if time.monotonic() > deadline or size > self.limit:
                message = (
                    f"no room for {size:,} more bytes within cache_limit={self.limit:,}, as all that is in the cache"
                    " is in use; raise the limit, or give each run on this machine a cache of its own"
                )
                raise UnreachableError(errno.ENOSPC, message, str(self.folder))
            time.sleep(10 * _POLL_SECONDS)

    def _evict_down_to(self, most: int) -> bool:
        """Evict unpinned files, the least recently used first, until `most` bytes are left. Says if that worked."""
        found = []
        for file in os.scandir(self.folder):
            if name := _CACHED_NAME.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    found.append((file.stat().st_mtime_ns, file.stat().st_size, file.name, name["digest"]))
        total = sum(size for _, size, _, _ in found)
        if total <= most:
            return True
        self._drop_lapsed_pins()
        pinned = {marker.stem for marker in self._locks.glob("*.pins/*")}
        for _, size, file_name, digest in sorted(found):
            if total > most and digest not in pinned:
                (self.folder / file_name).unlink(missing_ok=True)
                (self._locks / digest).unlink(missing_ok=True)  # Nobody takes this lock without a pin.
                total -= size
        return total <= most

    def _own_pin_folder(self) -> Path:
        """This process's folder of pins. It is made on first use, and again if the cache has been deleted."""
        key = os.getpid(), self.folder
        if key not in _pin_folders or not _pin_folders[key].exists():
            name = f"{uuid4().hex}.pins"  # Containers that share a cache may have the same process ids.
            with self._lock("room"):
                self._drop_lapsed_pins()
                _held_locks.append(self._lock(f"{name}/owner").acquire())
            _pin_folders[key] = self._locks / name
        return _pin_folders[key]

    def _drop_lapsed_pins(self) -> None:
        """Delete the pins of processes that have ended."""
        for folder in self._locks.glob("*.pins"):
            with suppress(TimeoutError, PermissionError), self._lock(f"{folder.name}/owner").acquire(blocking=False):
                shutil.rmtree(folder)

    def _lock(self, name: str) -> "BaseFileLock":
        """A file lock. "room" guards eviction and the count of bytes, and a file's digest guards its download."""
        from filelock import FileLock

        return FileLock(self._locks / name, poll_interval=_POLL_SECONDS, fallback_to_soft=False, thread_local=False)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None


def _parse_limit(limit: Any) -> int:
    if not isinstance(limit, str):
        return whole_number("cache_limit", int(limit) if isinstance(limit, float) and limit.is_integer() else limit)
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kmgt]i?)?)b", limit.lower())):
        raise ValueError(f"cache_limit must be a number of bytes, or a size such as '200GB', not {quote(limit)}")
    return int(float(found[1]) * _UNITS[found[2]])
