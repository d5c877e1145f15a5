"""Keeping other processes out of a store's folder, on one machine or many."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from snugbatch.core.files import UNFINISHED_NAME, sync_folder
from snugbatch.core.launchers import launched_world_size

if TYPE_CHECKING:
    from filelock import BaseFileLock

LOCK = ".snugbatch.lock"
_LEASE = ".snugbatch.lease"
_LEASE_SECONDS = 30
_POLL_SECONDS = 0.02
_NO_FLOCK = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other builds out. The file `LOCK` is there for just that long.

    Where every rank calls `build`, one does the work; the others wait for it, and find nothing to do.
    """
    with lock_folder(folder, wait=launched_world_size() > 1):
        try:
            yield
        finally:
            with suppress(OSError):  # These are of killed workers.
                for path in [path for path in folder.iterdir() if UNFINISHED_NAME.fullmatch(path.name)]:
                    path.unlink()


@contextmanager
def lock_folder(folder: Path, purpose: str = "", *, wait: bool = True) -> Iterator[None]:
    """Make the folder if need be, and be the only process that is in it for this purpose."""
    suffix = purpose and f"-{purpose}"
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is a file, but a store is a folder; choose another", str(folder))
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.absolute().parent)
    with ExitStack() as held:
        try:
            held.callback(_release, _acquired(folder, suffix, wait=wait), folder / (LOCK + suffix))
            (folder / (LOCK + suffix)).touch()  # A lease does not make it.
        except TimeoutError:
            message = "another build is writing into this folder; wait for it to end, or choose another folder"
            raise BlockingIOError(errno.EAGAIN, message, str(folder)) from None
        except OSError as error:
            raise OSError(error.errno, f"cannot write a store here ({error.strerror})", str(folder)) from None
        yield


def _acquired(folder: Path, suffix: str, *, wait: bool) -> "BaseFileLock":
    """An `flock`, which the system releases when its holder dies, or where the file system has none, a lease."""
    from filelock import FileLock, SoftFileLease  # Slow to import, and a build with nothing to do needs no lock.

    lock: BaseFileLock = FileLock(folder / (LOCK + suffix), fallback_to_soft=False, thread_local=False)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=-1 if wait else 0, poll_interval=_POLL_SECONDS)
        except OSError as error:
            if error.errno in _NO_FLOCK:
                # Only time tells whether a holder on another machine is alive.
                lock = SoftFileLease(folder / (_LEASE + suffix), lease_duration=_LEASE_SECONDS, thread_local=False)
                lock.acquire(timeout=-1 if wait else 1.5 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 60)
            elif error.errno != errno.ESTALE:  # On NFS, that is a file which its last holder has removed.
                raise
    return lock


def _release(lock: "BaseFileLock", path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):  # On NFS, a removed file may be stale. Nobody else can lock it any more.
        lock.release()
