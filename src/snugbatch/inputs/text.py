"""The text reader for annotations, captions, vocabularies and whatever else is wanted as Python strings."""

import math
import re
from collections.abc import Generator, Iterator
from pathlib import Path

from snugbatch.core import limits
from snugbatch.core.problems import DataError, Problem, Problems, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.decoding import TextStream, small_and_plain, undecodable

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_text(path: StrPath, *, encoding: str | None = None, limit: int | None = None) -> str:
    """A whole file, with LF for its line ends. Raises `DataError` if it is undecodable or over `limit` bytes."""
    limit = limits.MAX_RECORD_BYTES if limit is None else limit
    if encoding is None and (text := small_and_plain(path)) is not None and len(text.encode()) <= limit:
        return text
    stream = TextStream(Path(path), encoding)
    content = bytearray()
    try:
        for chunk in stream.chunks():
            content += chunk
            if len(content) > limit:
                raise UnreadableError(
                    f"the file is larger than the limit of {limits.mebibytes(limit)}; check that it is the right one"
                )
        return content.decode().replace("\r\n", "\n")
    except UnreadableError as error:
        raise DataError.at(Path(path), None, str(error)) from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError.at(Path(path), line, undecodable(error.object, error, stream.encoding)) from None


def read_lines(path: StrPath, problems: Problems, *, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Stream (line number, text), blank lines included. A line that cannot be read is a problem instead."""
    return lines_of(TextStream(Path(path), encoding), str(path), problems)


def lines_of(stream: TextStream, name: str, problems: Problems) -> Generator[tuple[int, str]]:
    number = failures = 0
    try:
        for number, line in enumerate(_byte_lines(stream), 1):
            try:
                # Files joined with `cat` have byte order marks in the middle.
                text = line.decode().removesuffix("\r").removeprefix("\ufeff")
            except UnicodeDecodeError as error:
                problems.error(name, number, undecodable(line, error, stream.encoding))
                failures += 1
                refuse_other_encoding(stream.raw.path, stream.encoding, failures, number)
            else:
                yield number, text
    except UnreadableError as error:
        problems.error(name, number + 1, str(error))


def refuse_other_encoding(path: Path, encoding: str, failures: int, lines: int) -> None:
    """Raises if too many of some lines of a file are undecodable. A problem for each would fill the memory."""
    if failures <= max(limits.MAX_UNDECODABLE_LINES, limits.MAX_UNDECODABLE_SHARE * lines):
        return
    summary = (
        f"More than {limits.MAX_UNDECODABLE_LINES:,} lines of {path} fail like this, so it seems to be in another"
        " encoding, and skipping bad lines would not help. If it is just damaged, clean it first, as `iconv -c` does."
    )
    for number, line in enumerate(_byte_lines(TextStream(path, encoding)), 1):
        try:
            line.decode()
        except UnicodeDecodeError as error:
            raise DataError(summary, [Problem(str(path), number, undecodable(line, error, encoding))]) from None


def too_long(what: str, fix: str = "split it into smaller ones") -> str:
    return f"this {what} is longer than the limit of {limits.mebibytes(limits.MAX_RECORD_BYTES)}; {fix}"


def endless(what: str, fix: str = "split it into smaller ones") -> UnreadableError:
    """For a record whose end is not in sight. Looking for it could take for ever."""
    return UnreadableError(f"{too_long(what, fix)} (the rest of the file was not read)")


def parse_number(text: str) -> float:
    """A finite number, with a decimal point or a decimal comma. Raises `ValueError` with the reason otherwise."""
    written = text.strip().strip("\"'").strip().replace("\u2212", "-")
    if _THOUSANDS_OR_DECIMALS.fullmatch(written):
        whole, decimal = written.replace(",", ""), written.replace(",", ".")
        raise ValueError(f"{quote(written)} could mean {whole} or {decimal}; write one of those")
    if _NUMBER.fullmatch(written) and math.isfinite(number := float(written.replace(",", "."))):
        return number
    raise ValueError(f"{quote(text.strip())} is not a number; write one such as 2 or 0.5")


def _byte_lines(stream: TextStream) -> Iterator[bytes]:
    unfinished = bytearray()
    for chunk in stream.chunks():
        first, *others = chunk.split(b"\n")
        unfinished += first
        if len(unfinished) > limits.MAX_RECORD_BYTES:
            raise endless("line")
        if others:
            yield bytes(unfinished)
            unfinished = bytearray(others.pop())
            yield from others
    if unfinished:
        yield bytes(unfinished)
