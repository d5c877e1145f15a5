"""Putting a store into object storage, with its index and the images that it links to."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from snugbatch.core.problems import DataError
from snugbatch.engines.progress import Progress
from snugbatch.storage.buckets import Bucket, in_threads
from snugbatch.storage.index import Linked, index_files, index_name, index_to_bytes
from snugbatch.storage.manifest import MANIFEST, FileEntry
from snugbatch.storage.store import Store

# Files are written in rounds, each of which ends once it has so many files or bytes.
_FILES_A_ROUND, _BYTES_A_ROUND = 100, 1 << 30

#: A file, with its content unless the store has that.
_File = tuple[FileEntry, bytes | None]


@dataclass(frozen=True)
class Uploaded:
    """What an upload did. Files that an earlier one had sent are kept."""

    url: str
    sent_files: int
    kept_files: int
    sent_bytes: int


def upload(store: Store, linked: Callable[[range], Linked], bucket: Bucket, *, overwrite: bool) -> Uploaded:
    """The manifest goes last, so a store is there whole or not at all. `linked` gives the images of some samples.

    A file's name holds its hash, so one of the right name and size is kept. With `overwrite` it is verified first.
    """
    manifest, there = store.manifest.to_bytes(), bucket.sizes()
    if not overwrite and bucket.read_json(MANIFEST) not in (None, manifest):
        message = "holds another store; pass overwrite=True (--overwrite) to replace it, or choose another URL"
        raise DataError.at(bucket.name, None, message)

    def files() -> Iterator[_File]:
        yield from ((entry, None) for entry in store.manifest.files)
        for listing, content in index_files(store, linked):
            listed.append(listing)
            yield FileEntry(listing["file"], listing["bytes"]), content

    def lacking(file: _File) -> dict[str, Any]:
        entry, content = file
        if there.get(entry.file) == entry.bytes and (not overwrite or bucket.holds(entry)):
            return {}
        return {entry.file: content or store.checked_content(entry)}

    listed: list[dict[str, Any]] = []
    sent: list[int] = []
    with Progress("uploading", sum(entry.bytes for entry in store.manifest.files)) as progress:
        for some in _rounds(files()):
            bucket.write(contents := ChainMap(*in_threads(lacking, some)))
            sent += map(len, contents.values())
            progress.advance(sum(entry.bytes for entry, _ in some))
    bucket.write({index_name(store.manifest): index_to_bytes(listed)})
    bucket.write({MANIFEST: manifest})
    return Uploaded(bucket.name, len(sent), len(store.manifest.files) + len(listed) - len(sent), sum(sent))


def _rounds(files: Iterable[_File]) -> Iterator[list[_File]]:
    some: list[_File] = []
    for file in files:
        some.append(file)
        if len(some) == _FILES_A_ROUND or sum(entry.bytes for entry, _ in some) >= _BYTES_A_ROUND:
            yield some
            some = []
    yield some
