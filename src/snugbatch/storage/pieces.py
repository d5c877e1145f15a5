"""Copying pieces of many rows out of many shards in one compiled call."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from snugbatch.core.intrinsics import address_of, array_at, prefetch
from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.storage.paging import Pager
from snugbatch.storage.shards import Shard

# A kernel cannot take thousands of arrays cheaply, so it gets a table of where they are: one row a shard.
_OFFSETS, _VALUES, _COUNT, _BITS = range(4)
_WIDTHS = {pa.bool_(): 1, pa.uint8(): 8, pa.uint16(): 16, pa.uint32(): 32, pa.uint64(): 64}
_PIECES_AHEAD, _HEAD_BYTES = 2, 1024


class PieceReader:
    """A shard that lacks a column of booleans reads as true throughout."""

    def __init__(self, shards: Sequence[Shard], first_rows: Array, name: str) -> None:
        self._pager = Pager(sum(shard.entry.bytes for shard in shards))
        self._shards = shards  # They keep the memory mapped.
        self._first_rows, self._name = first_rows, name
        self._addresses = np.zeros((len(shards), 4), np.int64)
        self._unmapped = np.array([bool(len(shard)) and shard.has(name) for shard in shards], bool)
        self._lacking = [shard for shard, has in zip(shards, self._unmapped, strict=True) if len(shard) and not has]
        self._all_mapped = not self._unmapped.any()

    def read(self, rows: Array, starts: Array, lengths: Array) -> Ragged:
        """`lengths[i]` values from `starts[i]` on of each row, as int64."""
        rows, starts, lengths = np.asarray(rows, np.int64), np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
        if rows.ndim != 1 or not rows.shape == starts.shape == lengths.shape:
            raise ValueError("each piece needs one row, one start and one length")
        return self._read(rows, starts, lengths, whole=False)

    def read_whole(self, rows: Array) -> Ragged:
        zeros = np.zeros(len(rows), np.int64)
        return self._read(np.asarray(rows, np.int64), zeros, zeros, whole=True)

    def read_bytes(self, rows: Array, lengths: Array, width: int) -> Array:
        """uint8 `[rows, width]`: the first `lengths[i]` bytes of each row, and then zeros."""
        places, offsets = self._find(rows, np.zeros(len(rows), np.int64), lengths, whole=False)
        # Blocks of one size get each other's memory. Otherwise malloc keeps handing pages back, which doubles the time.
        size = len(rows) * int(width)
        block = np.empty(1 << (size - 1).bit_length(), np.uint8)[:size].reshape(len(rows), width)
        if not _copy_bytes(self._addresses, places, offsets, block):
            raise ValueError(f"{self._name} does not fit {width:,} bytes; this batch was planned for other data")
        return block

    def _read(self, rows: Array, starts: Array, lengths: Array, *, whole: bool) -> Ragged:
        places, offsets = self._find(rows, starts, lengths, whole=whole)
        values = np.empty(offsets[-1], np.int64)
        _copy_pieces(self._addresses, places, offsets, values)
        return Ragged(values, offsets)

    def _find(self, rows: Array, starts: Array, lengths: Array, *, whole: bool) -> tuple[Array, Array]:
        self._map(rows)
        offsets = np.empty(len(rows) + 1, np.int64)
        places = np.empty((len(rows), 2), np.int64)
        bad = _find_pieces(self._addresses, self._first_rows, rows, starts, lengths, whole, places, offsets)
        if bad >= 0:
            raise ValueError(
                f"sample {rows[bad]} has no {self._name} {starts[bad]} to {starts[bad] + lengths[bad]};"
                " this batch was planned for other data"
            )
        if self._pager.is_needed():
            self._pager.ask_for(*_byte_ranges(self._addresses[places[:, 0]], places[:, 1], np.diff(offsets)))
        return places, offsets

    def _map(self, rows: Array) -> None:
        """Only the shards that are read are opened, since opening one may mean fetching it."""
        if self._all_mapped:
            return
        numbers = self._first_rows[1:-1].searchsorted(rows, "right")
        for number in set(numbers[self._unmapped[numbers]].tolist()):
            addresses = _addresses(self._shards[number], self._name)
            if self._lacking and addresses[_BITS] > 1:
                raise self._lacking[0].damaged(f"it has no column {self._name}")
            self._addresses[number], self._unmapped[number] = addresses, False
        self._all_mapped = not self._unmapped.any()


def _addresses(shard: Shard, name: str) -> tuple[int, int, int, int]:
    with shard.reading():
        column, offsets = shard.column(name), shard.offsets(name)
        if column.type in (pa.large_string(), pa.large_binary()):
            values = pa.Array.from_buffers(
                pa.uint8(), int(offsets[-1]), [None, column.buffers()[2] or pa.py_buffer(b"")]
            )
        else:
            values = getattr(column, "values", None)
        if values is None or values.type not in _WIDTHS:
            raise ValueError(f"column {name} holds {column.type}")
        buffer, bits = values.buffers()[1], _WIDTHS[values.type]
        address, room = (0, 0) if buffer is None else (buffer.address, buffer.size * 8 // bits)
        if (offsets.ctypes.data % 8 or address * 8 % bits) and room:
            raise ValueError(f"column {name} is not aligned")
        return offsets.ctypes.data, address, min(len(values), room), bits


def _byte_ranges(addresses: Array, firsts: Array, lengths: Array) -> tuple[Array, Array]:
    """Where in memory the stored pieces start and stop, given a row of addresses for each."""
    values, bits = addresses[:, _VALUES], addresses[:, _BITS]
    stored = lengths * bits > 0
    return (values + firsts * bits // 8)[stored], (values + ((firsts + lengths) * bits + 7) // 8)[stored]


@kernel
def _find_pieces(
    addresses: Array,
    first_rows: Array,
    rows: Array,
    starts: Array,
    lengths: Array,
    whole: bool,
    places: Array,
    offsets: Array,
) -> int:
    """Note each piece's shard and first value. Returns the first piece that is out of bounds, or -1."""
    offsets[0] = 0
    for i in range(len(rows)):
        if not 0 <= rows[i] < first_rows[-1] or starts[i] < 0 or lengths[i] < 0:
            return i
        shard, beyond = 0, len(first_rows) - 1
        while beyond - shard > 1:
            middle = (shard + beyond) // 2
            if first_rows[middle] <= rows[i]:
                shard = middle
            else:
                beyond = middle
        places[i, 0], places[i, 1] = shard, 0
        length = lengths[i]
        if addresses[shard, _BITS]:
            row = rows[i] - first_rows[shard]
            bounds = array_at(addresses[shard, _OFFSETS], row + 2, np.int64)
            low, high = bounds[row], bounds[row + 1]
            length = high - low if whole else length
            if not 0 <= low <= high <= addresses[shard, _COUNT] or length > high - low - starts[i]:
                return i
            places[i, 1] = low + starts[i]
        offsets[i + 1] = offsets[i] + length
    return -1


