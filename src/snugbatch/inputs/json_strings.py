"""Taking one string out of each JSON record without making a Python object of it.

The scanner accepts a record only if it is sure that the real parser would give the same string. Whatever else it meets,
sound or not, it leaves to that parser.
"""

import re
from collections.abc import Collection

import numpy as np

from snugbatch.core import limits
from snugbatch.core.intrinsics import load_eight, trailing_zeros
from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.types import Array
from snugbatch.inputs.spans import as_array

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _NINE = b'"\\,:-+.09'
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_LETTER_E, _LETTER_U = b"eu"
_LONGEST_NUMBER = 100
_EACH = np.uint64(0x0101010101010101)

# What may come next.
_VALUE, _VALUE_OR_CLOSE, _KEY, _KEY_OR_CLOSE, _COLON_NEXT, _COMMA_OR_CLOSE = range(6)

_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX_VALUE = np.full(256, -1 << 20, np.int64)
_HEX_VALUE[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_WORDS = np.frombuffer(b"true\0false\0null\0", np.uint8)


def field_strings(
    data: Array, starts: Array, ends: Array, field: str, unless: Collection[str] = ()
) -> tuple[Array, Array, Array]:
    """`(out, starts, ends)`: each record's string under `field`, or the record itself if it is a string, in UTF-8.

    The end is -1 for a record that is left to the parser, as is one that may have any of the lower-case fields
    `unless`. `out` has room for each string at its record's own span.
    """
    out = data.copy()
    out_starts, out_ends = np.full((2, len(starts)), -1, np.int64)
    key = as_array(field.encode(errors="surrogatepass"))
    rivals = as_array("".join(f"{name} " for name in unless).encode())
    closers = np.empty(limits.MAX_JSON_DEPTH, np.uint8)
    # Records of other fields need not wait for the scanner to compile.
    if re.search(re.escape(key.tobytes()), data.data) or (data[starts] == _QUOTE).any():
        _scan_records(data, starts, ends, key, rivals, closers, out, out_starts, out_ends)
    return out, out_starts, out_ends


@subroutine
def _hex_escape(data: Array, at: int, end: int) -> int:
    """The value of the `\\uXXXX` at `at`; negative if there is none."""
    if at + 6 > end or data[at] != _BACKSLASH or data[at + 1] != _LETTER_U:
        return -1
    code = 0
    for i in range(at + 2, at + 6):
        code = code * 16 + _HEX_VALUE[data[i]]
    return code


@subroutine
def _plain_bytes(data: Array, at: int, end: int) -> int:
    """How many of the next bytes are surely no quote, backslash or control character, judged eight at a time."""
    start = at
    while at + 8 <= end:
        word = load_eight(data, at)
        below_space, quotes = word - _EACH * np.uint64(0x20), word ^ _EACH * np.uint64(_QUOTE)
        backslashes = word ^ _EACH * np.uint64(_BACKSLASH)
        special = (below_space | (quotes - _EACH) | (backslashes - _EACH)) & ~word & _EACH * np.uint64(0x80)
        if special:
            return int(at - start + (trailing_zeros(special) >> 3))
        at += 8
    return at - start


@subroutine
def _decode_string(data: Array, at: int, end: int, out: Array) -> tuple[int, int]:
    """From just after the opening quote. Gives the place after the closing one, or -1, and where the output ends.

    `out` is a copy of `data`, so nothing moves until an escape has made the string shorter.
    """
    to = at
    while at < end:
        byte = data[at]
        if byte >= 0x20 and byte != _QUOTE and byte != _BACKSLASH:
            run = 1 + _plain_bytes(data, at + 1, end)
            for i in range(run if to < at else 0):
                out[np.uint64(to + i)] = data[np.uint64(at + i)]
            at, to = at + run, to + run
        elif byte == _QUOTE:
            return at + 1, to
        elif byte == _BACKSLASH and at + 1 < end and _ESCAPED[data[at + 1]]:
            out[to] = _ESCAPED[data[at + 1]]
            at, to = at + 2, to + 1
        else:
            code = _hex_escape(data, at, end)
            at += 6
            if 0xD800 <= code < 0xDC00:
                low = _hex_escape(data, at, end) - 0xDC00
                code = 0x10000 + (code - 0xD800) * 0x400 + low if 0 <= low < 0x400 else -1
                at += 6
            if code < 0 or 0xDC00 <= code < 0xE000:
                break
            following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            out[to] = (0xFF80 >> following) & 0xFF | code >> 6 * following if following else code
            for i in range(following):
                out[to + following - i] = 0x80 | (code >> 6 * i) & 0x3F
            to += following + 1
    return -1, to


@subroutine
def _after_digits(data: Array, at: int, end: int) -> int:
    """-1 unless there is at least one."""
    start = at
    while at < end and _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else -1


@subroutine
def _after_scalar(data: Array, start: int, end: int) -> int:
    """The place after the number, true, false or null at `start`; -1 if there is none."""
    for word in (0, 5, 11):
        length = 0
        while start + length < end and _WORDS[word + length] and data[start + length] == _WORDS[word + length]:
            length += 1
        if not _WORDS[word + length]:
            return start + length
    at = start + (data[start] == _MINUS)
    at = at + 1 if at < end and data[at] == _ZERO else _after_digits(data, at, end)
    if 0 <= at < end and data[at] == _POINT:
        at = _after_digits(data, at + 1, end)
    if 0 <= at < end - 1 and data[at] | 0x20 == _LETTER_E:
        at = _after_digits(data, at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS), end)
    return at if at - start <= _LONGEST_NUMBER else -1


