"""The text to train on, and counting its words on all cores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from snugbatch.bpe.training.counting import Counter, Words
from snugbatch.core.columns import to_arrow, to_ragged
from snugbatch.core.findings import DOUBTED, Findings
from snugbatch.core.problems import BadRecordError, DataError, Problems, encodable, quote
from snugbatch.core.ragged import Ragged
from snugbatch.engines.progress import Progress
from snugbatch.engines.tasks import run_tasks, worker_count
from snugbatch.inputs.blocks import BARE, Block
from snugbatch.inputs.opening import find_inputs, open_records
from snugbatch.inputs.records import find_key, list_keys
from snugbatch.inputs.sources import Chunk, Reading, Source

# This much text is counted in less time than it takes to start workers.
_BYTES_BEFORE_WORKERS = 64 << 20
_TEXT = "text"
_DIALOGUE_FIELDS = ("prompt", "completion", "messages", "content")


class _Outcome(NamedTuple):
    """What became of one chunk."""

    source: int
    size: int
    lines_before: int | None
    line_count: int
    found: Findings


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
        keys = (_TEXT, *_DIALOGUE_FIELDS) if field is None else (field,)
        reading = Reading(encoding=encoding, document=document, keys=keys)
        sources = [] if files is None else find_inputs(files, reading).open()
        return cls(sources if texts is None else [*sources, open_records(texts, reading)], field, skip_bad)

    def blocks(self) -> Iterator[Ragged]:
        """All the texts as rows of UTF-8, on this thread. The problems are raised at the end."""
        outcomes = []
        for source, chunk in self._chunks():
            texts, outcome = _read(source, chunk, self.field)
            outcomes.append(outcome)
            yield texts
        self._settle(outcomes)

    def count_words(self, pattern: str, engine: str, jobs: int | None) -> Words:
        workers = worker_count(engine, jobs)
        counter, outcomes, chunks = Counter(), [], self._chunks()
        sizes = [source.size for source in self.sources]
        with Progress("Counting words", None if None in sizes else sum(filter(None, sizes))) as progress:
            bytes_read = 0
            for source, chunk in chunks if engine == "local" else ():
                texts, outcome = _read(source, chunk, self.field)
                counter.add_text(pattern, texts.values, texts.offsets[:-1], texts.offsets[1:])
                outcomes.append(outcome)
                progress.advance(outcome.size)
                bytes_read += len(texts.values)
                if workers > 1 and bytes_read >= _BYTES_BEFORE_WORKERS:
                    break
            paths = [source.file.path for source in self.sources if source.file.path and not source.sequential]
            counted = run_tasks(_count_chunk, (pattern, self.field), chunks, engine=engine, jobs=jobs, paths=paths)
            with closing(counted):
                for words, outcome in counted:
                    counter.add_words(words)
                    outcomes.append(outcome)
                    progress.advance(outcome.size)
        self._settle(outcomes)
        return counter.words()

    def _chunks(self) -> Iterator[tuple[int, Chunk]]:
        return ((number, chunk) for number, source in enumerate(self.sources) for chunk in source.chunks())

    def _settle(self, outcomes: Iterable[_Outcome]) -> None:
        found, counted = Findings(), [0] * len(self.sources)
        for outcome in outcomes:
            before = counted[outcome.source] if outcome.lines_before is None else outcome.lines_before
            found.absorb(outcome.found, before)
            counted[outcome.source] = before + outcome.line_count
        for source in self.sources:
            found.absorb(source.found)
        for message, tally in found.tallies.get(DOUBTED, {}).items():
            found.warn(tally, message)
        if found.refusal:
            raise DataError(found.refusal, found.problems)
        problems = Problems(replace(each, severity="warning") if self.skip_bad else each for each in found.problems)
        if problems.errors:
            raise DataError("Mend these, or go on without them with --skip-bad (skip_bad=True).", problems)
        problems.settle()


def _count_chunk(settings: tuple[str, str | None], task: tuple[int, Chunk]) -> tuple[Words, _Outcome]:
    pattern, field = settings
    texts, outcome = _read(*task, field)
    counter = Counter()
    counter.add_text(pattern, texts.values, texts.offsets[:-1], texts.offsets[1:])
    return counter.words(), outcome


def _read(source: int, chunk: Chunk, field: str | None) -> tuple[Ragged, _Outcome]:
    block = chunk.read()
    texts = to_ragged(_texts_of(block, field))
    return texts, _Outcome(source, chunk.size, chunk.lines_before, block.line_count, block.close())


def _texts_of(block: Block, field: str | None) -> pa.Array:
    for key in (BARE, field or _TEXT):
        if (column := block.plain_column(key)) is not None and column.type == pa.large_string():
            return column
    texts = []
    for row, record in block.rows():
        try:
            parts = _turns_in(record.value) if field is None else [record.value]
            texts += [_text_in(part, field or _TEXT) for part in parts]
        except BadRecordError as error:
            block.reject(row, str(error))
    return to_arrow(texts)


def _turns_in(value: Any) -> list[Any]:
    """A dialogue's prompts, completions and messages, or else the record itself."""
    if not isinstance(value, dict) or find_key(value, _TEXT):
        return [value]
    parts = [value[key] for wanted in _DIALOGUE_FIELDS if (key := find_key(value, wanted))]
    turns = [turn for part in parts if part is not None for turn in (part if isinstance(part, list) else [part])]
    return [text for turn in turns for text in _turns_in(turn)] if parts else [value]


def _text_in(record: Any, field: str) -> str:
    value, place = record, "the record"
    if isinstance(record, dict):
        if (key := find_key(record, field)) is None:
            raise BadRecordError(
                f"there is no field {quote(field)} (found: {list_keys(record)});"
                " name the one that holds the text with --field (field=)"
            )
        value, place = record[key], f"the field {quote(field)}"
    if not isinstance(value, str):
        raise BadRecordError(f"{place} is {quote(value)}, not a string; mend or remove the record")
    return encodable(value, place)
