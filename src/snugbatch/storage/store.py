"""An opened store."""

import errno
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from snugbatch.core.digests import digest_bytes, digest_file
from snugbatch.core.problems import DataError, Problem, Problems
from snugbatch.core.types import StrPath
from snugbatch.engines.progress import Progress
from snugbatch.storage.manifest import REBUILD, FileEntry, Manifest, read_manifest
from snugbatch.storage.shards import Shard, map_file
from snugbatch.storage.sources import Sources, read_sources
from snugbatch.storage.tables import Table


class Store:
    """Every file is mapped on opening, so the store stays readable while a build replaces it."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self._absolute_path = self.path.absolute()
        self.manifest, self._contents = _open(self.path)
        self._tables: dict[str, Table] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._absolute_path, self.manifest.fingerprint)

    def table(self, name: str = "samples") -> Table:
        if name not in self._tables:
            entries = [entry for entry in self.manifest.shards if entry.table == name]
            self._tables[name] = Table([Shard(self.path, entry, self._contents[entry.file]) for entry in entries])
        return self._tables[name]

    def asset(self, name: str) -> Any:
        """A JSON value that the build kept beside the shards, such as a tokenizer; `None` if there is none."""
        if name not in self.manifest.assets:
            return None
        entry = self.manifest.assets[name]
        content = self._contents[entry.file].to_pybytes()
        if digest_bytes(content) != entry.digest:
            raise DataError(problems=[_wrong_content(self.path, entry)])
        return json.loads(content)

    @cached_property
    def sources(self) -> Sources:
        return read_sources(self._absolute_path).seen_from(self.manifest.fingerprint)

    @property
    def inputs(self) -> dict[str, str]:
        """The content hash of each input, by name."""
        return self.asset("inputs") or self.manifest.inputs

    @cached_property
    def problems(self) -> list[Problem]:
        return with_paths((Problem(*fields) for fields in self.asset("problems") or []), self.sources.paths)


def with_paths(problems: Iterable[Problem], paths: Mapping[str, str]) -> list[Problem]:
    """The same problems with their files renamed. A store holds input names, and people are shown paths."""
    return [replace(problem, file=paths.get(problem.file, problem.file)) for problem in problems]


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


def _open(folder: Path) -> tuple[Manifest, dict[str, pa.Buffer]]:
    manifest = read_manifest(folder)
    while True:
        problems = [problem for entry in manifest.files if (problem := _wrong_size(folder, entry))]
        try:
            if problems:
                raise DataError(problems=problems)
            return manifest, _map_all(folder, manifest.files)
        except (DataError, FileNotFoundError):
            # A build may have replaced the store since the manifest was read.
            earlier, manifest = manifest, read_manifest(folder)
            if manifest == earlier:
                raise


def _map_all(folder: Path, files: Sequence[FileEntry]) -> dict[str, pa.Buffer]:
    contents = {}
    try:
        for entry in files:
            contents[entry.file] = map_file(folder / entry.file)
    except OSError as error:
        contents.clear()  # Until the maps are given back, nothing else can get memory.
        if os.strerror(errno.ENOMEM) not in str(error):  # Arrow keeps the text, not the number.
            raise
        message = (
            f"the system refuses to map its {len(files):,} files; raise `sysctl vm.max_map_count` well above that,"
            " lift any `ulimit -v`, or build larger shards"
        )
        raise OSError(errno.ENOMEM, message, str(folder)) from error
    return contents


def _reopen(path: Path, fingerprint: str) -> Store:
    store = Store(path)
    if store.manifest.fingerprint != fingerprint:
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
