"""A store in object storage, read through the machine's cache."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, NoReturn, TypedDict
from zipfile import ZipFile

import pyarrow as pa

from snugbatch.core.credentials import is_url
from snugbatch.core.problems import DataError, Problems, warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.retries import UnreachableError
from snugbatch.core.types import Array, StrPath
from snugbatch.engines.progress import Progress
from snugbatch.storage.buckets import TRANSFERS_AT_ONCE, Bucket, in_threads
from snugbatch.storage.cache import Cache, Pin
from snugbatch.storage.index import Index, Outline, index_name, parse_index, read_outline
from snugbatch.storage.manifest import MANIFEST, FileEntry, ShardEntry, parse_manifest
from snugbatch.storage.shards import HASHES, Shard
from snugbatch.storage.sources import SourcesFile
from snugbatch.storage.store import Store


class RemoteOptions(TypedDict, total=False):
    """How a store at a URL is read. They do nothing for a folder, so one script serves for both."""

    cache: StrPath | None
    cache_limit: int | str | None
    storage_options: Mapping[str, Any] | None


class RemoteStore(Store):
    """Opening fetches the manifest and the list of the index's files. All else comes when it is needed."""

    def __init__(self, bucket: Bucket, cache: Cache) -> None:
        self.path, self.cache, self._bucket = bucket.name, cache, bucket
        self._assets: dict[str, Any] = {}
        self.sources = SourcesFile()
        if (content := bucket.read_json(MANIFEST)) is None:
            message = f"has no {MANIFEST}; check the URL, or if an upload was cut short, run it again"
            raise DataError.at(self.path, None, message)
        self.manifest = parse_manifest(content, f"{self.path}/{MANIFEST}")
        name, index = index_name(self.manifest), Index()
        if (content := bucket.read_json(name)) is not None:
            index = parse_index(content, self.manifest, f"{self.path}/{name}")
        else:
            warn(
                f"{self.path} has no index of sizes, so whole shards are fetched to plan; `snugbatch upload` adds one,"
                " and sends no shard again"
            )
        self._remote = _RemoteFiles(bucket, cache, index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._bucket, self.cache, self.manifest.checksum)

    def checked_content(self, entry: FileEntry) -> bytes:
        return self._bucket.read_checked(entry)

    def carried_image(self, shard: ShardEntry, name: str) -> bytes | None:
        if not (packs := self._remote.index.packs.get(shard.file)):
            return None
        content = self._remote.content(packs[max(first for first in packs if first <= name)])
        return ZipFile(pa.BufferReader(content)).read(name)

    def asset(self, name: str) -> Any:
        if name not in self._assets:  # Each of a stream's windows asks again.
            self._assets[name] = super().asset(name)
        return self._assets[name]

    def room_for(self, shards: Iterable[Shard]) -> int:
        """The bytes of cache that it takes to hold these shards at once, with their images."""
        entries, index = {shard.entry for shard in shards}, self._remote.index
        if len(self.manifest.all_shards) > len(self.manifest.shards):  # Any sample may refer to any of the others.
            entries |= set(self.manifest.all_shards) - set(self.manifest.shards)
        packs = {pack for entry in entries for pack in index.packs.get(entry.file, {}).values()}
        return sum(file.bytes for file in entries | packs) + max((one.bytes for one in index.sizes.values()), default=0)

    def find_damage(self) -> Problems:
        """Fetch every file, past the cache, and name each one that is missing or damaged."""
        problems, index = Problems(), self._remote.index
        packs = (pack for packs in index.packs.values() for pack in packs.values())
        files = {*self.manifest.files, *index.sizes.values(), *index.hashes.values(), *packs}

        def check(entry: FileEntry) -> None:
            try:
                self.checked_content(entry)
            except UnreachableError as error:
                problems.error(error.filename, None, str(error.strerror))
            progress.advance(entry.bytes)

        with Progress("checking", sum(entry.bytes for entry in files)) as progress:
            in_threads(check, files)
        return Problems(sorted(problems, key=str))

    def shard(self, entry: ShardEntry) -> Shard:
        return _RemoteShard(self._remote, entry)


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


def _reopen(bucket: Bucket, cache: Cache, checksum: str) -> RemoteStore:
    store = RemoteStore(bucket, cache)
    if store.manifest.checksum != checksum:
        raise DataError.at(store.path, None, "the store was uploaded anew after this dataset was opened; open it again")
    return store


@dataclass(frozen=True)
class _RemoteFiles:
    bucket: Bucket
    cache: Cache
    index: Index

    def content(self, entry: FileEntry) -> pa.Buffer:
        return self.cache.content(entry, self.bucket.read_checked)


class _RemoteShard(Shard):
    """Answers from the index what it can, and is fetched for the rest."""

    _pin: Pin | None

    def __init__(self, files: _RemoteFiles, entry: ShardEntry) -> None:
        super().__init__(files.bucket.name, entry, files.content)
        self._files, self._outline_file = files, files.index.sizes.get(entry.file)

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
        if name in HASHES and (file := self._files.index.hashes.get(self.entry.file)):
            with self.reading():
                return read_outline(self._files.content(file), self.entry.digest).numbers[name]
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

    for _ in range(TRANSFERS_AT_ONCE):
        threading.Thread(target=serve, name="snugbatch-fetcher", daemon=True).start()
    return queue
