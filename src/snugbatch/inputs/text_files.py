"""Plain text and JSON, cut into chunks between records."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.columns import as_strings
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import DataError, Problems
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_rows import Columns
from snugbatch.inputs.blocks import BARE, Block, Content
from snugbatch.inputs.compression import ByteStream, UnreadableError, open_input
from snugbatch.inputs.decoding import TextStream, undecodable
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.formats import Format, text_format
from snugbatch.inputs.json_records import JsonRecords
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.spans import RecordBounds, Unit, as_array, find_records, gathered, is_utf8
from snugbatch.inputs.text import checked_encoding, endless, refuse_other_encoding, too_long

# How far from the end of a window a record's start is looked for, before the whole window is read.
_GLANCE_BYTES = 64 << 10
# What to call a record that is too long, and how to mend it.
_TOO_LONG = {
    "line": ("line", "split it into smaller ones"),
    "paragraph": ("paragraph", "part it with blank lines, or read the file with --document line"),
    "file": ("file", "split it, or read it with --document paragraph or line"),
    "value": ("JSON value", "split it, or save the records as JSON Lines"),
}


class Syntax(NamedTuple):
    format: Format
    unit: Unit
    encoding: str

    def find_records(self, data: Array) -> RecordBounds:
        # Files joined with `cat` have byte order marks in the middle. In plain text, one may as well be a character.
        return find_records(data, self.unit, skip_marks=self.format != "text")


def open_text(raw: ByteStream, reading: Reading) -> tuple[TextStream, Syntax]:
    stream = TextStream(raw, checked_encoding(reading.encoding))
    found = text_format(stream, whole_documents=reading.document != "line", as_table=reading.as_table)
    unit: Unit = reading.document if found == "text" else "line" if found == "json lines" else "value"
    return stream, Syntax(found, unit, stream.encoding)


def sound_records(
    text: bytes, syntax: Syntax, file: InputFile, problems: Problems, *, is_last: bool
) -> tuple[bytes, RecordBounds]:
    """Find the records that are valid UTF-8 and within the limit. Returns the text that the bounds refer to.

    A JSON array comes without its opening bracket, and must close if this stretch `is_last`.
    """
    if syntax.unit in ("paragraph", "file") and b"\r" in text:
        text = text.replace(b"\r\n", b"\n")
    data = as_array(text)
    starts, ends, lines, line_count = bounds = syntax.find_records(data)
    faults: dict[int, tuple[int, str]] = {}
    if not is_utf8(data):
        for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            try:
                text[start:end].decode()
            except UnicodeDecodeError as error:
                faults[row] = error.object.count(b"\n", 0, error.start), undecodable(error, syntax.encoding)
                refuse_other_encoding(file.location or "", syntax.encoding, len(faults), len(starts))
    if len(text) > limits.MAX_RECORD_BYTES:
        for row in np.flatnonzero(ends - starts > limits.MAX_RECORD_BYTES).tolist():
            faults[row] = 0, too_long(*_TOO_LONG[syntax.unit])
    for row, (lines_in, message) in sorted(faults.items()):
        problems.error(file.name, int(lines[row]) + lines_in, message)
    unfit = list(faults)
    if syntax.format == "json array":
        unfit += _closing_brackets(data, bounds, file, problems, must_close=is_last)
    if unfit:
        bounds = RecordBounds(np.delete(starts, unfit), np.delete(ends, unfit), np.delete(lines, unfit), line_count)
    return text, bounds


def content_of(syntax: Syntax, data: Array, starts: Array, ends: Array) -> Content:
    if syntax.format == "text":
        return Columns(pa.Table.from_arrays([as_strings(gathered(data, starts, ends))], [BARE]))
    return JsonRecords(data, starts, ends)


@dataclass(frozen=True, eq=False)
class TextChunk(Chunk):
    syntax: Syntax
    #: Its UTF-8, or where that lies in the file.
    text: bytes | range
    is_last: bool = False
    #: Why the file cannot be read past this chunk.
    fault: str | None = None

    def digest(self) -> str:
        must_close = self.is_last and self.syntax.format == "json array"
        return digest_bytes(repr((*self.syntax, self.fault, must_close)).encode(), self._bytes())

    def read(self) -> Block:
        problems = Problems()
        text, bounds = sound_records(self._bytes(), self.syntax, self.file, problems, is_last=self.is_last)
        if self.fault:
            problems.error(self.file.name, bounds.line_count + 1, self.fault)
        content = content_of(self.syntax, as_array(text), bounds.starts, bounds.ends)
        return Block(content, self.files, bounds.lines, bounds.line_count, problems)

    def _bytes(self) -> bytes:
        if isinstance(self.text, bytes):
            return self.text
        with open_input(self.file.location or "") as file:
            text = _read_at(file, self.text.start, len(self.text))
        if len(text) < len(self.text):
            raise DataError.at(self.file.name, None, "the file changed while it was being read; run this again")
        return text


class TextSource(Source):
    def __init__(self, file: InputFile, reading: Reading, stream: TextStream, syntax: Syntax) -> None:
        super().__init__(file, reading)
        self._stream, self._syntax = stream, syntax
        self.sequential = self.portable = not stream.is_verbatim or syntax.format == "json array"

    def chunks(self) -> Iterator[Chunk]:
        return self._streamed() if self.sequential else self._in_place()

    def _in_place(self) -> Iterator[Chunk]:
        size, start, counted = self.size or 0, self._stream.mark_bytes, 0
        with open_input(self._stream.raw.path) as file:
            try:
                while length := self._length_in_place(file, start, size):
                    yield TextChunk(self.file, start + length - counted, self._syntax, range(start, start + length))
                    start = counted = start + length
                yield TextChunk(self.file, size - counted, self._syntax, range(start, size))
            except UnreadableError as error:
                yield TextChunk(self.file, size - counted, self._syntax, b"", fault=str(error))

    def _length_in_place(self, file: BinaryIO, start: int, size: int) -> int:
        """That of the chunk at `start`, or 0 if it is the last."""
        for window in self._windows():
            if start + window >= size:
                return 0
            # Where no records need counting, the end of the window is enough to find a cut.
            if self.reading.group == 1 and self._syntax.unit in ("line", "paragraph") and window > _GLANCE_BYTES:
                whole_lines = _read_at(file, start + window - _GLANCE_BYTES, _GLANCE_BYTES).partition(b"\n")[2]
                if cut := _last_start(whole_lines, self._syntax, 1):
                    return window - len(whole_lines) + cut
            if cut := _last_start(_read_at(file, start, window), self._syntax, self.reading.group):
                return cut
        raise self._endless()

    def _streamed(self) -> Iterator[Chunk]:
        raw, pieces = self._stream.raw, self._stream.pieces()
        if self._syntax.format == "json array":
            pieces = _without_opening_bracket(pieces)
        held, counted, fault = bytearray(), 0, None
        try:
            while length := self._length_streamed(pieces, held):
                text = bytes(memoryview(held)[:length])
                del held[:length]
                size, counted = raw.position - counted, raw.position
                yield TextChunk(self.file, size, self._syntax, text)
        except UnreadableError as error:
            fault = str(error)
            del held[held.rfind(b"\n") + 1 if self._syntax.unit == "line" else _last_start(held, self._syntax, 1) :]
        yield TextChunk(self.file, (self.size or 0) - counted, self._syntax, bytes(held), not fault, fault)

    def _length_streamed(self, pieces: Iterator[bytes], held: bytearray) -> int:
        """Reads on until a chunk can be cut from the front of `held`. 0 if what is held is the last."""
        for window in self._windows():
            while len(held) <= window:
                if (piece := next(pieces, None)) is None:
                    return 0
                held += piece
            if cut := _last_start(memoryview(held)[:window], self._syntax, self.reading.group):
                return cut
        held.clear()
        raise self._endless()

    def _windows(self) -> Iterator[int]:
        """How many bytes to look at for a cut: more each time that they hold no whole group, up to the limit."""
        window = self.reading.shard_bytes
        while window < limits.MAX_RECORD_BYTES:
            yield window
            window *= 2
        yield limits.MAX_RECORD_BYTES + _GLANCE_BYTES

    def _endless(self) -> UnreadableError:
        (what, fix), group = _TOO_LONG[self._syntax.unit], self.reading.group
        if group > 1 and self._syntax.unit != "file":
            return endless(f"{what}, with the rest of its group of {group:,},", f"use a smaller group, or {fix}")
        return endless(what, fix)


def _closing_brackets(
    data: Array, bounds: RecordBounds, file: InputFile, problems: Problems, *, must_close: bool
) -> list[int]:
    """The rows that are a `]` and no record. There should be one, at the very end of the file."""
    rows: list[int] = np.flatnonzero(data[bounds.starts] == ord("]")).tolist()
    early = rows
    if must_close and rows[-1:] == [len(bounds.lines) - 1] and bounds.ends[-1] - bounds.starts[-1] == 1:
        early = rows[:-1]
    elif must_close and not rows:
        last_line = int(bounds.lines.max(initial=1))
        problems.error(file.name, last_line, "the JSON array has no closing ']'; the file seems to be cut off")
    for line in bounds.lines[early].tolist():
        problems.error(file.name, line, "the JSON array closes here, but more follows; keep one array a file")
    return rows


def _last_start(text: bytes | bytearray | memoryview, syntax: Syntax, group: int) -> int:
    """Where the last group starts, which may be unfinished; if all is blank, where the last line does."""
    starts = syntax.find_records(as_array(text)).starts
    if len(starts):
        return int(starts[(len(starts) - 1) // group * group])
    tail = bytes(text[-_GLANCE_BYTES:])
    return len(text) - len(tail.rpartition(b"\n")[2]) if b"\n" in tail else 0


def _read_at(file: BinaryIO, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def _without_opening_bracket(pieces: Iterator[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        yield piece.replace(b"[", b" ", 1)
        if b"[" in piece:
            break
    yield from pieces
