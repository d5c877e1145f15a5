"""Cutting parts further where records only name their content, as the lines of a manifest of sound files do.

A shard is made in memory, and a few megabytes of such lines may stand for many gigabytes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from snugbatch.core.digests import digest_json
from snugbatch.core.problems import Problems
from snugbatch.inputs.blocks import ArrowBlock, Block, RecordBlock
from snugbatch.inputs.sources import Part, Source

#: About how many bytes a record brings in from other files. Their sizes must not decide which shards there are.
Weigh = Callable[[Any], float]

_FEWEST_RECORDS = 8


class WeighedSource(Source):
    def __init__(self, source: Source, weighers: Sequence[Weigh]) -> None:
        super().__init__(source.file, source.cutting)
        self._source, self._weighers = source, weighers

    @property
    def sequential(self) -> bool:
        return self._source.sequential

    def parts(self) -> Iterator[Part]:
        for part in self._source.parts():
            if len(bounds := self._bounds(part.read(Problems()))) <= 2:
                yield part
                continue
            for start, stop in pairwise(bounds):
                size = part.size * stop // bounds[-1] - part.size * start // bounds[-1]
                yield _Run(part.file, size, part, start, stop)

    def _bounds(self, block: Block) -> list[int]:
        if not any(self._weights(_sliced(block, 0, _FEWEST_RECORDS))):  # Its records hold their content.
            return []
        bounds, held = [0], 0.0
        for number, weight in enumerate(self._weights(block)):
            if held >= self.cutting.part_bytes and number - bounds[-1] >= _FEWEST_RECORDS:
                bounds.append(number)
                held = 0
            held += weight
        return [*bounds, len(block)]

    def _weights(self, block: Block) -> list[float]:
        weights = [0.0] * len(block)
        for number, record in replace(block, lines=np.arange(len(block))).records(Problems()):
            weights[number] = sum(weigh(record) for weigh in self._weighers)
        return weights


@dataclass(frozen=True, eq=False)
class _Run(Part):
    """Some of a part's records. Lines count from the part's start, so only its last run moves them on."""

    whole: Part
    start: int
    stop: int

    def digest(self) -> str:
        return digest_json([self.whole.digest(), self.start, self.stop])

    def read(self, problems: Problems) -> Block:
        block = self.whole.read(Problems() if self.start else problems)
        return replace(_sliced(block, self.start, self.stop), line_count=block.line_count * (self.stop == len(block)))


def _sliced(block: Block, start: int, stop: int) -> Block:
    lines = block.lines[start:stop]
    if isinstance(block, RecordBlock):
        return replace(block, lines=lines, values=block.values[start:stop])
    if isinstance(block, ArrowBlock):
        return replace(block, lines=lines, table=block.table[start:stop])
    return replace(block, lines=lines, starts=block.starts[start:stop], ends=block.ends[start:stop])
