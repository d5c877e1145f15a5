"""An opened store."""

import errno
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

import pyarrow as pa

from snugbatch.core.digests import digest_bytes, digest_file
from snugbatch.core.problems import DataError, Problem, Problems, count, renamed
from snugbatch.core.retries import UnreachableError
from snugbatch.core.types import StrPath
from snugbatch.engines.progress import Progress
from snugbatch.storage.manifest import REBUILD, FieldEntry, FileEntry, Manifest, ShardEntry, read_manifest
from snugbatch.storage.shards import Shard, map_file
from snugbatch.storage.sources import SourcesFile, read_sources
from snugbatch.storage.tables import Table

# A quarter of the maps that Linux gives a process by default.
_MOST_MAPPED_ON_OPENING = 16_384


class Store:
    """A store in a folder. Its subclasses are the other places that samples lie in: a bucket, or another tool's files.

    Its files are mapped on opening, so that it stays readable while a build replaces it. Once a process holds many
    maps, those of further stores are mapped when they are read.
    """

    #: A folder or a file; or a URL, without its credentials.
    path: Path | str
    manifest: Manifest

    def __init__(self, path: StrPath, manifest: Manifest | None = None) -> None:
        """A `manifest` stands for that of the folder, which need not have one yet."""
        self.path = Path(path if os.path.exists(path) else os.path.expanduser(path))  # noqa: PTH110, PTH111
        self._absolute_path = self.path.absolute()
        self.manifest, self._files = (manifest, _Files(self.path, manifest.files)) if manifest else _open(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._absolute_path, self.manifest.checksum)

    @cached_property
    def table(self) -> Table:
        return Table(self.manifest.shards_in(self))

    @cached_property
    def fields(self) -> list["StoredField"]:
        return [StoredField(**vars(field), asset=asset, store=self) for field, asset in self.manifest.fields_in(self)]

    def shard(self, entry: ShardEntry) -> Shard:
        """As it is stored, whatever the format's version."""
        return Shard(self.path, entry, self._files.content)

    def checked_content(self, entry: FileEntry) -> Any:
        """A file's bytes, verified by their hash."""
        if digest_bytes(content := self._files.content(entry)) != entry.digest:
            raise DataError(problems=[_wrong_content(Path(self.path), entry)])
        return content

    def carried_image(self, shard: ShardEntry, name: str) -> bytes | None:
        """An image that the shard links to, verified, if it was uploaded with the store."""
        return None

    def asset(self, name: str) -> Any:
        """A JSON value that the build kept beside the shards, such as a tokenizer; `None` if there is none."""
        if name not in self.manifest.assets:
            return None
        return json.loads(bytes(self.checked_content(self.manifest.assets[name])))

    @cached_property
    def sources(self) -> SourcesFile:
        return read_sources(self._absolute_path).seen_from(self.manifest.checksum)

    @cached_property
    def problems(self) -> list[Problem]:
        return renamed((Problem(*fields) for fields in self.asset("problems") or []), self.sources.paths)

    def find_damage(self) -> Problems:
        return find_damage(self._absolute_path)

    @property
    def soundness(self) -> str:
        """What it means that no damage was found, to follow a count of samples."""
        return f"in {count(len(self.manifest.shards), 'shard')}, and every hash matches"


@dataclass(frozen=True)
class StoredField(FieldEntry):
    """A field of an opened store."""

    #: Reads the JSON that the field keeps beside the manifest.
    asset: Callable[[], Any]
    store: Store


class _Files:
    """Those of one store."""

    _open: ClassVar["WeakSet[_Files]"] = WeakSet()

    def __init__(self, folder: Path, entries: Sequence[FileEntry]) -> None:
        self._folder = folder.absolute()
        held = sum(len(files._mapped) for files in list(self._open))
        self._mapped: dict[str, pa.Buffer] = {}
        if held + len(entries) <= _MOST_MAPPED_ON_OPENING:
            self._mapped = {entry.file: _map(folder, entry) for entry in entries}
            self._open.add(self)

    def content(self, entry: FileEntry) -> pa.Buffer:
        if entry.file in self._mapped:
            return self._mapped[entry.file]
        if problem := _wrong_size(self._folder, entry):
            raise DataError("If the store was built anew since it was opened, open it again.", [problem])
        return _map(self._folder, entry)


def find_damage(folder: Path) -> Problems:
    """Check every file against its hash, and name each one that is missing or damaged."""
    problems = Problems()
    files = read_manifest(folder).files
    with Progress("checking", sum(entry.bytes for entry in files)) as progress:
        for entry in files:
            if problem := _wrong_size(folder, entry):
                problems.append(problem)
            elif digest_file(folder / entry.file) != entry.digest:
                problems.append(_wrong_content(folder, entry))
            progress.advance(entry.bytes)
    return problems


def _open(folder: Path) -> tuple[Manifest, _Files]:
    manifest = read_manifest(folder)
    while True:
        problems = [problem for entry in manifest.files if (problem := _wrong_size(folder, entry))]
        try:
            if problems:
                raise DataError(problems=problems)
            return manifest, _Files(folder, manifest.files)
        except (DataError, FileNotFoundError):
            # A build may have replaced the store since the manifest was read.
            earlier, manifest = manifest, read_manifest(folder)
            if manifest == earlier:
                raise


def _map(folder: Path, entry: FileEntry) -> pa.Buffer:
    try:
        return map_file(folder / entry.file)
    except OSError as error:
        if os.strerror(errno.ENOMEM) not in str(error):  # Arrow keeps the text, not the number.
            raise
        message = (
            "the system refuses to map more of its files; raise `sysctl vm.max_map_count` well above their number,"
            " lift any `ulimit -v`, build larger shards, or use a Stream, which maps a few at a time"
        )
        raise UnreachableError(errno.ENOMEM, message, str(folder)) from None


def _reopen(path: Path, checksum: str) -> Store:
    store = Store(path)
    if store.manifest.checksum != checksum:
        raise DataError.at(path, None, "the store was built anew after this dataset was opened; open it again")
    return store


def _wrong_size(folder: Path, entry: FileEntry) -> Problem | None:
    path = folder / entry.file
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return Problem(str(path), None, f"this file of the store is missing; copy it again, or {REBUILD}")
    if size == entry.bytes:
        return None
    return Problem(str(path), None, f"is damaged: its size is {size:,} bytes, not {entry.bytes:,}; {REBUILD}")


def _wrong_content(folder: Path, entry: FileEntry) -> Problem:
    return Problem(str(folder / entry.file), None, f"is damaged: its content does not match its hash; {REBUILD}")
