"""Sharing a build's input out among workers. Which shards there are depends on the input alone."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from snugbatch.building.schema import Schema
from snugbatch.core.findings import Findings
from snugbatch.core.types import Array
from snugbatch.engines.tasks import SMALL_INPUT_BYTES
from snugbatch.inputs.arrow_rows import ArrowChunk, ArrowRows
from snugbatch.inputs.blocks import Block, as_objects
from snugbatch.inputs.listing import ListedChunk, ListedSource, blocks_of, entries_in, runs
from snugbatch.inputs.sources import Chunk, Source

_HEAD_BYTES = 256 << 10
_FEWEST_RECORDS = 8


def tasks_of(sources: Sequence[Source], workers: int) -> Iterator[Chunk | Source]:
    """Chunks, or whole sources where unpacking so many of them here would keep the workers waiting."""
    are_many = _are_many_streamed(sources, workers)
    for source in sources:
        yield from [source] if source.portable and are_many else source.chunks()


def total_size(sources: Sequence[Source]) -> int | None:
    sizes = [source.size for source in sources]
    return None if None in sizes else sum(filter(None, sizes))


def suits_threads(sources: Sequence[Source], schema: Schema, workers: int) -> bool:
    """Whether the work is for kernels, judged by the head of the largest input. A wrong guess costs only time."""
    size = total_size(sources) or 0
    if (
        workers == 1
        or size < max(SMALL_INPUT_BYTES, _HEAD_BYTES * len(sources))
        or _are_many_streamed(sources, workers)
    ):
        return False
    if not all(field.suits_threads for field in schema.fields.values()):
        return False
    values = schema.values(_head(max(sources, key=lambda source: source.size or 0)))
    return not any(isinstance(own, list) for own in values.values())


def weighed(sources: Sequence[Source], schema: Schema) -> Sequence[Source]:
    """The sources, cut further if their records name files, as far as the head of the first one shows."""
    if not any(field.takes_paths for field in schema.fields.values()) or not sources:
        return sources
    if isinstance(sources[0], ListedSource) or (
        sources[0].repeatable and not _weights(_head(sources[0]), schema).any()
    ):
        return sources
    return [_Weighed(source, schema) for source in sources]


def repeatable(sources: Sequence[Source]) -> Sequence[Source]:
    """The sources, with those that can be read only once held in memory."""
    return [source if source.repeatable else _Held(source) for source in sources]


class _Weighed(Source):
    def __init__(self, source: Source, schema: Schema) -> None:
        super().__init__(source.file, source.reading)
        self._source, self._schema, self.repeatable = source, schema, source.repeatable

    @property
    def size(self) -> None:
        return None

    def chunks(self) -> Iterator[Chunk]:
        self.found, shard_bytes = Findings(), self.reading.shard_bytes
        for chunk, block, lines_before in blocks_of(self._source):
            unread = copy.copy(block)
            unread.found = copy.deepcopy(block.found)
            weights = _weights(block, self._schema)
            if weights.sum() <= shard_bytes:
                yield replace(chunk, lines_before=lines_before)
                continue
            capped = np.minimum(weights, shard_bytes / _FEWEST_RECORDS).tolist()
            yield from self._parts(unread, lines_before, runs(range(len(block)), capped.__getitem__, shard_bytes))
        self.found.absorb(self._source.found)

    def _parts(self, block: Block, lines_before: int, cuts: Iterable[tuple[list[int], int]]) -> Iterator[Chunk]:
        """A chunk for each run of rows. Arrow's stay Arrow's, since Python's numbers would lose their types."""
        if isinstance(block.content, ArrowRows):
            self.found.absorb(block.found, lines_before)
            for rows, weight in cuts:
                part = ArrowChunk.of(block.files[0], block.content.rows.slice(rows[0], len(rows)))
                yield replace(part, size=weight, lines_before=lines_before + rows[0])
        else:
            entries = list(entries_in(block, lines_before, self.found))
            for rows, weight in cuts:
                yield ListedChunk.of([entries[row] for row in rows], weight, self.file)


class _Held(Source):
    def __init__(self, source: Source) -> None:
        super().__init__(source.file, source.reading)
        self._chunks, self.found = list(source.chunks()), source.found

    def chunks(self) -> Iterator[Chunk]:
        return iter(self._chunks)


def _are_many_streamed(sources: Sequence[Source], workers: int) -> bool:
    return sum(source.portable for source in sources) >= 2 * workers


def _head(source: Source) -> Block:
    source = copy.copy(source)
    source.reading = replace(source.reading, shard_bytes=_HEAD_BYTES, group=1)
    return next(source.chunks()).read()


def _weights(block: Block, schema: Schema) -> Array:
    records = len(block)  # `convert` may make more of them, or fewer.
    values, weights = schema.values(block), np.zeros(len(block))
    for name, field in schema.fields.items():
        if field.takes_paths and (isinstance(values[name], list) or "string" in str(getattr(values[name], "type", ""))):
            weights += [field.linked_bytes(value) for value in as_objects(values[name])]
    return np.bincount(block.origins, weights, records)
