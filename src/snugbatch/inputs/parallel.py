"""Two inputs that pair up line by line, as one source of records with the keys "source" and "target"."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core.columns import as_strings
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import file_size
from snugbatch.core.findings import Findings
from snugbatch.core.problems import Problem, Problems, count, quote
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_rows import Columns
from snugbatch.inputs.blocks import Block
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.opening import open_records
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.text import read_stretches

SIDES = ("source", "target")

_MISMATCHED = "any pair may be mismatched, so skipping bad ones would not help"


class ParallelFiles(Source):
    """Two text files, cut at the same lines. Either may end in further blank lines."""

    def __init__(self, source: InputFile, target: InputFile, reading: Reading) -> None:
        super().__init__(source, reading)
        self._target = target

    @property
    def size(self) -> int:
        return sum(file_size(file.location) for file in (self.file, self._target) if file.location)

    def chunks(self) -> Iterator[Chunk]:
        self.found = Findings()
        feeds = [_Feed(file, self.reading) for file in (self.file, self._target)]
        before, size_left = 0, self.size
        while True:
            source_ends, target_ends = (_line_ends(feed.held) for feed in feeds)
            paired = min(len(source_ends), len(target_ends))
            sizes = source_ends[:paired] + target_ends[:paired]
            lines = min(paired, int(sizes.searchsorted(self.reading.shard_bytes)) + 1)
            texts = [
                feed.take(int(ends[lines - 1]) if lines else 0)
                for feed, ends in zip(feeds, (source_ends, target_ends), strict=True)
            ]
            problems = [problem.shifted(-before) for feed in feeds for problem in feed.take_problems(before + lines)]
            is_last = not all(feed.held for feed in feeds)
            size = size_left if is_last else min(sum(map(len, texts)), size_left)
            yield _ParallelChunk(self.file, size, self._target, texts, problems, lines_before=before)
            before, size_left = before + lines, size_left - size
            if is_last:
                break
        longer, shorter = feeds if feeds[0].held else feeds[::-1]
        if not longer.rest_is_blank():
            counts = f"{longer.name} has {count(longer.lines, 'line')}, but {shorter.name} has {shorter.lines:,}"
            fix = "each line of the one must pair with that line of the other, so look for one that is missing or stray"
            self.found.problems.error(longer.name, shorter.lines + 1, f"this line has no mate; {fix}")
            self.found.problems += longer.problems
            self.found.refusal = f"{counts}; {_MISMATCHED}"


class _Feed:
    """Holds a shard's worth of a file's next lines, until it runs out. A line that cannot be read is left empty."""

    def __init__(self, file: InputFile, reading: Reading) -> None:
        assert file.location is not None
        self.name, self.problems, self.held, self.lines = file.name, Problems(), bytearray(), 0
        self._stretches = read_stretches(file.location, file.name, self.problems, encoding=reading.encoding)
        self._enough = reading.shard_bytes
        self._fill()

    def take(self, size: int) -> bytes:
        taken = bytes(memoryview(self.held)[:size])
        del self.held[:size]
        self._fill()
        return taken

    def take_problems(self, last_line: int) -> list[Problem]:
        due = [problem for problem in self.problems if (problem.line or 0) <= last_line]
        del self.problems[: len(due)]
        return due

    def rest_is_blank(self) -> bool:
        """Read to the end, so that `lines` is final."""
        is_blank = True
        while rest := self.take(len(self.held)):
            is_blank = is_blank and rest.decode().isspace()
        return is_blank and not self.problems

    def _fill(self) -> None:
        while len(self.held) < self._enough:
            first, text = next(self._stretches, (0, b""))
            last_unread = first - 1 if text else max((problem.line or 0 for problem in self.problems), default=0)
            text = b"\n" * (last_unread - self.lines) + text
            if not text:
                return
            self.held += text
            self.lines += len(_line_ends(text))


def _line_ends(text: bytes | bytearray) -> Array:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1


@dataclass(frozen=True, eq=False)
class _ParallelChunk(Chunk):
    target: InputFile
    texts: Sequence[bytes]
    problems: Sequence[Problem]

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.file, self.target]

    def digest(self) -> str:
        faults = [(problem.file == self.file.name, problem.line, problem.message) for problem in self.problems]
        return digest_bytes(digest_json(faults).encode(), *self.texts)

    def read(self) -> Block:
        sides = list(map(_as_rows, self.texts))
        lines = np.arange(1, (line_count := len(sides[0])) + 1)
        if self.problems:
            lines = np.setdiff1d(lines, [problem.line or 0 for problem in self.problems])
            sides = [side.take(lines - 1) for side in sides]
        table = pa.Table.from_arrays(list(map(as_strings, sides)), SIDES)
        return Block(Columns(table), [self.file], lines, line_count, self.problems)


def _as_rows(text: bytes) -> Ragged:
    ends = np.append(0, _line_ends(text))
    return Ragged(np.frombuffer(text.replace(b"\n", b""), np.uint8), ends - np.arange(len(ends)))


class ParallelTexts(Source):
    """Two iterables of texts from Python."""

    def __init__(self, sources: Iterable[Any], targets: Iterable[Any], reading: Reading) -> None:
        super().__init__(InputFile(None, "<records>"), reading)
        self._sides = sources, targets
        self.repeatable = not any(isinstance(side, Iterator) for side in self._sides)

    def chunks(self) -> Iterator[Chunk]:
        self.found = Findings()
        return open_records(self._records(), self.reading).chunks()

    def _records(self) -> Iterator[dict[str, Any]]:
        ended = object()
        for number, pair in enumerate(zip_longest(*self._sides, fillvalue=ended)):
            for side, text in zip(SIDES, pair, strict=True):
                if text is ended:
                    message = f"the {side} ends after {count(number, 'text')}, and the other side goes on"
                    self.found.problems.error(self.file.name, number + 1, f"{message}; give each text its mate")
                    self.found.refusal = _MISMATCHED
                    return
                if isinstance(text, os.PathLike) or (not number and isinstance(text, str) and os.path.isfile(text)):
                    raise TypeError(f"{side} must be one file or an iterable of texts, but it lists {quote(text)}")
            yield dict(zip(SIDES, pair, strict=True))
