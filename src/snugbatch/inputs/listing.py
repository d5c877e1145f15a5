"""Records that are listed one by one and only name their content: a folder's photos, a manifest's clips.

A few megabytes of them may stand for many gigabytes, and a shard is made in memory. So they are cut by their weight.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from snugbatch.core.digests import digest_bytes
from snugbatch.core.findings import Findings
from snugbatch.inputs.blocks import Block, Objects
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.sources import Chunk, Reading, Source

T = TypeVar("T")

#: Runs in the worker, and gives a chunk's records with the content that they name, as from a database. It pickles.
Fetch = Callable[[list[Any]], list[Any]]


class Entry(NamedTuple):
    """A record with its place. It is plain data, with no absolute path, or a `BadRecordError` if it is unreadable."""

    file: InputFile
    #: 0 for a record that is a whole file.
    line: int
    record: Any
    #: As for `Content`.
    untyped: bool = False
    delimiter: str = ""


class ListedSource(Source):
    """`entries` lists the records, and notes in the findings that it is given what concerns no single one.

    `weigh` gives about how many bytes a record stands for. If the records have a `name`, those decide where a chunk
    ends, so that a new record changes its own chunk and leaves the others be.
    """

    def __init__(
        self,
        file: InputFile,
        reading: Reading,
        entries: Callable[[Findings], Iterable[Entry]],
        weigh: Callable[[Entry], float],
        *,
        name: Callable[[Entry], str] | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        super().__init__(file, reading)
        self._entries, self._weigh, self._name, self._fetch = entries, weigh, name, fetch

    @property
    def size(self) -> None:
        return None

    def chunks(self) -> Iterator[Chunk]:
        self.found = Findings()
        for run, weight in runs(self._entries(self.found), self._weigh, self.reading.shard_bytes, self._name):
            yield ListedChunk.of(run, weight, self.file, self._fetch)


@dataclass(frozen=True, eq=False)
class ListedChunk(Chunk):
    entries: Sequence[Entry]
    fetch: Fetch | None

    @classmethod
    def of(cls, entries: Sequence[Entry], size: int, file: InputFile, fetch: Fetch | None = None) -> Self:
        """Within one file, lines count from the first entry's, so that a line added further up changes nothing."""
        is_one_file = bool(entries) and all(entry.file == entries[0].file and entry.line for entry in entries)
        before = entries[0].line - 1 if is_one_file else 0
        return cls(entries[0].file if entries else file, size, entries, fetch, lines_before=before)

    @property
    def files(self) -> Sequence[InputFile]:
        return [file for file, _ in groupby(entry.file for entry in self.entries)] or [self.file]

    def digest(self) -> str:
        pickler = pickle.Pickler(pickled := io.BytesIO(), protocol=4)
        pickler.fast = True  # Otherwise the bytes depend on which values happen to be the same object.
        pickler.dump((self._rows_per_file, self._content.untyped, self._content.records))
        return digest_bytes(self._lines, pickled.getbuffer())

    def read(self) -> Block:
        return Block(self._content, self.files, self._lines, rows_per_file=self._rows_per_file)

    @property
    def _lines(self) -> Any:
        return np.array([entry.line for entry in self.entries], np.int64) - (self.lines_before or 0)

    @property
    def _rows_per_file(self) -> list[int]:
        return [len(list(run)) for _, run in groupby(entry.file for entry in self.entries)]

    @cached_property
    def _content(self) -> Objects:
        records = [entry.record for entry in self.entries]
        untyped, delimiter = max(((entry.untyped, entry.delimiter) for entry in self.entries), default=(False, ""))
        return Objects(self.fetch(records) if self.fetch else records, untyped, delimiter)


def entries_of(source: Source, found: Findings) -> Iterator[Entry]:
    """Read any source here, record by record. Its problems go into `found`."""
    for _, block, lines_before in blocks_of(source):
        yield from entries_in(block, lines_before, found)
    found.absorb(source.found)


def blocks_of(source: Source) -> Iterator[tuple[Chunk, Block, int]]:
    """Read each chunk here, and give it with its block and the lines before it."""
    counted = 0
    for chunk in source.chunks():
        before = counted if chunk.lines_before is None else chunk.lines_before
        yield chunk, (block := chunk.read()), before
        counted = before + block.line_count


def entries_in(block: Block, lines_before: int, found: Findings) -> Iterator[Entry]:
    """The records of a block that nobody has read yet. Its problems go into `found`."""
    found.absorb(block.found, lines_before)
    places = zip(block.file_numbers.tolist(), block.lines.tolist(), strict=True)
    for (number, line), record in zip(places, block.content.values(), strict=True):
        yield Entry(block.files[number], line and line + lines_before, record, block.content.untyped, block.delimiter)


def runs(
    items: Iterable[T], weigh: Callable[[T], float], mean_weight: int, name: Callable[[T], str] | None = None
) -> Iterator[tuple[list[T], int]]:
    """Cut items into at least one run, in order, and give each with its weight.

    With names this is content-defined chunking: an item's name decides whether a run ends with it.
    """
    run: list[T] = []
    held, is_first = 0.0, True
    for item in items:
        run.append(item)
        held += (weight := weigh(item))
        if name is None:
            ends = held >= mean_weight
        else:
            ends = held >= 3 * mean_weight or _scattered(name(item)) < weight / mean_weight
        if ends:
            yield run, int(held)
            run, held, is_first = [], 0.0, False
    if run or is_first:
        yield run, int(held)


def _scattered(name: str) -> float:
    """From 0 to 1. A checksum is linear, so numbered names would fall in step; the multiplication breaks that up."""
    return (zlib.crc32(name.encode(errors="surrogatepass")) * 0x9E3779B1 & 0xFFFFFFFF) / 2**32
