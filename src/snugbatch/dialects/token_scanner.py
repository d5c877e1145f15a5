"""Token ids straight from the bytes of JSON lines.

The scanner knows a bare array of ids, and a flat object whose arrays hold whole numbers. On anything else, valid or
not, it gives the line up to the real JSON parser. So it never has to report an error, and the two cannot disagree.
"""

import re
from dataclasses import dataclass

import numpy as np

from snugbatch.core.arrays import frozen
from snugbatch.core.intrinsics import load_eight, trailing_zeros
from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.dialects.token_records import LOSS_MASK_FIELDS
from snugbatch.fields.marks import IGNORED

# What a key means. A line is known by the set of them that it has, one bit each.
_TOKENS, _INPUT_IDS, _LABELS, _ATTENTION, _OTHER = range(5)
_GIVE_UP = -1
_LONGEST_KEY = 64
_HASH_PRIME = 0x100000001B3

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _SPACE, _TAB, _ZERO, _NINE = b'"\\,:- \t09'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


@dataclass(frozen=True)
class Scanned:
    ids: Ragged  # marked ids, one row for each line that was recognised
    recognised: Array  # bool, one for each line
    key_hashes: Array  # for each line that was recognised; the same for lines that have the same keys


def scan_lines(data: Array, starts: Array, ends: Array, field: str | None) -> Scanned:
    """`field` names the array of ids; by default it is "tokens", or "input_ids" with its "labels"."""
    if len(starts) != len(ends) or (len(starts) and (starts.min() < 0 or ends.max() > len(data))):
        raise ValueError("each line must lie inside the data")
    names = ["tokens", "input_ids", "labels", "attention_mask", *LOSS_MASK_FIELDS]
    if field == "input_ids":
        names[_TOKENS] = '"'  # No key can match.
    elif field == "tokens":
        names[_INPUT_IDS] = '"'
    elif field is not None:
        names = [field, '"']
    keys = Ragged.from_rows([list(name.encode(errors="replace")) for name in names], np.uint8)
    # A number takes two bytes with its comma. Pages that are never written cost nothing.
    values = np.empty(int(np.maximum(ends - starts, 0).sum()) // 2 + 1, np.int32)
    (lengths, hashes), used = np.zeros((2, len(starts)), np.int64), 0
    content = frozen(data, np.uint8)
    starts, ends = np.array(starts, np.int64), np.array(ends, np.int64)
    if re.search(rb"\[", content.data):  # Records with no array need not wait for the scanner to compile.
        arrays = np.zeros((_OTHER + 1, 2), np.int64)  # for each meaning, where in `values` its array starts and ends
        used = _scan(content, starts, ends, keys.values, keys.offsets, field is None, values, lengths, hashes, arrays)
    return Scanned(Ragged.from_lengths(values[:used], lengths[lengths > 0]), lengths > 0, hashes[lengths > 0])


@kernel
def _scan(
    data: Array,
    starts: Array,
    ends: Array,
    keys: Array,
    key_offsets: Array,
    bare: bool,
    out: Array,
    lengths: Array,
    hashes: Array,
    arrays: Array,
) -> int:
    used = 0
    for line in range(len(starts)):
        lengths[line] = 0
        at, end = _skip_blanks(data, starts[line], ends[line]), ends[line]
        if at >= end:
            continue
        if data[at] == _OPEN_ARRAY and bare:
            at, written = _read_array(data, at, end, out, used)
            arrays[_TOKENS, 0], arrays[_TOKENS, 1] = used, written
            found = 1 << _TOKENS
        else:
            at, found, hashes[line] = _read_object(data, at, end, keys, key_offsets, out, used, arrays)
        if at != _GIVE_UP and _skip_blanks(data, at, end) == end:
            lengths[line] = _mark(out, used, arrays, found)
            used += lengths[line]
    return used


@subroutine
def _read_object(
    data: Array, at: int, end: int, keys: Array, key_offsets: Array, out: Array, written: int, arrays: Array
) -> tuple[int, int, int]:
    """Returns the position after the object, the meanings found, and a hash of its keys."""
    found = hashed = 0
    expected = _OPEN_OBJECT
    while at < end and data[at] == expected:
        expected = _COMMA
        key = _skip_blanks(data, at + 1, end)
        at = _skip_string(data, key, end)
        if at == _GIVE_UP:
            break
        for inside in range(key, at):
            hashed = (hashed ^ data[inside]) * _HASH_PRIME
        meaning = _meaning(data, key + 1, at - 1, keys, key_offsets)
        at = _skip_blanks(data, at, end)
        if meaning == _GIVE_UP or at >= end or data[at] != _COLON:
            break
        at = _skip_blanks(data, at + 1, end)
        if at < end and data[at] == _OPEN_ARRAY:
            if meaning != _OTHER and found >> meaning & 1:
                break
            at, array_end = _read_array(data, at, end, out, written)
            if meaning != _OTHER:
                arrays[meaning, 0], arrays[meaning, 1] = written, array_end
                written = array_end
                found |= 1 << meaning
        elif meaning != _OTHER:
            break
        elif at < end and data[at] == _QUOTE:
            at = _skip_string(data, at, end)
        else:
            at, _ = _read_number(data, at, end)
        if at == _GIVE_UP:
            break
        at = _skip_blanks(data, at, end)
        if at < end and data[at] == _CLOSE_OBJECT:
            return at + 1, found, hashed
    return _GIVE_UP, 0, 0


@subroutine
def _meaning(data: Array, start: int, end: int, keys: Array, key_offsets: Array) -> int:
    """The parser takes a key in any case and with blanks around it, so anything near a known key is given up."""
    if end - start > _LONGEST_KEY:
        return _GIVE_UP
    for at in range(start, end):
        if data[at] <= _SPACE or data[at] > 126:
            return _GIVE_UP
    for key in range(len(key_offsets) - 1):
        first = key_offsets[key]
        if key_offsets[key + 1] - first == end - start:
            differences = 0
            for j in range(end - start):
                differences |= data[start + j] ^ keys[first + j]
            if differences & ~0x20 == 0:
                return key if differences == 0 and key < _OTHER else _GIVE_UP
    return _OTHER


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
def _skip_string(data: Array, at: int, end: int) -> int:
    """A string without escapes."""
    if at < end and data[at] == _QUOTE:
        for inside in range(at + 1, end):
            if data[inside] == _QUOTE:
                return inside + 1
            if data[inside] == _BACKSLASH or data[inside] < _SPACE:
                break
    return _GIVE_UP


@subroutine
def _skip_blanks(data: Array, at: int, end: int) -> int:
    while at < end and (data[at] == _SPACE or data[at] == _TAB):
        at += 1
    return at


@subroutine
def _mark(out: Array, start: int, arrays: Array, found: int) -> int:
    """Leave the line's marked ids at `start`. Returns how many there are, or 0 to give the line up."""
    if found == 1 << _TOKENS:
        ids = out[start : arrays[_TOKENS, 1]]
        for j in range(len(ids)):
            ids[j] -= ids[j] < 0
        return len(ids)
    if found & 1 << _TOKENS or not found & 1 << _INPUT_IDS:
        return 0
    length: int = arrays[_INPUT_IDS, 1] - arrays[_INPUT_IDS, 0]
    for meaning in range(_LABELS, _OTHER):
        if found >> meaning & 1 and arrays[meaning, 1] - arrays[meaning, 0] != length:
            return 0
    for j in range(length):
        token = out[arrays[_INPUT_IDS, 0] + j]
        label = out[arrays[_LABELS, 0] + j] if found & 1 << _LABELS else token
        attended = out[arrays[_ATTENTION, 0] + j] if found & 1 << _ATTENTION else 1
        if token < 0 or attended != 1 or (label != token and label != IGNORED):
            return 0
        out[start + j] = token if label == token else ~token  # Entry j of the first array, which is read by now.
    return length
