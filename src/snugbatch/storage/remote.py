"""A store in object storage: putting it there, and reading it through the machine's cache."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, NoReturn, TypedDict

import pyarrow as pa

from snugbatch.core.problems import DataError, Problems, warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, StrPath
from snugbatch.engines.progress import Progress
from snugbatch.storage.buckets import Bucket, is_url
from snugbatch.storage.cache import Cache, Pin
from snugbatch.storage.manifest import MANIFEST, FileEntry, ShardEntry, parse_manifest
from snugbatch.storage.outlines import Outline, index_name, index_to_bytes, outline_files, parse_index, read_outline
from snugbatch.storage.shards import Shard, UnreachableError
from snugbatch.storage.sources import SourcesFile
from snugbatch.storage.store import Store

_TRANSFERS_AT_ONCE = 8


class RemoteOptions(TypedDict, total=False):
    """How a store at a URL is read. They do nothing for a folder, so one script serves for both."""

    cache: StrPath | None
    cache_limit: int | str | None
    storage_options: Mapping[str, Any] | None


class RemoteStore(Store):
    """Opening fetches the manifest and the list of the index's files. All else comes when it is needed."""

    def __init__(self, bucket: Bucket, cache: Cache) -> None:
        self.path, self.cache, self._files = bucket.name, cache, _RemoteFiles(bucket, cache)  # type: ignore[assignment]
        self._bucket = bucket
        self._assets: dict[str, Any] = {}
        self.sources = SourcesFile()
        if (content := bucket.read(MANIFEST)) is None:
            message = f"has no {MANIFEST}; check the URL, or if an upload was cut short, run it again"
            raise DataError.at(self.path, None, message)
        self.manifest = parse_manifest(content, f"{self.path}/{MANIFEST}")
        name, self._outline_files = index_name(self.manifest), {}
        if (index := bucket.read(name)) is not None:
            self._outline_files = parse_index(index, self.manifest, f"{self.path}/{name}")
        else:
            warn(
                f"{self.path} has no index of sizes, so whole shards are fetched to plan; `snugbatch upload` adds one,"
                " and sends no shard again"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._bucket, self.cache, self.manifest.checksum)

    def checked_content(self, entry: FileEntry) -> bytes:
        return self._bucket.read_checked(entry)

    def asset(self, name: str) -> Any:
        if name not in self._assets:  # Each of a stream's windows asks again.
            self._assets[name] = super().asset(name)
        return self._assets[name]

    def room_for(self, shards: Iterable[Shard]) -> int:
        """The bytes of cache that it takes to hold these shards at once."""
        entries = {shard.entry for shard in shards}
        if len(self.manifest.all_shards) > len(self.manifest.shards):  # Any sample may refer to any of the others.
            entries |= set(self.manifest.all_shards) - set(self.manifest.shards)
        return sum(entry.bytes for entry in entries) + max((f.bytes for f in self._outline_files.values()), default=0)

    def find_damage(self) -> Problems:
        """Fetch every file, past the cache, and name each one that is missing or damaged."""
        problems, files = Problems(), [*self.manifest.files, *dict.fromkeys(self._outline_files.values())]

        def check(entry: FileEntry) -> int:
            try:
                self.checked_content(entry)
            except UnreachableError as error:
                problems.error(error.filename, None, str(error.strerror))
            return entry.bytes

        _transfer("checking", check, files)
        return Problems(sorted(problems, key=str))

    def shard(self, entry: ShardEntry) -> Shard:
        return _RemoteShard(self._files, entry, self._outline_files.get(entry.file))  # type: ignore[arg-type]


