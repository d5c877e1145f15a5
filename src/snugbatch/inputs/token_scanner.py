"""Arrays of whole numbers, lifted straight out of the bytes of JSON records.

Each that is a record, or the value of one of a record's keys, is replaced by its number: `{"tokens": [5, 6], "id": 7}`
leaves the skeleton `{"tokens": [0], "id": 7}`. All else, valid or not, is copied for the real parser to judge. So the
scanner never has to report an error, and the two cannot disagree.
"""

import numpy as np

from snugbatch.core.intrinsics import load_eight, trailing_zeros
from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.inputs.spans import pooled

#: Two brackets, round a number that spaces pad to nine places.
PLACEHOLDER_BYTES = 11

_SHORTEST_ARRAY = len("[0]")
_GIVE_UP = -1
_QUOTE, _BACKSLASH, _COMMA, _MINUS, _SPACE, _TAB, _LF, _CR, _ZERO, _NINE = b'"\\,- \t\n\r09'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


def lift_arrays(data: Array, starts: Array, ends: Array) -> tuple[Ragged, Ragged]:
    """The skeleton of each record `data[starts[i]:ends[i]]`, and the arrays that were lifted out, as int32."""
    if len(starts) != len(ends) or (len(starts) and (starts.min() < 0 or ends.max() > len(data))):
        raise ValueError("each record must lie inside the data")
    # Room for the worst case. Pages that are never written cost nothing.
    size = int(np.maximum(ends - starts, 0).sum())
    most_arrays = size // _SHORTEST_ARRAY + 1
    text, text_offsets = pooled(most_arrays * PLACEHOLDER_BYTES, np.uint8), np.zeros(len(starts) + 1, np.int64)
    numbers, offsets = pooled(size // 2 + 1, np.int32), pooled(most_arrays + 1, np.int64)
    offsets[0] = 0
    count = _lift(data, starts, ends, text, text_offsets, numbers, offsets)
    return Ragged(text[: text_offsets[-1]], text_offsets), Ragged(numbers[: offsets[count]], offsets[: count + 1])


@kernel
def _lift(
    data: Array, starts: Array, ends: Array, text: Array, text_offsets: Array, numbers: Array, offsets: Array
) -> int:
    count = written = 0
    for record in range(len(starts)):
        at, end = starts[record], ends[record]
        depth, in_string, is_escaped = 0, False, False
        liftable_depth = int(at < end and data[at] == _OPEN_OBJECT)
        while at < end:
            byte = data[at]
            if in_string:
                in_string = is_escaped or byte != _QUOTE
                is_escaped = byte == _BACKSLASH and not is_escaped
            else:
                if byte == _OPEN_ARRAY and depth == liftable_depth:
                    after, filled = _read_array(data, at, end, numbers, offsets[count])
                    if after != _GIVE_UP:
                        _write_placeholder(text, written, count)
                        at, written, count = after, written + PLACEHOLDER_BYTES, count + 1
                        offsets[count] = filled
                        continue
                in_string = byte == _QUOTE
                depth += int(byte in (_OPEN_ARRAY, _OPEN_OBJECT)) - int(byte in (_CLOSE_ARRAY, _CLOSE_OBJECT))
            text[written] = byte
            at, written = at + 1, written + 1
        while written > text_offsets[record] and text[written - 1] == _SPACE:
            written -= 1
        text_offsets[record + 1] = written
    return count


@subroutine
def _write_placeholder(text: Array, at: int, number: int) -> None:
    last = at + PLACEHOLDER_BYTES - 1
    text[at], text[last] = _OPEN_ARRAY, _CLOSE_ARRAY
    for place in range(last - 1, at, -1):
        text[place] = _ZERO + number % 10 if number or place == last - 1 else _SPACE
        number //= 10


@subroutine
def _read_array(data: Array, at: int, end: int, out: Array, written: int) -> tuple[int, int]:
    """Append the numbers to `out`. Returns the position after the array, and where they end in `out`."""
    at += 1
    while True:
        at, written = _read_plain_run(data, _skip_blanks(data, at, end), end, out, written)
        at, number = _read_number(data, _skip_blanks(data, at, end), end)
        if at == _GIVE_UP:
            return _GIVE_UP, written
        at = _skip_blanks(data, at, end)
        if at >= end or (data[at] != _COMMA and data[at] != _CLOSE_ARRAY):
            return _GIVE_UP, written
        out[written] = number
        written += 1
        at += 1
        if data[at - 1] == _CLOSE_ARRAY:
            return at, written


@subroutine
def _read_plain_run(data: Array, at: int, end: int, out: Array, written: int) -> tuple[int, int]:
    """The hot loop: numbers of up to six digits, each with its comma, eight bytes at a time and with no branch on
    their length."""
    if at + 8 > end:
        return at, written
    word = load_eight(data, at)
    digits = _digit_count(word)
    gap = 2 if digits < 7 and (word >> np.uint64(8 * digits + 8)) & np.uint64(0xFF) == np.uint64(_SPACE) else 1
    gap_mask = np.uint64(0xFFFF if gap == 2 else 0xFF)
    gap_bytes = np.uint64(_SPACE << 8 | _COMMA) & gap_mask
    while at + 8 <= end:
        word = load_eight(data, at)
        digits = _digit_count(word)
        leading_zero = (word & np.uint64(0xFF) == np.uint64(_ZERO)) & (digits > 1)
        if (digits == 0) | (digits > 6) | leading_zero:
            break
        if (word >> np.uint64(8 * digits)) & gap_mask != gap_bytes:
            break
        # Shift the digits to the top, then add up neighbours: pairs, fours, all eight.
        word = (word << np.uint64(64 - 8 * digits)) & np.uint64(0x0F0F0F0F0F0F0F0F)
        word = (word * np.uint64(10 << 8 | 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
        word = (word * np.uint64(100 << 16 | 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
        out[np.uint64(written)] = word * np.uint64(10000 << 32 | 1) >> np.uint64(32)
        written += 1
        at += digits + gap
    return at, written


@subroutine
def _digit_count(word: np.uint64) -> int:
    """How many of the bytes, from the lowest, are digits."""
    values = word ^ np.uint64(0x3030303030303030)
    others = ((values + np.uint64(0x7676767676767676)) | values) & np.uint64(0x8080808080808080)
    count: int = trailing_zeros(others) >> 3
    return count


@subroutine
def _read_number(data: Array, at: int, end: int) -> tuple[int, int]:
    """A whole number of up to nine digits. Whatever follows it, such as a fraction, is the caller's to refuse."""
    negative = at < end and data[at] == _MINUS
    first = at = at + negative
    number = 0
    while at < end and _ZERO <= data[at] <= _NINE and at - first < 9:
        number = number * 10 + (data[at] - _ZERO)
        at += 1
    if at == first or (data[first] == _ZERO and at - first > 1):
        return _GIVE_UP, 0
    return at, -number if negative else number


@subroutine
def _skip_blanks(data: Array, at: int, end: int) -> int:
    while at < end and data[at] in (_SPACE, _TAB, _LF, _CR):
        at += 1
    return at