@subroutine
def _equals(out: Array, start: int, end: int, key: Array) -> bool:
    same = 0
    while same < min(end - start, len(key)) and out[start + same] == key[same]:
        same += 1
    return same == end - start and same == len(key)


@subroutine
def _may_be_among(out: Array, start: int, end: int, names: Array) -> bool:
    """Each of `names` ends in a space. Only plain ASCII is compared, in any case: a key with more might fold to one."""
    for at in range(start, end if len(names) else start):
        if not 0x20 < out[at] < 0x80:
            return True
    at, same = start, True
    for i in range(len(names)):
        if names[i] != 0x20:
            at, same = at + 1, same and at < end and out[at] | 0x20 == names[i] | 0x20
        elif same and at == end:
            return True
        else:
            at, same = start, True
    return False


@kernel
def _scan_records(
    data: Array,
    starts: Array,
    ends: Array,
    key: Array,
    rivals: Array,
    closers: Array,
    out: Array,
    out_starts: Array,
    out_ends: Array,
) -> None:
    """`closers` is the stack of brackets."""
    for i in range(len(starts)):
        at, end = starts[i], ends[i]
        depth, expected, is_wanted = 0, _VALUE, True
        text_start, text_end = at, -1
        while 0 <= at < end:
            byte = data[at]
            at += 1
            takes_value = expected in (_VALUE, _VALUE_OR_CLOSE)
            if byte in (0x20, 0x09, 0x0A, 0x0D):
                continue
            if byte == _QUOTE and expected < _COLON_NEXT:
                opened = at
                at, written = _decode_string(data, at, end, out)
                if takes_value and is_wanted:
                    text_start, text_end = opened, written
                is_field = not takes_value and depth == 1
                is_wanted = is_field and _equals(out, opened, written, key)
                if is_field and not is_wanted and _may_be_among(out, opened, written, rivals):
                    at = -1
                expected = _COMMA_OR_CLOSE if takes_value else _COLON_NEXT
            elif byte == _COLON and expected == _COLON_NEXT:
                expected = _VALUE
            elif byte == _COMMA and expected == _COMMA_OR_CLOSE and depth:
                expected = _KEY if closers[depth - 1] == _CLOSE_OBJECT else _VALUE
            elif depth and byte == closers[depth - 1] and expected in (_VALUE_OR_CLOSE, _KEY_OR_CLOSE, _COMMA_OR_CLOSE):
                depth, expected = depth - 1, _COMMA_OR_CLOSE
            elif not takes_value or (is_wanted and depth):
                at = -1
            elif byte in (_OPEN_OBJECT, _OPEN_ARRAY) and depth < len(closers):
                closers[depth] = _CLOSE_OBJECT if byte == _OPEN_OBJECT else _CLOSE_ARRAY
                depth, expected, is_wanted = (
                    depth + 1,
                    _KEY_OR_CLOSE if byte == _OPEN_OBJECT else _VALUE_OR_CLOSE,
                    False,
                )
            else:
                at, expected = _after_scalar(data, at - 1, end), _COMMA_OR_CLOSE
        out_starts[i], out_ends[i] = text_start, text_end if at == end and depth == 0 else -1
