"""Many small files, read several to a chunk."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from snugbatch.core import limits
from snugbatch.core.digests import digest_bytes
from snugbatch.core.findings import Findings
from snugbatch.core.problems import Problems
from snugbatch.core.ragged import offsets_of
from snugbatch.inputs.blocks import Block, Objects
from snugbatch.inputs.compression import ByteStream, UnreadableError
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.formats import binary_format
from snugbatch.inputs.listing import entries_of, runs
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.spans import as_array
from snugbatch.inputs.text_files import content_of, open_text, sound_records

SMALL_BYTES = 256 << 10
_FILES_A_BUNDLE = 256

OpenFile = Callable[[InputFile, Reading], Source]


class BundleSource(Source):
    """The files' names decide where a chunk ends, so that a new file changes its own chunk and no other."""

    sequential = False

    def __init__(self, sizes: Mapping[InputFile, int], reading: Reading, open_file: OpenFile) -> None:
        super().__init__(next(iter(sizes)), reading)
        self._sizes, self._open_file = sizes, open_file

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def chunks(self) -> Iterator[Chunk]:
        full = self.reading.shard_bytes
        least = full / _FILES_A_BUNDLE
        for run, _ in runs(self._sizes.items(), lambda each: max(each[1], least), full, lambda each: each[0].name):
            files, sizes = zip(*run, strict=True)
            yield _Bundle(files[0], sum(sizes), files, self.reading, self._open_file, lines_before=0)


@dataclass(frozen=True, eq=False)
class _Bundle(Chunk):
    members: Sequence[InputFile]
    reading: Reading
    open_file: OpenFile

    @property
    def files(self) -> Sequence[InputFile]:
        return self.members

    def digest(self) -> str:
        contents = [raw.held if raw.held is not None else b"".join(raw.pieces()) for raw in self._streams]
        how = [raw.suffix for raw in self._streams], self.reading.document, self.reading.encoding, self.reading.as_table
        return digest_bytes(repr((how, list(map(len, contents)))).encode(), *contents)

    def read(self) -> Block:
        with suppress(UnreadableError):
            if (block := self._as_one_text()) is not None:
                return block
        found = Findings()
        listed = [list(entries_of(self.open_file(file, self.reading), found)) for file in self.files]
        entries = [entry for own in listed for entry in own]
        content = Objects([entry.record for entry in entries], all(entry.untyped for entry in entries))
        lines = np.array([entry.line for entry in entries], np.int64)
        block = Block(content, self.files, lines, rows_per_file=list(map(len, listed)))
        block.found.absorb(found)
        return block

    @cached_property
    def _streams(self) -> list[ByteStream]:
        return [ByteStream(file.location or "", SMALL_BYTES) for file in self.files]

    def _as_one_text(self) -> Block | None:
        """The quick way, for files that are all plain text or all JSON."""
        problems, texts, bounds, formats = Problems(), [], [], set()
        for file, raw in zip(self.files, self._streams, strict=True):
            if binary_format(raw):
                return None
            stream, syntax = open_text(raw, self.reading)
            formats.add(syntax.format.split()[0])
            if "table" in formats or len(formats) > 1:
                return None
            text = stream.whole(limits.MAX_RECORD_BYTES)
            if syntax.format == "json array":
                text = text.replace(b"[", b" ", 1)
            text, own = sound_records(text, syntax, file, problems, is_last=True)
            texts.append(text)
            bounds.append(own)
        starts, ends, lines, _ = zip(*bounds, strict=True)
        counts = list(map(len, lines))
        shifts = np.repeat(offsets_of(list(map(len, texts)))[:-1], counts)
        data = as_array(b"".join(texts))
        content = content_of(syntax, data, np.concatenate(starts) + shifts, np.concatenate(ends) + shifts)
        return Block(content, self.files, np.concatenate(lines), problems=problems, rows_per_file=counts)
