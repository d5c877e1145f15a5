"""The text reader for annotations, captions, vocabularies and whatever else is wanted whole or line by line.

U+2028 and form feed never end a line, and a lone CR only in a file without LF.
"""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from snugbatch.core import limits
from snugbatch.core.problems import DataError, Problem, Problems, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import ByteStream, UnreadableError
from snugbatch.inputs.decoding import MARK_ERRORS, TextStream, undecodable


def checked_encoding(encoding: str | None) -> str | None:
    """The codec's standard name."""
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f"encoding must be a name such as 'cp1252', not {quote(encoding)}")
    with suppress(LookupError, ValueError):
        b"text".decode(encoding, MARK_ERRORS)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    raise ValueError(f"encoding {quote(encoding)} is not known; give a name such as 'utf-8', 'cp1252' or 'shift_jis'")


def read_text(path: StrPath, *, encoding: str | None = None, limit: int | None = None) -> str:
    """A whole file, with LF for its line ends. Raises `DataError` if it is undecodable or over `limit` bytes."""
    stream = TextStream(ByteStream(path), checked_encoding(encoding))
    try:
        return stream.whole(limits.MAX_RECORD_BYTES if limit is None else limit).decode().replace("\r\n", "\n")
    except UnreadableError as error:
        raise DataError.at(str(path), None, str(error)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError.at(str(path), line, undecodable(error, stream.encoding)) from None


def read_lines(path: StrPath, problems: Problems, *, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Stream (line number, text), blank lines included. A line that cannot be read is a problem instead."""
    for first, stretch in read_stretches(path, str(path), problems, encoding=encoding):
        yield from enumerate(stretch[:-1].decode().split("\n"), first)


def read_stretches(
    path: StrPath, name: str, problems: Problems, *, encoding: str | None = None
) -> Iterator[tuple[int, bytes]]:
    """Stream many whole lines of valid UTF-8 at a time, each ending in LF, with the number of the first.

    A line that cannot be read is left out, and becomes a problem under `name` once all before it have been taken.
    """
    stream = TextStream(ByteStream(path), checked_encoding(encoding))
    number, failures = 1, 0
    try:
        for stretch in _whole_lines(stream):
            is_sound = not _why_undecodable(stretch, stream.encoding)
            for lines in [stretch] if is_sound else io.BytesIO(stretch):
                if not is_sound and (fault := _why_undecodable(lines, stream.encoding)):
                    problems.error(name, number, fault)
                    failures += 1
                    refuse_other_encoding(path, stream.encoding, failures, number)
                else:
                    yield number, _tidied(lines)
                number += int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))
    except UnreadableError as error:
        problems.error(name, number, str(error))


def refuse_other_encoding(path: StrPath, encoding: str, failures: int, lines: int) -> None:
    """Raises if too many of some lines of a file are undecodable. A problem for each would fill the memory."""
    if failures <= max(limits.MAX_UNDECODABLE_LINES, limits.MAX_UNDECODABLE_SHARE * lines):
        return
    summary = (
        f"More than {limits.MAX_UNDECODABLE_LINES:,} lines of {path} fail like this, so it seems to be in another"
        " encoding, and skipping bad lines would not help. If it is just damaged, clean it first, as `iconv -c` does."
    )
    stretches = _whole_lines(TextStream(ByteStream(path), encoding))
    for number, line in enumerate((line for stretch in stretches for line in io.BytesIO(stretch)), 1):
        if fault := _why_undecodable(line, encoding):
            raise DataError(summary, [Problem(str(path), number, fault)])


def too_long(what: str, fix: str = "split it into smaller ones") -> str:
    return f"this {what} is longer than the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; {fix}"


def endless(what: str, fix: str = "split it into smaller ones") -> UnreadableError:
    """For a record whose end is not in sight. Looking for it could take for ever."""
    return UnreadableError(f"{too_long(what, fix)} (the rest of the file was not read)")


def _tidied(lines: bytes) -> bytes:
    """Without CR at the ends of lines, nor the byte order marks that joining files leaves at their starts."""
    if b"\r" in lines:  # One byte is found ten times as fast as two.
        lines = lines.replace(b"\r\n", b"\n")
    mark = codecs.BOM_UTF8
    return lines.replace(b"\n" + mark, b"\n").removeprefix(mark) if mark[0] in lines else lines


def _why_undecodable(text: bytes, encoding: str) -> str | None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return undecodable(error, encoding)
    return None


def _whole_lines(stream: TextStream) -> Iterator[bytes]:
    """Many lines at a time, each with an LF at its end."""
    unfinished = bytearray()
    for piece in stream.pieces():
        whole, line_end, rest = piece.rpartition(b"\n")
        if len(unfinished) + (piece.index(line_end) if line_end else len(piece)) > limits.MAX_RECORD_BYTES:
            raise endless("line")
        if line_end:
            yield b"".join([unfinished, whole, line_end])
            unfinished.clear()
        unfinished += rest
    if unfinished:
        yield bytes(unfinished + b"\n")