@kernel
def _copy_pieces(addresses: Array, places: Array, offsets: Array, out: Array) -> None:
    for i in range(len(places)):
        ahead = i + _PIECES_AHEAD  # Pieces lie far apart, so memory is what a copy waits for.
        if ahead < len(places):
            _fetch_head(addresses, places[ahead, 0], places[ahead, 1], offsets[ahead + 1] - offsets[ahead])
        shard, first = places[i, 0], places[i, 1]
        # Not a slice of `out`, whose reference count would cost more than copying a short piece.
        piece = array_at(address_of(out, offsets[i]), offsets[i + 1] - offsets[i], np.int64)
        bits = addresses[shard, _BITS]
        source = addresses[shard, _VALUES] + first * bits // 8
        if bits == 16:
            _widen(array_at(source, len(piece), np.uint16), piece)
        elif bits == 32:
            _widen(array_at(source, len(piece), np.uint32), piece)
        elif bits == 8:
            _widen(array_at(source, len(piece), np.uint8), piece)
        elif bits == 64:
            _widen(array_at(source, len(piece), np.int64), piece)
        else:
            packed = array_at(source, (first % 8 + len(piece) + 7) // 8, np.uint8)
            for j in range(len(piece)):
                bit = first % 8 + j
                piece[j] = (packed[bit >> 3] >> (bit & 7)) & 1 if bits else 1


@kernel
def _copy_bytes(addresses: Array, places: Array, offsets: Array, block: Array) -> bool:
    for i in range(len(places)):
        if i + 1 < len(places):
            _fetch_head(addresses, places[i + 1, 0], places[i + 1, 1], offsets[i + 2] - offsets[i + 1])
        shard, length = places[i, 0], offsets[i + 1] - offsets[i]
        if addresses[shard, _BITS] != 8 or length > block.shape[1]:
            return False
        _widen(array_at(addresses[shard, _VALUES] + places[i, 1], length, np.uint8), block[i, :length])
        block[i, length:] = 0
    return True


@subroutine
def _fetch_head(addresses: Array, shard: int, first: int, length: int) -> None:
    bits = addresses[shard, _BITS]
    start = addresses[shard, _VALUES] + first * bits // 8
    for address in range(start, start + min(length * bits // 8, _HEAD_BYTES), 64):
        prefetch(address)


@subroutine
def _widen(source: Array, out: Array) -> None:
    for j in range(len(out)):
        out[j] = source[j]
