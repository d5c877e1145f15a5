"""Plain text and JSON, cut into parts between records."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snugbatch.core import limits
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import DataError, Problems
from snugbatch.core.types import Array
from snugbatch.inputs.blocks import JsonBlock, TextBlock
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.decoding import TextStream, undecodable
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.formats import Format
from snugbatch.inputs.sources import Cutting, Part, Source
from snugbatch.inputs.spans import RecordBounds, Unit, as_array, find_records, invalid_utf8, is_utf8
from snugbatch.inputs.text import endless, refuse_other_encoding, too_long

# How far from the end of a window a record's start is looked for, before the whole window is read.
_GLANCE_BYTES = 64 << 10

_RECORD_NAMES = {"line": "line", "paragraph": "paragraph", "file": "file", "value": "JSON value"}
_LENGTH_FIXES = {
    "line": "split it into smaller ones",
    "paragraph": "part it with blank lines, or read the file with --document line",
    "file": "split it, or read it with --document paragraph or line",
    "value": "split it, or save the records as JSON Lines",
}


@dataclass(frozen=True)
class Syntax:
    format: Format
    unit: Unit
    encoding: str

    def find_records(self, data: Array) -> RecordBounds:
        # Files joined with `cat` have byte order marks in the middle. In plain text, one may as well be a character.
        return find_records(data, self.unit, skip_marks=self.format != "text")


@dataclass(frozen=True, eq=False)
class TextPart(Part):
    """`fault` says why the file cannot be read past this part. `is_last` matters only to an array, which must close."""

    syntax: Syntax
    fault: str | None
    is_last: bool

    @abstractmethod
    def content(self) -> bytes: ...

    def digest(self) -> str:
        how = (self.syntax.format, self.syntax.unit, self.syntax.encoding, self.fault, self._must_close)
        return digest_bytes(repr(how).encode(), self.content())

    def read(self, problems: Problems) -> TextBlock | JsonBlock:
        content = self.content()
        if self.syntax.unit in ("paragraph", "file") and b"\r" in content:
            content = content.replace(b"\r\n", b"\n")
        data = as_array(content)
        bounds = self.syntax.find_records(data)
        unfit = self._unfit(content, data, bounds, problems)
        if self.syntax.format == "json array":
            unfit |= self._closing_brackets(data, bounds, problems)
        if self.fault:
            problems.error(self.file.name, bounds.line_count + 1, self.fault)
        keep = ~unfit if unfit.any() else slice(None)
        block = TextBlock if self.syntax.format == "text" else JsonBlock
        return block(self.file, bounds.lines[keep], bounds.line_count, data, bounds.starts[keep], bounds.ends[keep])

    @property
    def _must_close(self) -> bool:
        return self.syntax.format == "json array" and self.is_last and not self.fault

    def _unfit(self, content: bytes, data: Array, bounds: RecordBounds, problems: Problems) -> Array:
        """Reports and marks the records that are too long or undecodable."""
        unit = self.syntax.unit
        unfit: Array = bounds.ends - bounds.starts > limits.MAX_RECORD_BYTES
        for line in bounds.lines[unfit].tolist():
            problems.error(self.file.name, line, too_long(_RECORD_NAMES[unit], _LENGTH_FIXES[unit]))
        if is_utf8(data):
            return unfit
        invalid = invalid_utf8(data, bounds.starts, bounds.ends) & ~unfit
        assert self.file.path is not None
        refuse_other_encoding(self.file.path, self.syntax.encoding, int(invalid.sum()), len(invalid))
        for i in np.flatnonzero(invalid).tolist():
            record = content[bounds.starts[i] : bounds.ends[i]]
            try:
                record.decode()
            except UnicodeDecodeError as error:
                line = int(bounds.lines[i]) + record.count(b"\n", 0, error.start)
                problems.error(self.file.name, line, undecodable(record, error, self.syntax.encoding))
        unfit |= invalid
        return unfit

    def _closing_brackets(self, data: Array, bounds: RecordBounds, problems: Problems) -> Array:
        brackets: Array = data[bounds.starts] == ord("]")
        early = bounds.lines[brackets].tolist()
        if self._must_close and len(brackets) and brackets[-1] and bounds.ends[-1] - bounds.starts[-1] == 1:
            early.pop()
        elif self._must_close and not early:
            last_line = int(bounds.lines[-1]) if len(brackets) else 1
            problems.error(self.file.name, last_line, "the JSON array has no closing ']'; the file seems to be cut off")
        for line in early:
            problems.error(self.file.name, line, "the JSON array closes here, but more follows; keep one array a file")
        return brackets


@dataclass(frozen=True, eq=False)
class _PartOnDisk(TextPart):
    path: Path
    start: int
    length: int

    @property
    def offset(self) -> int:
        return self.start

    def content(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            content = file.read(self.length)
        if len(content) < self.length:
            raise DataError.at(self.file.name, None, "the file changed while it was being read; run this again")
        return content


@dataclass(frozen=True, eq=False)
class CarriedPart(TextPart):
    payload: bytes

    def content(self) -> bytes:
        return self.payload


class TextSource(Source):
    def __init__(self, file: InputFile, cutting: Cutting, stream: TextStream, syntax: Syntax) -> None:
        super().__init__(file, cutting)
        self._stream = stream
        self._syntax = syntax

    @property
    def sequential(self) -> bool:
        return not self._stream.is_verbatim or self._syntax.format == "json array"

    def parts(self) -> Iterator[TextPart]:
        return self._carried_parts() if self.sequential else self._parts_on_disk()

    def _parts_on_disk(self) -> Iterator[TextPart]:
        path = self._stream.raw.path
        size, start, counted = path.stat().st_size, len(self._stream.mark), 0
        with path.open("rb") as file:
            while True:
                for window in self._windows():
                    if start + window >= size:
                        yield _PartOnDisk(
                            self.file, size - counted, self._syntax, None, True, path, start, size - start
                        )
                        return
                    if length := self._glance(file, start, window) or self._cut(_stretch(file, start, window)):
                        break
                else:
                    yield CarriedPart(self.file, size - counted, self._syntax, self._endless(), True, b"")
                    return
                yield _PartOnDisk(self.file, start + length - counted, self._syntax, None, False, path, start, length)
                start = counted = start + length

    def _carried_parts(self) -> Iterator[TextPart]:
        chunks: Iterator[bytes] = self._stream.chunks()
        if self._syntax.format == "json array":
            chunks = _without_opening_bracket(chunks)
        held, counted, fault = bytearray(), 0, None
        try:
            while length := self._next_length(chunks, held):
                size, counted = self._stream.raw.position - counted, self._stream.raw.position
                yield CarriedPart(self.file, size, self._syntax, None, False, _pop_front(held, length))
        except UnreadableError as error:
            fault = str(error)
            by_lines = self._syntax.unit == "line"
            del held[held.rfind(b"\n") + 1 if by_lines else _last_start(as_array(held), self._syntax, 1) :]
        yield CarriedPart(self.file, (self.size or 0) - counted, self._syntax, fault, True, bytes(held))

    def _next_length(self, chunks: Iterator[bytes], held: bytearray) -> int:
        """Reads on until a part can be cut from the front of `held`. 0 if what is held is the last."""
        for window in self._windows():
            while len(held) <= window:
                if (chunk := next(chunks, None)) is None:
                    return 0
                held += chunk
            if length := self._cut(as_array(held)[:window]):
                return length
        held.clear()
        raise UnreadableError(self._endless())

    def _windows(self) -> Iterator[int]:
        """How many bytes to look at for a cut: more each time that they hold no whole group, up to the limit."""
        window, widest = self.cutting.part_bytes, limits.MAX_RECORD_BYTES + _GLANCE_BYTES
        while window < limits.MAX_RECORD_BYTES:
            yield window
            window *= 2
        yield widest

    def _cut(self, data: Array) -> int:
        return _last_start(data, self._syntax, self.cutting.group)

    def _glance(self, file: BinaryIO, start: int, window: int) -> int:
        """Where no records need counting, a cut is found from the end of the window alone. 0 if not."""
        if self.cutting.group > 1 or self._syntax.unit not in ("line", "paragraph") or window <= _GLANCE_BYTES:
            return 0
        file.seek(start + window - _GLANCE_BYTES)
        _, _, whole_lines = file.read(_GLANCE_BYTES).partition(b"\n")
        cut = self._cut(as_array(whole_lines))
        return window - len(whole_lines) + cut if cut else 0

    def _endless(self) -> str:
        unit, group = self._syntax.unit, self.cutting.group
        if group > 1 and unit != "file":
            what = f"{_RECORD_NAMES[unit]}, with the rest of its group of {group:,},"
            return str(endless(what, f"use a smaller group, or {_LENGTH_FIXES[unit]}"))
        return str(endless(_RECORD_NAMES[unit], _LENGTH_FIXES[unit]))


def _last_start(data: Array, syntax: Syntax, group: int) -> int:
    """Where the last group starts, which may be unfinished; if all is blank, where the last line does."""
    starts = syntax.find_records(data).starts
    if len(starts):
        return int(starts[(len(starts) - 1) // group * group])
    tail = data[-_GLANCE_BYTES:].tobytes()
    return len(data) - len(tail.rpartition(b"\n")[2]) if b"\n" in tail else 0


def _stretch(file: BinaryIO, start: int, length: int) -> Array:
    file.seek(start)
    return as_array(file.read(length))


def _pop_front(held: bytearray, length: int) -> bytes:
    front = bytes(memoryview(held)[:length])
    del held[:length]
    return front


def _without_opening_bracket(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk.replace(b"[", b" ", 1)
        if b"[" in chunk:
            break
    yield from chunks
