"""The text to train on, and counting its words on all cores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from snugbatch.bpe.training.counting import Counter, Words
from snugbatch.core.problems import DataError, Problem, Problems
from snugbatch.engines.progress import Progress
from snugbatch.engines.tasks import run_tasks, worker_count
from snugbatch.inputs.blocks import Block, RecordBlock, TextBlock
from snugbatch.inputs.names import find_field
from snugbatch.inputs.opening import open_records, open_sources
from snugbatch.inputs.sources import Part, Source
from snugbatch.inputs.texts import DEFAULT_FIELD, texts_of

# This much text is counted in less time than it takes to start workers.
_BYTES_BEFORE_WORKERS = 64 << 20
_DIALOGUE_FIELDS = ("prompt", "completion", "messages", "content")


class _Reading(NamedTuple):
    """What became of one part."""

    source: int
    size: int
    line_count: int
    problems: Problems


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[Source]
    field: str | None
    skip_bad: bool

    @classmethod
    def open(
        cls, files: Any, texts: Any, field: str | None, document: Any, encoding: str | None, skip_bad: bool
    ) -> "Corpus":
        if files is None and texts is None:
            raise ValueError("there is nothing to train on; give files or texts")
        sources = [] if files is None else open_sources(files, document=document, encoding=encoding, field=field)
        return cls(sources if texts is None else [*sources, open_records(texts)], field, skip_bad)

    def blocks(self) -> Iterator[TextBlock]:
        """All the text, on this thread. The problems are raised at the end."""
        readings = []
        for source, part in self._parts():
            block, reading = _read(source, part, self.field)
            readings.append(reading)
            yield block
        self._settle(readings)

    def count_words(self, pattern: str, engine: str, jobs: int | None) -> Words:
        workers = worker_count(engine, jobs)
        counter, readings, parts = Counter(), [], self._parts()
        sizes = [source.size for source in self.sources]
        with Progress("Counting words", None if None in sizes else sum(filter(None, sizes))) as progress:
            bytes_read = 0
            for source, part in parts if engine == "local" else ():
                block, reading = _read(source, part, self.field)
                counter.add_text(pattern, block.data, block.starts, block.ends)
                readings.append(reading)
                progress.advance(reading.size)
                bytes_read += len(block.data)
                if workers > 1 and bytes_read >= _BYTES_BEFORE_WORKERS:
                    break
            paths = [source.file.path for source in self.sources if source.file.path and not source.sequential]
            counted = run_tasks(_count_part, (pattern, self.field), parts, engine=engine, jobs=jobs, paths=paths)
            with closing(counted):
                for words, reading in counted:
                    counter.add_words(words)
                    readings.append(reading)
                    progress.advance(reading.size)
        self._settle(readings)
        return counter.words()

    def _parts(self) -> Iterator[tuple[int, Part]]:
        return ((number, part) for number, source in enumerate(self.sources) for part in source.parts())

    def _settle(self, readings: Iterable[_Reading]) -> None:
        found: list[Problem] = []
        lines_before = [0] * len(self.sources)
        for reading in readings:
            found += [problem.shifted(lines_before[reading.source]) for problem in reading.problems]
            lines_before[reading.source] += reading.line_count
        problems = Problems(replace(problem, severity="warning") if self.skip_bad else problem for problem in found)
        if problems.errors:
            raise DataError("Mend these, or go on without them with --skip-bad (skip_bad=True).", problems)
        problems.settle()


def _count_part(settings: tuple[str, str | None], task: tuple[int, Part]) -> tuple[Words, _Reading]:
    pattern, field = settings
    block, reading = _read(*task, field)
    counter = Counter()
    counter.add_text(pattern, block.data, block.starts, block.ends)
    return counter.words(), reading


def _read(source: int, part: Part, field: str | None) -> tuple[TextBlock, _Reading]:
    problems = Problems()
    block = part.read(problems)
    if field is None and not isinstance(block, TextBlock) and _holds_dialogues(block):
        block = _turns_of(block, problems)
    return texts_of(block, field, problems), _Reading(source, part.size, block.line_count, problems)


def _holds_dialogues(block: Block) -> bool:
    _, first = next(block.records(Problems()), (0, None))
    return isinstance(first, dict) and not any(turn is first for turn in _turns_in(first))


def _turns_of(block: Block, problems: Problems) -> RecordBlock:
    """Prompts, completions and messages as records of their own."""
    turns = [(line, turn) for line, record in block.records(problems) for turn in _turns_in(record)]
    lines = np.array([line for line, _ in turns], np.int64)
    return RecordBlock(block.file, lines, block.line_count, [turn for _, turn in turns])


def _turns_in(value: Any) -> list[Any]:
    if not isinstance(value, dict) or find_field(value, DEFAULT_FIELD):
        return [value]
    parts = [value[name] for wanted in _DIALOGUE_FIELDS if (name := find_field(value, wanted))]
    turns = [turn for part in parts if part is not None for turn in (part if isinstance(part, list) else [part])]
    return [text for turn in turns for text in _turns_in(turn)] if parts else [value]