def store_at(
    path: StrPath | Store,
    *,
    cache: StrPath | None = None,
    cache_limit: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """In a folder, or at a URL."""
    if isinstance(path, Store):
        return path
    return RemoteStore(Bucket(str(path), storage_options), Cache(cache, cache_limit)) if is_url(path) else Store(path)


def check_room(needs: Iterable[tuple[RemoteStore, int]], reason: str) -> None:
    """Stores that share a cache need the sum of their rooms."""
    totals: dict[object, int] = defaultdict(int)
    for store, room in (needs := list(needs)):
        totals[store.cache.folder] += room
    for store, _ in needs:
        store.cache.check_room(totals[store.cache.folder], reason)


@dataclass(frozen=True)
class Uploaded:
    """What an upload did. Files that an earlier one had sent are kept."""

    url: str
    sent_files: int
    kept_files: int
    sent_bytes: int


def upload(store: Store, bucket: Bucket, *, overwrite: bool) -> Uploaded:
    """The manifest goes last, so a store is there whole or not at all. A file's name holds its hash."""
    manifest = store.manifest.to_bytes()
    present = bucket.read(MANIFEST)
    if present is not None and not manifest.startswith(present) and not overwrite:
        message = "holds another store; pass overwrite=True (--overwrite) to replace it, or choose another URL"
        raise DataError.at(bucket.name, None, message)
    there = bucket.sizes()
    missing = [entry for entry in store.manifest.files if there.get(entry.file) != entry.bytes]

    def send(entry: FileEntry) -> int:
        bucket.write(entry.file, bytes(store.checked_content(entry)))
        return entry.bytes

    _transfer("uploading", send, missing)
    listed = []
    for entry, covered, content in outline_files(map(store.shard, store.manifest.all_shards)):
        listed.append((entry, covered))
        if there.get(entry.file) != entry.bytes:
            bucket.write(entry.file, content)
    bucket.write(index_name(store.manifest), index_to_bytes(listed))
    bucket.write(MANIFEST, manifest)
    kept = len(store.manifest.files) - len(missing)
    return Uploaded(bucket.name, len(missing), kept, sum(entry.bytes for entry in missing))


def _transfer(label: str, move: Any, files: list[FileEntry]) -> None:
    with Progress(label, sum(entry.bytes for entry in files)) as progress:
        threads = ThreadPoolExecutor(_TRANSFERS_AT_ONCE, "snugbatch-transfer")
        try:
            for size in threads.map(move, files):
                progress.advance(size)
        finally:
            threads.shutdown(cancel_futures=True)


def _reopen(bucket: Bucket, cache: Cache, checksum: str) -> RemoteStore:
    store = RemoteStore(bucket, cache)
    if store.manifest.checksum != checksum:
        raise DataError.at(store.path, None, "the store was uploaded anew after this dataset was opened; open it again")
    return store


@dataclass(frozen=True)
class _RemoteFiles:
    bucket: Bucket
    cache: Cache

    def content(self, entry: FileEntry) -> pa.Buffer:
        return self.cache.content(entry, self.bucket.read_checked)


class _RemoteShard(Shard):
    """Answers from its outline what it can, and is fetched for the rest."""

    _pin: Pin | None

    def __init__(self, files: _RemoteFiles, entry: ShardEntry, outline_file: FileEntry | None) -> None:
        super().__init__(files.bucket.name, entry, files.content)
        self._files, self._outline_file = files, outline_file

    def fetch_ahead(self) -> None:
        if self._pin is None:
            self._pin = self._files.cache.pin(self.entry)
            _prefetch_queue(os.getpid()).put(weakref.ref(self))

    @property
    def info(self) -> dict[str, Any]:
        return outline.info if (outline := self._outline()) else super().info

    @property
    def names(self) -> list[str]:
        return outline.names if (outline := self._outline()) else super().names

    def has_offsets(self, name: str) -> bool:
        return name in outline.offsets if (outline := self._outline()) else super().has_offsets(name)

    def numbers(self, name: str) -> Array:
        outline = self._outline()
        return outline.numbers[name] if outline and name in outline.numbers else super().numbers(name)

    def lists(self, name: str) -> Ragged:
        outline = self._outline()
        return outline.lists[name] if outline and name in outline.lists else super().lists(name)

    def offsets(self, name: str) -> Array:
        outline = self._outline()
        return outline.offsets[name] if outline and name in outline.offsets else super().offsets(name)

    def _forget(self) -> None:
        super()._forget()
        self._pin = None
        self._outlines: list[Outline] = []

    def _outline(self) -> Outline | None:
        if self._outline_file and not self._outlines:
            with self.reading():
                self._outlines.append(read_outline(self._files.content(self._outline_file), self.entry.digest))
        return self._outlines[0] if self._outlines else None


@lru_cache
def _prefetch_queue(process: int) -> "SimpleQueue[weakref.ref[_RemoteShard]]":
    """Shards to fetch, in order. One that nobody holds any more is passed over, and no exit waits for one."""
    queue: SimpleQueue[weakref.ref[_RemoteShard]] = SimpleQueue()

    def fetch(shard: _RemoteShard | None) -> None:
        with suppress(OSError, DataError):  # Whoever needs the shard tries again, and meets the error.
            if shard is not None:
                shard._outline()
                shard._parsed()

    def serve() -> NoReturn:
        while True:
            fetch(queue.get()())

    for _ in range(_TRANSFERS_AT_ONCE):
        threading.Thread(target=serve, name="snugbatch-fetcher", daemon=True).start()
    return queue
