"""Finding the records in a stretch of UTF-8, checking them and gathering them, at close to the speed of memory."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numba import types

from snugbatch.core.columns import as_strings
from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array

# What one record is. A "value" is a JSON value on any number of lines, with or without a comma after it.
Unit: TypeAlias = Literal["line", "paragraph", "file", "value"]

_BLANK_LINES_WITHIN = {"line": -1, "paragraph": 0, "file": 1 << 62}
_LF, _CR, _QUOTE, _COMMA, _BACKSLASH = b'\n\r",\\'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_memchr = types.ExternalFunction("memchr", types.intp(types.intp, types.int32, types.intp))
_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))


class RecordBounds(NamedTuple):
    """Record `i` is `data[starts[i]:ends[i]]` and begins on line `lines[i]`. `line_count` counts the line ends."""

    starts: Array
    ends: Array
    lines: Array
    line_count: int


def as_array(buffer: bytes | bytearray | memoryview) -> Array:
    """Always read-only, so that each kernel is compiled once."""
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)


def pooled(length: int, dtype: type[np.generic]) -> Array:
    """As `np.empty`, but from Arrow's pool, which uses its pages again and so spares their faults."""
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)


def find_records(data: Array, unit: Unit, *, skip_marks: bool = False) -> RecordBounds:
    """The records that are not blank, each without its last line end. The last one may be unfinished.

    `skip_marks` leaves out a byte order mark at the start of a line.
    """
    room = len(data) // 32 + 16
    while True:
        starts, ends, lines = np.empty((3, room), np.int64)
        if unit == "value":
            found, line_count = _find_values(data, starts, ends, lines)
        else:
            found, line_count = _find_lines(data, _BLANK_LINES_WITHIN[unit], skip_marks, starts, ends, lines)
        if found <= room:
            return RecordBounds(starts[:found], ends[:found], lines[:found], line_count)
        room = found


def is_utf8(data: Array) -> bool:
    """Asks Arrow, which makes no copy and releases the GIL."""
    try:
        as_strings(Ragged.from_lengths(data, [len(data)])).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def gathered(data: Array, starts: Array, ends: Array, *, as_lines: bool = False) -> Ragged:
    """A copy of these spans of bytes, end to end. With `as_lines`, an LF follows each."""
    offsets = offsets_of(ends - starts + as_lines)
    out = pooled(int(offsets[-1]), np.uint8)
    _copy_spans(as_array(data.data), starts, ends, out, offsets)
    if as_lines:
        out[offsets[1:] - 1] = _LF
    return Ragged(out, offsets)


@kernel
def _copy_spans(data: Array, starts: Array, ends: Array, out: Array, offsets: Array) -> None:
    source, target = np.int64(data.ctypes.data), np.int64(out.ctypes.data)
    for i in range(len(starts)):
        _memcpy(target + offsets[i], source + starts[i], ends[i] - starts[i])


@subroutine
def _is_blank(data: Array, at: int, end: int) -> bool:
    """Whether there is only whitespace, as `str.isspace` defines it."""
    while at < end:
        first = data[at]
        if first == 0x20 or 0x09 <= first <= 0x0D or 0x1C <= first <= 0x1F:
            at += 1
        elif first == 0xC2 and at + 1 < end and (data[at + 1] == 0x85 or data[at + 1] == 0xA0):
            at += 2
        elif 0xE1 <= first <= 0xE3 and at + 2 < end:
            code = (np.int64(first) << 16) | (np.int64(data[at + 1]) << 8) | np.int64(data[at + 2])
            if not (
                0xE28080 <= code <= 0xE2808A or code in (0xE19A80, 0xE280A8, 0xE280A9, 0xE280AF, 0xE2819F, 0xE38080)
            ):
                return False
            at += 3
        else:
            return False
    return True


@kernel
def _find_lines(
    data: Array, blank_lines_within: int, skip_marks: bool, starts: Array, ends: Array, lines: Array
) -> tuple[int, int]:
    """Counts all records, and writes as many as there is room for."""
    address, size = np.int64(data.ctypes.data), len(data)
    found = line_count = previous_line = start = 0
    while start < size:
        hit = _memchr(address + start, _LF, size - start)
        stop = hit - address if hit else size
        end = stop - 1 if stop > start and data[stop - 1] == _CR else stop
        if (
            skip_marks
            and end - start >= 3
            and data[start] == 0xEF
            and data[start + 1] == 0xBB
            and data[start + 2] == 0xBF
        ):
            start += 3
        if not _is_blank(data, start, end):
            if found == 0 or line_count - previous_line - 1 > blank_lines_within:
                found += 1
                if found <= len(starts):
                    starts[found - 1], lines[found - 1] = start, line_count + 1
            if found <= len(starts):
                ends[found - 1] = end
            previous_line = line_count
        line_count += stop < size
        start = stop + 1
    return found, line_count


@subroutine
def _after_string(data: Array, at: int) -> int:
    """No JSON string holds a line end, so a lost quote spoils only its own line."""
    while at < len(data):
        byte = data[np.uint64(at)]
        if byte in (_QUOTE, _LF):
            return at + int(byte == _QUOTE)
        if byte == _BACKSLASH and at + 1 < len(data) and data[at + 1] != _LF:
            at += 1
        at += 1
    return at


@kernel
def _find_values(data: Array, starts: Array, ends: Array, lines: Array) -> tuple[int, int]:
    """Only follows strings and brackets; the parser judges the rest. A `]` that closes no value is a value itself."""
    found = line_count = depth = at = 0
    in_value = False
    while at < len(data):
        byte = data[at]
        line_count += byte == _LF
        if depth == 0 and (byte <= 0x20 or byte == _COMMA):
            at, in_value = at + 1, False
            continue
        opens, closes = byte in (_OPEN_ARRAY, _OPEN_OBJECT), byte in (_CLOSE_ARRAY, _CLOSE_OBJECT)
        if depth == 0 and (opens or byte == _CLOSE_ARRAY or not in_value):
            found, in_value = found + 1, True
            if found <= len(starts):
                starts[found - 1], lines[found - 1] = at, line_count + 1
        depth = max(depth + int(opens) - int(closes), 0)
        at = _after_string(data, at + 1) if byte == _QUOTE else at + 1
        if found <= len(starts):
            ends[found - 1] = at
    return found, line_count
