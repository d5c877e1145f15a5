"""One shard: an uncompressed Arrow IPC file with a single record batch, read through a memory map."""

import copy
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import pyarrow as pa

from snugbatch.core.columns import Column, row_offsets, to_arrow, to_numpy, to_ragged
from snugbatch.core.digests import Hasher
from snugbatch.core.files import unfinished_file
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged
from snugbatch.core.retries import UnreachableError
from snugbatch.core.types import Array
from snugbatch.storage.manifest import REBUILD, ShardEntry

#: The columns that every sample has: a hash of what is stored of it, and one of what a held-out sample must not share.
HASHES = KEY, SUBJECT = "key", "subject"
#: The parts of a field of ids that `share` is planned from. Both hold a short list for each sample.
PREFIX_PARTS = ("prefix_hashes", "prefix_depths")
#: How often each sample comes in an epoch, in a shard where that is not once for all.
REPEATS = "repeats"

_RECEIPT, _OUTLINE, _LATE = b"snugbatch", b"snugbatch outline", b"snugbatch text "


def write_shard(
    folder: Path, origin: str, columns: Mapping[str, Column], receipt: Mapping[str, Any], digest: str | None = None
) -> Path:
    """Write and sync a shard, and name it by its `origin` and its content. Doing so twice at once does no harm.

    A shard that is for no store may bring a `digest` of its own, which saves hashing the file.
    """
    batch = pa.record_batch(list(map(_as_written, columns.values())), names=list(columns))
    metadata = {_RECEIPT: json.dumps(receipt, allow_nan=False).encode()}
    metadata[_OUTLINE] = _outline(batch, metadata[_RECEIPT])
    for name, column in zip(columns, batch.columns, strict=True):
        if name in HASHES or name.endswith(PREFIX_PARTS) or column.type == pa.large_string():
            metadata[_LATE + name.encode()] = _late_checksum(column)
    batch = batch.replace_schema_metadata(metadata)
    with unfinished_file(folder) as unfinished:
        sink = _HashingSink(unfinished.file)
        with pa.ipc.new_file(unfinished.file if digest else sink, batch.schema) as writer:
            writer.write_batch(batch)
        return unfinished.finish(f"{origin}-{digest or sink.hash.hexdigest()}.arrow")


def _as_written(column: Column) -> pa.Array:
    """Arrow writes a slice's offsets from 0, and the checksums must be of what it writes."""
    array = to_arrow(column)
    return pa.concat_arrays([array]) if _has_offsets(array) and row_offsets(array)[0] else array


def _outline(batch: pa.RecordBatch, receipt: bytes) -> bytes:
    """Checksum the receipt, the types, the offsets and the numbers that are no hashes.

    That is cheap enough to verify on every opening, so no plan is made from a damaged size.
    """
    checksum = zlib.crc32(receipt)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        form = column.type.value_type if pa.types.is_large_list(column.type) else column.type
        checksum = zlib.crc32(f"{name}:{form}".encode(), checksum)
        if name not in HASHES:
            checksum = zlib.crc32((row_offsets(column) if _has_offsets(column) else to_numpy(column)).data, checksum)
    return b"%08x" % checksum


def _late_checksum(column: pa.Array) -> bytes:
    """Checksum a column of text or of hashes. It is verified when that column is first read."""
    return b"%08x" % zlib.crc32((to_ragged(column).values if _has_offsets(column) else to_numpy(column)).data)


class _HashingSink:
    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash = file, Hasher()

    def write(self, content: Any) -> None:
        self.hash.update(content)
        self._file.write(content)


def map_file(path: Path) -> pa.Buffer:
    """The file's bytes. They outlast its deletion, and hold no file descriptor."""
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def read_receipt(content: pa.Buffer) -> dict[str, Any]:
    receipt: dict[str, Any] = json.loads(pa.ipc.open_file(content).schema.metadata[_RECEIPT])
    return receipt


