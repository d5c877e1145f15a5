"""The text reader for annotations, captions, vocabularies and whatever else is wanted as Python strings."""

import io
import math
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np

from snugbatch.core import limits
from snugbatch.core.problems import DataError, Problem, Problems, quote
from snugbatch.core.types import StrPath
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.decoding import TextStream, small_and_plain, undecodable

_LONE_CR = re.compile(rb"\r[^\n]")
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


def read_lines(path: StrPath, problems: Problems, *, encoding: str | None = None) -> "Lines":
    """Stream (line number, text), blank lines included. A line that cannot be read is a problem instead."""
    return Lines.of(TextStream(Path(path), encoding), str(path), problems)


class Lines(Iterator[tuple[int, str]]):
    """Gives (line number, text), one by one or many at once. `number` is that of the line last taken."""

    def __init__(self, stretches: Iterable[tuple[int, bytes]]) -> None:
        """A stretch is the number of its first line, and valid UTF-8 that ends in LF."""
        self._stretches, self._held = iter(stretches), deque[tuple[int, bytes]]()
        self._stretch, self._at, self._first_nul, self.number = b"", 0, 0, 0

    @classmethod
    def of(cls, stream: TextStream, name: str, problems: Problems) -> "Lines":
        return cls(_sound_stretches(stream, name, problems))

    def __next__(self) -> tuple[int, str]:
        if not self._has_more():
            raise StopIteration
        start, self._at = self._at, self._stretch.index(b"\n", self._at) + 1
        self.number += 1
        return self.number, self._stretch[start : self._at - 1].decode()

    def take(self, pattern: re.Pattern[bytes]) -> tuple[range, bytes]:
        """The next whole lines that `pattern` matches, and their numbers. It stops at a NUL or a stretch's end."""
        found = self._has_more() and pattern.match(self._stretch, self._at, self._first_nul)
        taken, first = found[0] if found else b"", self.number + 1
        self._at += len(taken)
        self.number += _count_lines(taken)
        return range(first, self.number + 1), taken

    def ahead(self) -> Iterator[str]:
        """The next lines, without taking them."""
        (file := io.BytesIO(self._stretch)).seek(self._at)
        for i in count():
            yield from (line[:-1].decode() for line in file)
            self._held.extend(islice(self._stretches, i == len(self._held)))
            if i == len(self._held):
                return
            file = io.BytesIO(self._held[i][1])

    def _has_more(self) -> bool:
        if self._at == len(self._stretch):
            first, self._stretch = self._held.popleft() if self._held else next(self._stretches, (self.number + 1, b""))
            self._at, self.number = 0, first - 1
            self._first_nul = self._stretch.index(0) if 0 in self._stretch else len(self._stretch)
        return self._at < len(self._stretch)


def refuse_other_encoding(path: Path, encoding: str, failures: int, lines: int) -> None:
    """Raises if too many of some lines of a file are undecodable. A problem for each would fill the memory."""
    if failures <= max(limits.MAX_UNDECODABLE_LINES, limits.MAX_UNDECODABLE_SHARE * lines):
        return
    summary = (
        f"More than {limits.MAX_UNDECODABLE_LINES:,} lines of {path} fail like this, so it seems to be in another"
        " encoding, and skipping bad lines would not help. If it is just damaged, clean it first, as `iconv -c` does."
    )
    stretches = _whole_lines(TextStream(path, encoding))
    for number, line in enumerate((line for stretch in stretches for line in stretch[:-1].split(b"\n")), 1):
        if fault := _why_undecodable(line, encoding):
            raise DataError(summary, [Problem(str(path), number, fault)])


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


def _sound_stretches(stream: TextStream, name: str, problems: Problems) -> Iterator[tuple[int, bytes]]:
    """Stretches for `Lines`. A line that cannot be read becomes a problem once all before it have been taken."""
    number, failures = 1, 0
    try:
        for stretch in _whole_lines(stream):
            is_sound = not _why_undecodable(stretch, stream.encoding)
            for lines in [stretch] if is_sound else io.BytesIO(stretch):
                if not is_sound and (fault := _why_undecodable(lines[:-1], stream.encoding)):
                    problems.error(name, number, fault)
                    failures += 1
                    refuse_other_encoding(stream.raw.path, stream.encoding, failures, number)
                else:
                    yield number, _tidied(lines)
                number += _count_lines(lines)
    except UnreadableError as error:
        problems.error(name, number, str(error))


def _count_lines(text: bytes) -> int:
    """NumPy takes a moment to start, and is then ten times as fast."""
    return text.count(b"\n") if len(text) < 4096 else int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def _tidied(lines: bytes) -> bytes:
    """Without CR at the ends of lines, nor the byte order marks that joining files leaves at their starts."""
    if b"\r" in lines:  # One byte is found ten times as fast as two.
        lines = lines.replace(b"\r\n", b"\n") if _LONE_CR.search(lines) else lines.replace(b"\r", b"")
    return lines.replace(b"\n" + BOM_UTF8, b"\n").removeprefix(BOM_UTF8) if BOM_UTF8[0] in lines else lines


def _why_undecodable(text: bytes, encoding: str) -> str | None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return undecodable(text, error, encoding)
    return None


def _whole_lines(stream: TextStream) -> Iterator[bytes]:
    """Many lines at a time, each with an LF at its end."""
    unfinished = bytearray()
    for chunk in stream.chunks():
        whole, line_end, rest = chunk.rpartition(b"\n")
        if len(unfinished) + (chunk.index(line_end) if line_end else len(chunk)) > limits.MAX_RECORD_BYTES:
            raise endless("line")
        if line_end:
            yield b"".join([unfinished, whole, line_end])
            unfinished.clear()
        unfinished += rest
    if unfinished:
        yield bytes(unfinished + b"\n")
