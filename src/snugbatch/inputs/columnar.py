"""Parquet and Arrow files, cut into chunks by rows."""

import shutil
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from snugbatch.core import limits
from snugbatch.core.digests import Hasher
from snugbatch.core.problems import count
from snugbatch.core.remote_files import RemoteFile
from snugbatch.core.types import StrPath
from snugbatch.inputs.arrow_rows import NO_ROWS, ArrowChunk, block_of_rows, cut_tables, sized_as_shares
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.compression import CHUNK_BYTES, ByteStream, UnreadableError, open_input
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.text import too_long

# Rows can only be decoded from the start of their row group. If one spans more chunks than this, workers would mostly
# repeat each other's decoding, so the file is decoded once instead and its chunks carry their rows.
_MOST_CHUNKS_IN_A_ROW_GROUP = 4
_BATCH_BYTES = 2 << 20
_SAMPLED_ROWS = 8
_WRONG_COUNT = "its footer counts the rows wrongly"


@dataclass(frozen=True, eq=False)
class _ParquetChunk(Chunk):
    """`rows` rows of the row groups `groups`, after the first `skip`."""

    path: StrPath
    groups: range
    skip: int
    rows: int
    batch_rows: int

    def digest(self) -> str:
        state = Hasher()
        state.update(f"parquet {self.skip} {self.rows}".encode())
        with open_input(self.path) as raw, _open_parquet(self.path) as parquet:
            state.update(parquet.schema_arrow.remove_metadata().serialize())
            for group in map(parquet.metadata.row_group, self.groups):
                for column in map(group.column, range(group.num_columns)):
                    raw.seek(max(column.dictionary_page_offset or column.data_page_offset, 0))
                    left = column.total_compressed_size
                    while left > 0 and (piece := raw.read(min(left, CHUNK_BYTES))):
                        state.update(piece)
                        left -= len(piece)
        return state.hexdigest()

    def read(self) -> Block:
        batches, start, fault = [], -self.skip, None
        try:
            with _damage_reported("Parquet"), _open_parquet(self.path) as parquet:
                for batch in parquet.iter_batches(self.batch_rows, row_groups=self.groups, use_threads=False):
                    if start + len(batch) > 0:
                        batches.append(batch[max(-start, 0) : self.rows - start])
                    start += len(batch)
                    if start >= self.rows:
                        break
                else:
                    raise pa.ArrowInvalid(_WRONG_COUNT)
        except UnreadableError as error:
            fault = f"{count(self.rows - max(start, 0), 'row')} from here on cannot be read: {error}"
        return block_of_rows(self.file, pa.Table.from_batches(batches) if batches else NO_ROWS, self.rows, fault)


class ArrowFileSource(Source):
    """An Arrow file or stream, such as Hugging Face's `save_to_disk` writes."""

    portable = True

    def __init__(self, file: InputFile, reading: Reading, stream: ByteStream) -> None:
        super().__init__(file, reading)
        self._stream = stream

    def chunks(self) -> Iterator[Chunk]:
        try:
            with _decompressed(self._stream) as path:
                rows, batches = self._batches(path)
                yield from sized_as_shares(cut_tables(self.file, batches, self.reading), rows, self.size or 0)
        except UnreadableError as error:
            yield replace(ArrowChunk.of(self.file, NO_ROWS, str(error)), size=self.size or 0)

    def _batches(self, path: StrPath) -> tuple[int, Iterator[pa.RecordBatch]]:
        """The number of rows, and the rows."""
        return sum(map(len, _arrow_batches(path))), _arrow_batches(path)


class ParquetSource(ArrowFileSource):
    """Read in place if its row groups allow, and otherwise streamed as an Arrow file is."""

    def __init__(self, file: InputFile, reading: Reading, stream: ByteStream) -> None:
        super().__init__(file, reading, stream)
        self._layout = _Layout([], [])
        if not stream.compression:
            with suppress(UnreadableError):  # It comes up again, as the problem of the file's only chunk.
                self._layout = _Layout.of(stream.path)
        most = _MOST_CHUNKS_IN_A_ROW_GROUP * reading.shard_bytes
        self.sequential = self.portable = not self._layout.rows or max(self._layout.group_bytes) > most

    def chunks(self) -> Iterator[Chunk]:
        return super().chunks() if self.sequential else self._in_place(self._layout)

    def _in_place(self, layout: "_Layout") -> Iterator[Chunk]:
        firsts, size, total = [0, *accumulate(layout.group_rows)], self.size or 0, layout.rows
        batch_rows = layout.batch_rows
        for start, stop in pairwise(layout.cuts(self.reading)):
            groups = range(bisect_right(firsts, start) - 1, bisect_left(firsts, stop))
            share = size * stop // total - size * start // total
            skip = start - firsts[groups.start]
            yield _ParquetChunk(self.file, share, self._stream.path, groups, skip, stop - start, batch_rows)

    def _batches(self, path: StrPath) -> tuple[int, Iterator[pa.RecordBatch]]:
        layout = _Layout.of(path)
        return layout.rows, _parquet_batches(path, layout.batch_rows)


