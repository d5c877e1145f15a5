"""Another tool's file of token ids, read where it lies as if it were a store."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import DataError, Problems
from snugbatch.core.types import Array
from snugbatch.engines.progress import Progress
from snugbatch.storage.format1 import Format1Manifest
from snugbatch.storage.manifest import ShardEntry
from snugbatch.storage.shards import Shard, map_file
from snugbatch.storage.sources import SourcesFile
from snugbatch.storage.store import Store

# Saved states count in these shards, so this must never change.
_DOCUMENTS_A_SHARD = 1 << 13
# The index of a larger file is checked as it is read, so that opening takes no longer for it.
_SHARDS_CHECKED_ON_OPENING = 256
_PROBES, _PROBE_BYTES = 64, 4096


class Documents(ABC):
    """Ids end to end, and where each document starts. A copy opens the same files again."""

    path: Path
    ids: Array
    #: Changes with the content, and with how it is cut.
    digest: str
    max_id: int | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def bounds(self, first: int, stop: int) -> Array:
        """Where in `ids` these documents start, and the last ends: int64, not falling, and within `ids`."""


class InPlaceStore(Store):
    """Its shards are runs of documents. No id is copied."""

    def __init__(self, documents: Documents, info: dict[str, Any], assets: Mapping[str, Any]) -> None:
        self.documents, self.path, self._info, self._assets = documents, documents.path, info, assets
        self.sources, self.problems = SourcesFile(paths={documents.path.name: str(documents.path)}), []
        firsts = range(0, len(documents), _DOCUMENTS_A_SHARD)
        size = documents.ids.nbytes // max(len(firsts), 1)  # on average
        entries = [ShardEntry("", size, min(len(documents) - first, firsts.step), first) for first in firsts]
        self.manifest = Format1Manifest.of_token_file(documents.digest, info, entries)
        for entry in entries[-1:] if len(entries) > _SHARDS_CHECKED_ON_OPENING else entries:
            documents.bounds(entry.line_offset, entry.line_offset + entry.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.documents, self._info, self._assets, self.manifest.checksum)

    def asset(self, name: str) -> Any:
        return self._assets.get(name)

    def find_damage(self) -> Problems:
        """There is no hash to go by, so this reads the whole index, and looks for ids that no model has."""
        problems, documents = Problems(), self.documents
        with Progress("checking", len(documents), "documents") as progress:
            for entry in self.manifest.shards:
                try:
                    bounds = documents.bounds(entry.line_offset, entry.line_offset + entry.rows)
                except DataError as error:
                    problems += error.problems
                    continue
                if (ids := documents.ids[bounds[0] : bounds[-1]]).min(initial=0) < 0:
                    number = entry.line_offset + bounds.searchsorted(bounds[0] + ids.argmin(), "right") - 1
                    message = (
                        f"document {number} has the negative id {ids.min()}; the file is damaged or of another type"
                    )
                    problems.error(documents.path, None, message)
                progress.advance(entry.rows)
        return problems

    @property
    def soundness(self) -> str:
        return "that the index places soundly; these files have no hash, so a changed id would not show"

    def shard(self, entry: ShardEntry) -> Shard:
        return _Run(self.documents, entry)


def mapped_bytes(path: Path) -> Array:
    try:
        return np.frombuffer(map_file(path) if path.stat().st_size else b"", np.uint8)
    except (FileNotFoundError, NotADirectoryError):
        raise DataError.at(path, None, "there is no such file; check the path") from None


def probed(content: Array) -> str:
    """A hash of the size and of evenly spaced stretches, which takes the same time for a file of any size."""
    starts = [max(len(content) - _PROBE_BYTES, 0) * probe // _PROBES for probe in range(_PROBES + 1)]
    return digest_bytes(b"%d" % len(content), *(content[start : start + _PROBE_BYTES] for start in starts))


def _reopen(documents: Documents, info: dict[str, Any], assets: Mapping[str, Any], checksum: str) -> InPlaceStore:
    store = InPlaceStore(documents, info, assets)
    if store.manifest.checksum != checksum:
        raise DataError.at(store.path, None, "has changed since this dataset was opened; open it again")
    return store


class _Run(Shard):
    def __init__(self, documents: Documents, entry: ShardEntry) -> None:
        super().__init__(documents.path, entry, lambda _: None)
        self._documents = documents

    @property
    def info(self) -> dict[str, Any]:
        return {"sources": [[self._documents.path.name, len(self)]]}

    def damaged(self, cause: object) -> DataError:
        return DataError.at(self._documents.path, None, f"cannot be read ({cause})")

    def _parse(self, content: None) -> pa.RecordBatch:
        bounds = self._documents.bounds(self.entry.line_offset, self.entry.line_offset + len(self))
        ids = self._documents.ids[bounds[0] : bounds[-1]]
        unsigned = pa.from_numpy_dtype(np.dtype(f"u{ids.itemsize}"))
        values = pa.Array.from_buffers(unsigned, len(ids), [None, pa.py_buffer(ids)])
        buffers = [None, pa.py_buffer(bounds - bounds[0])]
        column = pa.Array.from_buffers(pa.large_list(unsigned), len(self), buffers, children=[values])
        return pa.record_batch([column], names=["tokens"], metadata={"from": "a token file"})
