"""WebDataset: a tar archive in which neighbouring members of one stem, such as 7.jpg and 7.txt, are one record.

`txt`, `text` and `caption` are text, `cls` is a whole number, `npy` is an array, `json` adds its keys, and other
members are bytes. `__meta__` is passed over. Of a cut-off archive, the records before the damage can still be read.
"""

import io
import os
import re
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from snugbatch.core import limits
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import BadRecordError, Problem, Problems, quote
from snugbatch.inputs.blocks import Block, Objects
from snugbatch.inputs.compression import CHUNK_BYTES, ByteStream, UnreadableError
from snugbatch.inputs.decoding import codec_of, undecodable, why_not_text
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.folders import is_hidden
from snugbatch.inputs.jsontext import parse_json
from snugbatch.inputs.records import Spread
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.text import checked_encoding, endless, too_long

_METADATA = re.compile(r"^(\./)?__[^/]*__(/|$)|(^|/)__meta__(/|\.|$)")
_MEMBER_OVERHEAD = 512
_LONGEST_SKIPPED = 8  # Times the limit on a record. Unpacking more just to pass over it could take for ever.


@dataclass
class _Members:
    """The undecoded members of one record, by extension. A record with a `fault` keeps none."""

    key: str
    contents: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    fault: str | None = None


@dataclass(frozen=True, eq=False)
class _TarChunk(Chunk):
    records: list[_Members]
    encoding: str | None
    problems: tuple[Problem, ...]

    def digest(self) -> str:
        layout = [(each.key, each.fault, list(each.contents), each.size) for each in self.records]
        faults = [(each.line, each.message) for each in self.problems]
        notes = (self.encoding, layout, faults)
        contents = [content for each in self.records for content in each.contents.values()]
        return digest_bytes(b"tar", repr(notes).encode(), np.array(list(map(len, contents)), np.int64), *contents)

    def read(self) -> Block:
        values = [_record_of(members, self.encoding) for members in self.records]
        return Block(Objects(values), self.files, np.arange(1, len(values) + 1), len(values), self.problems)


class TarSource(Source):
    """A record's line is its number in the archive."""

    portable = True

    def __init__(self, file: InputFile, reading: Reading, stream: ByteStream) -> None:
        super().__init__(file, reading)
        self._stream = stream

    def chunks(self) -> Iterator[Chunk]:
        records: list[_Members] = []
        problems, encoding = Problems(), checked_encoding(self.reading.encoding)
        held = counted = 0
        try:
            for members in _grouped(self._stream, self.file.name, problems):
                if held >= self.reading.shard_bytes and len(records) % self.reading.group == 0:
                    yield _TarChunk(self.file, self._stream.position - counted, records, encoding, ())
                    records, held, counted = [], 0, self._stream.position
                records.append(members)
                held += members.size
        except UnreadableError as error:
            problems.error(self.file.name, len(records) + 1, str(error))
        yield _TarChunk(self.file, (self.size or 0) - counted, records, encoding, tuple(problems))


def _grouped(stream: ByteStream, name: str, problems: Problems) -> Iterator[_Members]:
    """Each record that is known to be whole: damage takes the record before it along, which may lack members."""
    record, unread = None, None
    earlier: dict[str, tuple[str, ...]] = {}  # The extensions of each record so far.
    for member, content in _members(stream):
        folder, slash, base = member.name.removeprefix("./").rpartition("/")
        stem, _, extension = base.partition(".")
        if is_hidden(base) or "__MACOSX" in folder or _METADATA.search(member.name):
            continue
        if not extension:
            unread = unread or member.name
            continue
        if record is None or record.key != folder + slash + stem:
            if record is not None:
                earlier[record.key] = tuple(map(sys.intern, record.contents))
                yield record
            record = _Members(folder + slash + stem)
        if record.key in earlier and extension.lower() not in earlier[record.key]:
            fix = "make the archive with tar --sort=name"
            record.fault = record.fault or f"{quote(member.name)} lies apart from the others of its stem; {fix}"
        _add(record, member, extension.lower(), content)
    if record is not None:
        yield record
    if unread is not None:
        fault = f"the member {quote(unread)} has no extension, and no such member is read"
        problems.warning(name, None, f"{fault}; give each one, as in 7.txt")