class Shard:
    """Mapped, parsed and validated on first use. Whatever is wrong with the file is a `DataError` that names it."""

    _info: dict[str, Any] | None

    def __init__(self, folder: Path | str, entry: ShardEntry, content: Callable[[ShardEntry], pa.Buffer]) -> None:
        self.entry = entry
        self._folder, self._content = folder, content
        self._forget()

    def __len__(self) -> int:
        return self.entry.rows

    def unopened(self) -> Self:
        """Another handle on the same file. What it maps is let go with it."""
        other = copy.copy(self)
        other._forget()
        return other

    def fetch_ahead(self) -> None:
        """Start bringing the file to this machine, if it is not here."""

    @property
    def info(self) -> dict[str, Any]:
        """What the build noted of it: the "sources" of its rows, and the "links" that its records name."""
        if self._info is None:
            with self.reading():
                self._info = dict(json.loads(self._parsed().schema.metadata[_RECEIPT])["info"])
        return self._info

    def runs(self, note: str) -> tuple[list[str], list[int]]:
        """A note that names runs of rows, such as by their input: the names, and how many rows each run has."""
        with self.reading():
            names, lengths = [str(name) for name, _ in self.info[note]], [int(rows) for _, rows in self.info[note]]
            if sum(lengths) != len(self) or min(lengths, default=0) < 0:
                raise ValueError(f"its {note} do not add up to its rows")
        return names, lengths

    @property
    def names(self) -> list[str]:
        """Of its columns."""
        names: list[str] = self._parsed().schema.names
        return names

    def has(self, name: str) -> bool:
        return name in self.names

    def has_offsets(self, name: str) -> bool:
        """Whether a column holds lists, `str` or `bytes`, and not numbers."""
        return _has_offsets(self.column(name))

    def column(self, name: str) -> pa.Array:
        with self.reading():
            return self._parsed().column(name)

    def numbers(self, name: str) -> Array:
        """A column of numbers, as a read-only view. Booleans are copied."""
        with self.reading():
            return to_numpy(self._verified(name))

    def lists(self, name: str) -> Ragged:
        """A column of lists, `str` or `bytes`, as read-only views of numbers or of bytes. Booleans are copied."""
        if name not in self._lists:
            with self.reading():
                self.offsets(name)
                self._lists[name] = to_ragged(self._verified(name))
        return self._lists[name]

    def offsets(self, name: str) -> Array:
        """Where each row of a column of lists starts. No value is touched."""
        if name not in self._offsets:
            with self.reading():
                column = self.column(name)
                if not _has_offsets(column):
                    raise ValueError(f"column {name} holds {column.type}")
                self._offsets[name] = row_offsets(column)
        return self._offsets[name]

    def damaged(self, cause: object) -> DataError:
        return DataError.at(f"{self._folder}/{self.entry.file}", None, f"this shard is damaged ({cause}); {REBUILD}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blames the file for what goes wrong in the block."""
        try:
            yield
        except (DataError, UnreachableError):
            raise
        except (pa.ArrowException, OSError, ValueError, TypeError, LookupError) as error:
            raise self.damaged(error) from error

    def _verified(self, name: str) -> pa.Array:
        column, expected = self.column(name), self._parsed().schema.metadata.get(_LATE + name.encode())
        if expected is not None and name not in self._verified_names:
            if expected != _late_checksum(column):
                raise ValueError(f"column {name} does not match its checksum")
            self._verified_names.add(name)
        return column

    def _forget(self) -> None:
        # Not `None` or a batch: of two threads that parse at once, the first must win, as kernels hold its addresses.
        self._batches: list[pa.RecordBatch] = []
        self._info = None
        self._verified_names: set[str] = set()
        self._lists: dict[str, Ragged] = {}
        self._offsets: dict[str, Array] = {}

    def _parsed(self) -> pa.RecordBatch:
        if not self._batches:
            with self.reading():
                self._batches.append(self._parse(self._content(self.entry)))
        return self._batches[0]

    def _parse(self, content: pa.Buffer) -> pa.RecordBatch:
        # On this thread: Arrow's pool of threads would not survive a fork.
        batch = pa.ipc.open_file(content, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)
        batch.validate()  # A full validation would read every text.
        if batch.schema.metadata[_OUTLINE] != _outline(batch, batch.schema.metadata[_RECEIPT]):
            raise ValueError("its sizes do not match their checksum")
        if batch.num_rows != self.entry.rows:
            raise ValueError(f"it has {batch.num_rows:,} rows, not {self.entry.rows:,}")
        return batch


def repeats_in(shard: Shard) -> Any:
    return shard.numbers(REPEATS) if shard.has(REPEATS) else 1


def _has_offsets(column: pa.Array) -> bool:
    return bool(pa.types.is_large_list(column.type) or column.type in (pa.large_string(), pa.large_binary()))