@dataclass(frozen=True)
class _Layout:
    """A Parquet file's row groups, with an estimate of the memory that each takes once decoded."""

    group_rows: list[int]
    group_bytes: list[int]

    @classmethod
    def of(cls, path: StrPath) -> "_Layout":
        with _damage_reported("Parquet"), _open_parquet(path) as parquet:
            groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            if sum(max(group.num_rows, 0) for group in groups) != parquet.metadata.num_rows:
                raise pa.ArrowInvalid(_WRONG_COUNT)
            if any(_decoded_bytes(group) > max(group.num_rows, 1) * limits.MAX_RECORD_BYTES for group in groups):
                raise UnreadableError(too_long("file has a row that"))
            # The footer counts a repeated string once, so the first rows are measured too.
            sample = next(parquet.iter_batches(_SAMPLED_ROWS, use_threads=False), None) if groups else None
            row_bytes = sample.nbytes // len(sample) if sample else 0
            sizes = [max(_decoded_bytes(group), group.num_rows * row_bytes, 1) for group in groups]
            return cls([max(group.num_rows, 0) for group in groups], sizes)

    @property
    def rows(self) -> int:
        return sum(self.group_rows)

    @property
    def batch_rows(self) -> int:
        return min(max(_BATCH_BYTES * self.rows // max(sum(self.group_bytes), 1), 1), 1 << 16)

    def cuts(self, reading: Reading) -> list[int]:
        """Row numbers from 0 to `rows`. Small row groups are joined, and large ones shared out evenly."""
        cuts, first, held = {0, self.rows}, 0, 0
        for rows, size in zip(self.group_rows, self.group_bytes, strict=True):
            if held + size > reading.shard_bytes:
                pieces = -(-size // reading.shard_bytes)
                cuts.update((first + rows * i // pieces) // reading.group * reading.group for i in range(pieces))
                held = 0
            first, held = first + rows, held + size
        return sorted(cuts)


def _decoded_bytes(group: pq.RowGroupMetaData) -> int:
    columns = map(group.column, range(group.num_columns))
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)


@contextmanager
def _open_parquet(path: StrPath) -> Iterator[pq.ParquetFile]:
    with open_input(path) as file:
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def _parquet_batches(path: StrPath, batch_rows: int) -> Iterator[pa.RecordBatch]:
    with _damage_reported("Parquet"), _open_parquet(path) as parquet:
        for group in range(parquet.num_row_groups):
            missing = parquet.metadata.row_group(group).num_rows
            for batch in parquet.iter_batches(batch_rows, row_groups=[group], use_threads=False):
                missing -= len(batch)
                yield batch
            if missing:
                raise pa.ArrowInvalid(_WRONG_COUNT)


def _open_arrow(path: StrPath) -> pa.NativeFile:
    return pa.PythonFile(open_input(path), "r") if isinstance(path, RemoteFile) else pa.memory_map(str(path))


def _arrow_batches(path: StrPath) -> Iterator[pa.RecordBatch]:
    with _damage_reported("Arrow"), _open_arrow(path) as mapped:
        is_file_format = mapped.read(6) == b"ARROW1"
        mapped.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(mapped)
        for batch in batches:
            batch.validate(full=True)  # Offsets come straight from the file, and kernels will trust them.
            yield batch.rename_columns(batch.schema.names)  # Names are not decoded until they are asked for.


@contextmanager
def _damage_reported(format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise UnreadableError(
            f"the {format_name} file is cut off or damaged ({reason}); download or write it again"
        ) from error


@contextmanager
def _decompressed(stream: ByteStream) -> Iterator[StrPath]:
    """These formats are read from their end, which a compressed stream cannot do."""
    if not stream.compression:
        yield stream.path
        return
    with tempfile.TemporaryDirectory(prefix="snugbatch-") as folder:
        room = shutil.disk_usage(folder).free // 2
        with (path := Path(folder, "table")).open("wb") as file:
            for piece in stream.pieces():
                if file.write(piece) and file.tell() > room:
                    raise UnreadableError("decompressed, this file outgrows the temporary folder; decompress it first")
        yield path