def _add(record: _Members, member: tarfile.TarInfo, extension: str, content: bytes) -> None:
    record.size += member.size + _MEMBER_OVERHEAD
    if not member.isfile():
        record.fault = f"{quote(member.name)} is a link or a device; make the archive with tar -h --hard-dereference"
    elif extension in record.contents:
        record.fault = f"{quote(member.name)} comes twice; remove one, or rename it"
    elif record.size > limits.MAX_RECORD_BYTES:
        record.fault = record.fault or too_long(f"record, with {quote(member.name)},")
    record.contents[extension] = content
    if record.fault:
        record.contents.clear()


def _members(stream: ByteStream) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """All but folders, each with its content, which is empty if it is over the limit."""
    file: Any = _Forward(stream.pieces())
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="backslashreplace") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if member.size > _LONGEST_SKIPPED * limits.MAX_RECORD_BYTES:
                    raise endless(f"member, {quote(member.name)},")
                if not member.isdir():
                    is_read = member.isfile() and member.size <= limits.MAX_RECORD_BYTES
                    content = archive.extractfile(member) if is_read else None
                    yield member, content.read() if content else b""
        # `tarfile` takes a missing or damaged header for the end, without a word. The true end is all zeros.
        if len(file.last_read) < tarfile.BLOCKSIZE or any(file.last_read):
            raise tarfile.ReadError("a header or the end mark is missing")
        while rest := file.read(CHUNK_BYTES):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more follows its end mark")
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise UnreadableError(
            f"the tar archive is cut off or damaged ({error}), and nothing from here on can be read;"
            " download or make it again"
        ) from error


class _Forward:
    """Pieces as a file that can only seek forward, which is all that reading members in their order takes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._held, self._position = pieces, bytearray(), 0
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= limits.MAX_RECORD_BYTES + CHUNK_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        while len(self._held) < size and (piece := next(self._pieces, None)) is not None:
            self._held += piece
        self.last_read = bytes(self._held[:size])
        del self._held[:size]
        self._position += len(self.last_read)
        return self.last_read

    def seek(self, position: int, _whence: int = os.SEEK_SET) -> None:
        while position != self._position and self.read(min(position - self._position, CHUNK_BYTES)):
            pass

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position


def _record_of(members: _Members, encoding: str | None) -> dict[str, Any] | BadRecordError:
    if members.fault:
        return BadRecordError(members.fault)
    record: dict[str, Any] = {"__key__": members.key}
    for extension, content in members.contents.items():
        try:
            record[extension] = _decoded(content, extension.rpartition(".")[2], encoding)
        except ValueError as error:
            return BadRecordError(f"{quote(f'{members.key}.{extension}')}: {error}")
    for extension, inner in [member for member in record.items() if isinstance(member[1], dict)]:
        record |= {name: value for name, value in inner.items() if name not in record} | {extension: Spread(inner)}
    return record


def _decoded(content: bytes, kind: str, encoding: str | None) -> Any:
    if kind == "npy":
        try:
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        except Exception as error:  # NumPy parses the header as Python, and so raises nearly every class there is.
            raise ValueError(f"this is no plain NumPy array ({error}); save numbers with np.save") from error
    if kind not in ("txt", "text", "caption", "cls", "json"):
        return content
    if fault := why_not_text(content, encoding):
        raise ValueError(fault)
    codec = codec_of(content, encoding)
    try:
        text = content.decode(codec).removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(undecodable(error, codec)) from None
    if kind == "cls" and not text.strip().removeprefix("-").isdecimal():
        raise ValueError(f"{quote(text)} is not a class's number; write one, or keep the name in a .txt member")
    return int(text) if kind == "cls" else parse_json(text) if kind == "json" else text
