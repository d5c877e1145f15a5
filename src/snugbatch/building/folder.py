"""The folder that a build writes into: who may write there, and which of its files are the store's."""

import errno
import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snugbatch.building.released import UNFINISHED, is_released
from snugbatch.core.files import UNFINISHED_NAME, sync_folder, write_whole
from snugbatch.core.launchers import launched_world_size
from snugbatch.core.problems import DataError, Problem
from snugbatch.storage.manifest import ASSET_NAME, MANIFEST, SHARD_NAME, ForeignManifestError, Manifest, read_manifest
from snugbatch.storage.sources import SOURCES, SourcesFile, read_sources

PROBLEMS = "problems.jsonl"
# Where a failed build lists its problems if `problems.jsonl` belongs to an earlier store.
UNPUBLISHED_PROBLEMS = "problems.unpublished.jsonl"
LOCK = ".snugbatch.lock"
_LEASE = ".snugbatch.lease"
_LEASE_SECONDS = 30
_NO_FLOCK = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)
_REMOVED_BY_LAST_HOLDER = (errno.ENOENT, errno.ESTALE)  # the latter on NFS


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other builds out. The file `LOCK` is there for just that long.

    Where every rank calls `build`, one does the work; the others wait for it, and find nothing to do.
    """
    with turn(folder, wait=launched_world_size() > 1):
        try:
            yield
        finally:
            with suppress(OSError):  # These are of killed workers.
                _remove(path for path in folder.iterdir() if UNFINISHED_NAME.fullmatch(path.name))


@contextmanager
def turn(folder: Path, purpose: str = "", *, wait: bool = True) -> Iterator[None]:
    """Make the folder if need be, and be the only process that is in it for this purpose."""
    suffix = purpose and f"-{purpose}"
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is a file, but a store is a folder; choose another", str(folder))
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.absolute().parent)
    try:
        release = _take_lock(folder, suffix, wait=wait)
    except (BlockingIOError, TimeoutError):
        message = "another build is writing into this folder; wait for it to end, or choose another folder"
        raise BlockingIOError(errno.EAGAIN, message, str(folder)) from None
    except OSError as error:
        raise OSError(error.errno, f"cannot write a store here ({error.strerror})", str(folder)) from None
    try:
        yield
    finally:
        _remove([folder / (LOCK + suffix)])
        release()


def _take_lock(folder: Path, suffix: str, *, wait: bool) -> Callable[[], None]:
    """Gives the function that releases it. The system does so itself when the holder dies."""
    path = folder / (LOCK + suffix)
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with ExitStack() as opened:
            opened.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return opened.pop_all().close
            except OSError as error:
                if error.errno in _NO_FLOCK:
                    break
                if error.errno not in _REMOVED_BY_LAST_HOLDER:
                    raise
    return _take_lease(folder, suffix, wait=wait)


def _take_lease(folder: Path, suffix: str, *, wait: bool) -> Callable[[], None]:
    """For a file system without `flock`: a file that its holder keeps touching, and that lapses once it stops."""
    from filelock import SoftFileLease

    lease = SoftFileLease(folder / (_LEASE + suffix), lease_duration=_LEASE_SECONDS, thread_local=False)
    # Only time tells whether a holder on another machine is alive.
    lease.acquire(timeout=-1 if wait else 1.5 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 60)
    (folder / (LOCK + suffix)).touch()
    return lease.release


def shards_by_key(folder: Path) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in sorted(path.name for path in folder.iterdir()):
        if match := SHARD_NAME.fullmatch(name):
            found[match["key"]].append(name)
    return dict(found)


def earlier_manifest(folder: Path, *, overwrite: bool) -> Manifest | None:
    """That of the store in the folder. What is no store, or a damaged one that must stay, is refused."""
    is_there = (folder / MANIFEST).exists()
    try:
        return read_manifest(folder)
    except DataError as error:
        refuse_strangers(folder)
        if isinstance(error, ForeignManifestError) or (is_there and not overwrite):
            raise
        return None


def refuse_strangers(folder: Path) -> None:
    """For a folder with no readable manifest: a file of the user's must not be replaced because of its name."""
    if shards_by_key(folder) or read_sources(folder) != SourcesFile():
        return
    for path in (folder / MANIFEST, folder / SOURCES, folder / PROBLEMS):
        if path.exists() and not (path.name == PROBLEMS and _lists_problems(path)):
            raise DataError.at(path, None, "is not a store's, and a build would replace it; choose another folder")


def _lists_problems(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError, TypeError):
        Problem(**json.loads(file.readline(1 << 20) or '{"file": "", "line": 0, "message": ""}'))
        return True
    return False


def problem_lines(problems: Sequence[Problem]) -> bytes:
    lines = (json.dumps(vars(problem), ensure_ascii=False) + "\n" for problem in problems)
    return "".join(lines).encode(errors="backslashreplace")


def sweep(folder: Path, keep: Collection[str]) -> None:
    """Remove what earlier builds left, and nothing else."""

    def is_ours(name: str) -> bool:
        return bool(SHARD_NAME.fullmatch(name) or ASSET_NAME.fullmatch(name)) or name == UNPUBLISHED_PROBLEMS

    _remove(path for path in folder.iterdir() if path.name not in keep and is_ours(path.name))


def begin(folder: Path, published: Manifest | None) -> None:
    """Remove any unpublished shards of the first release, and mark those to come as a later one's."""
    if not is_released(folder, published):
        return
    listed = {entry.file for entry in published.shards} if published else set()
    _remove(folder / name for names in shards_by_key(folder).values() for name in names if name not in listed)
    if published is None:
        write_whole(folder / SOURCES, UNFINISHED.to_bytes())


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):  # A leftover costs only room, and the next build tries again.
            path.unlink()
