"""One shard: an uncompressed Arrow IPC file with a single record batch, read through a memory map."""

import copy
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa

from snugbatch.core.digests import Hasher
from snugbatch.core.files import unfinished_file
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.storage.manifest import REBUILD, ShardEntry

_RECEIPT, _OUTLINE, _TEXT = b"snugbatch", b"snugbatch outline", b"snugbatch text "


class UnreachableError(OSError):
    """A file could not be fetched or mapped, which is no fault of its content."""


def write_shard(
    folder: Path,
    key: str,
    columns: Mapping[str, Any],
    receipt: Mapping[str, Any],
    unremarked: Mapping[str, Any] | None = None,
) -> Path:
    """Write and sync a shard, and name it by `key` and its content. Doing so twice at once does no harm.

    A column is a NumPy array, a `Ragged`, an Arrow array, or a list of `str` or of `bytes`. If the receipt differs from
    the `unremarked` one, it also gets the name and size that the shard would have with that.
    """
    batch = pa.record_batch([_to_arrow(column) for column in columns.values()], names=list(columns))
    if unremarked is not None and unremarked != receipt:
        receipt = {**receipt, "unremarked": _write(None, key, batch, unremarked)}
    with unfinished_file(folder) as unfinished:
        name, _ = _write(unfinished.file, key, batch, receipt)
        return unfinished.finish(name)


def _write(file: BinaryIO | None, key: str, batch: pa.RecordBatch, receipt: Mapping[str, Any]) -> tuple[str, int]:
    """Gives the shard's name and size."""
    batch = batch.replace_schema_metadata({_RECEIPT: json.dumps(receipt, sort_keys=True, allow_nan=False)})
    texts = {_TEXT + name.encode(): _text_checksum(batch[name]) for name in batch.schema.names if _is_text(batch[name])}
    batch = batch.replace_schema_metadata({**batch.schema.metadata, _OUTLINE: _outline(batch), **texts})
    sink = _HashingSink(file)
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return f"{key}-{sink.hash.hexdigest()}.arrow", sink.size


def _to_arrow(column: Any) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(_to_arrow(column.offsets), _to_arrow(column.values))
    if isinstance(column, np.ndarray):
        # Not `pa.array`, which imports pandas if it is installed.
        data = np.packbits(column, bitorder="little") if column.dtype == bool else np.ascontiguousarray(column)
        return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(data)])
    binary = bool(column) and isinstance(column[0], bytes)
    items = column if binary else [text.encode() for text in column]
    offsets = np.cumsum([0, *map(len, items)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(items))]
    return pa.Array.from_buffers(pa.large_binary() if binary else pa.large_string(), len(items), buffers)


def _outline(batch: pa.RecordBatch) -> bytes:
    """A checksum of all but the values within lists and texts: the receipt, the types, the numbers, the offsets.

    It is cheap enough to verify on every opening, so no plan is made from a damaged size, and no damaged link followed.
    """
    checksum = zlib.crc32(batch.schema.metadata[_RECEIPT])
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        form = column.type.value_type if pa.types.is_large_list(column.type) else column.type
        checksum = zlib.crc32(f"{name}:{form}".encode(), checksum)
        checksum = zlib.crc32((_offsets(column) if _has_offsets(column) else _to_numpy(column)).data, checksum)
    return b"%08x" % checksum


def _text_checksum(column: pa.Array) -> bytes:
    """Verified when the column is first read: a damaged path or label would otherwise be blamed on the input."""
    return b"%08x" % zlib.crc32(_view(column.buffers()[2], np.uint8)[: _offsets(column)[-1]].data)


class _HashingSink:
    closed = False

    def __init__(self, file: BinaryIO | None) -> None:
        self._file = file
        self.hash, self.size = Hasher(), 0

    def write(self, content: Any) -> None:
        self.hash.update(content)
        self.size += len(content)
        if self._file is not None:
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
        """What the job that made this shard noted of it."""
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
            return _to_numpy(self.column(name))

    def lists(self, name: str) -> Ragged:
        """A column of lists, `str` or `bytes`, as read-only views of numbers or of bytes. Booleans are copied."""
        if name not in self._lists:
            with self.reading():
                column = self.column(name)
                if pa.types.is_large_list(column.type):
                    values = _to_numpy(column.values)
                else:
                    values = _view(column.buffers()[2], np.uint8)
                expected = self._parsed().schema.metadata.get(_TEXT + name.encode())
                if expected is not None and expected != _text_checksum(column):
                    raise ValueError(f"column {name} does not match its checksum")
                self._lists[name] = Ragged(values, self.offsets(name))
        return self._lists[name]

    def offsets(self, name: str) -> Array:
        """Where each row of a column of lists starts. No value is touched."""
        if name not in self._offsets:
            with self.reading():
                column = self.column(name)
                if not _has_offsets(column):
                    raise ValueError(f"column {name} holds {column.type}")
                self._offsets[name] = _offsets(column)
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

    def _forget(self) -> None:
        # Not `None` or a batch: of two threads that parse at once, the first must win, as kernels hold its addresses.
        self._batches: list[pa.RecordBatch] = []
        self._info = None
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
        if batch.schema.metadata[_OUTLINE] != _outline(batch):
            raise ValueError("its sizes do not match their checksum")
        if batch.num_rows != self.entry.rows:
            raise ValueError(f"it has {batch.num_rows:,} rows, not {self.entry.rows:,}")
        return batch


def _is_text(column: pa.Array) -> bool:
    return bool(column.type == pa.large_string())


def _has_offsets(column: pa.Array) -> bool:
    return bool(pa.types.is_large_list(column.type) or column.type in (pa.large_string(), pa.large_binary()))


def _offsets(column: pa.Array) -> Array:
    return _view(column.buffers()[1], np.int64)[: len(column) + 1] if len(column) else np.zeros(1, np.int64)


def _to_numpy(array: pa.Array) -> Array:
    if pa.types.is_boolean(array.type):
        return np.unpackbits(_view(array.buffers()[1], np.uint8), count=len(array), bitorder="little").view(bool)
    if pa.types.is_integer(array.type):
        kind = "u" if pa.types.is_unsigned_integer(array.type) else "i"
    elif pa.types.is_floating(array.type):
        kind = "f"
    else:
        raise ValueError(f"a column holds {array.type}, not numbers")
    return _view(array.buffers()[1], f"<{kind}{array.type.bit_width // 8}")[: len(array)]


def _view(buffer: pa.Buffer | None, dtype: Any) -> Array:
    content = b"" if buffer is None else buffer
    return np.frombuffer(content, dtype, len(content) // np.dtype(dtype).itemsize)
