"""What the workers do with a part of the text: survey it, and later make its shard."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from snugbatch.core.problems import count, quote
from snugbatch.core.types import Array
from snugbatch.dialects.parallel.feature_copying import Catalog
from snugbatch.dialects.parallel.opening import Corpus
from snugbatch.dialects.parallel.parts import Dialect, PairPart
from snugbatch.engines.progress import Progress
from snugbatch.engines.tasks import run_tasks
from snugbatch.fields.frames import NO_FEATURES
from snugbatch.fields.vocabulary import count_tokens
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.jobs import Job, ShardDraft


@dataclass
class Survey:
    """What must be known of all the text before any shard can be made."""

    token_counts: dict[str, Counter[str]]
    #: For each part, the feature keys that it uses; and if they are positions, that of its first pair.
    keys: list[list[str]] = field(default_factory=list)
    first_positions: list[int] = field(default_factory=list)

    @property
    def all_keys(self) -> Iterable[str]:
        return dict.fromkeys(chain.from_iterable(self.keys))

    def jobs(self, corpus: Corpus, catalog: Catalog | None) -> Iterator[Job]:
        text, dialect = corpus.text, corpus.dialect
        if catalog is None:
            return (TextJob(part, dialect) for part in text.parts())
        linked = zip(text.parts(), self.keys, self.first_positions, strict=True)
        return (TextJob(part, dialect, catalog.only(keys), first) for part, keys, first in linked)


def survey(corpus: Corpus, *, engine: str, jobs: int | None) -> Survey:
    """Count the tokens of the sides whose vocabulary is to be learnt, and list the features in use."""
    text, dialect, keyed = corpus.text, corpus.dialect, corpus.features is not None
    learnt = [name for name, side in corpus.sides.items() if side is None]
    found, first = Survey({name: Counter() for name in learnt}), 0
    if not (learnt or keyed):
        return found
    paths, wanted = [file.path for file in text.files if file.path], (dialect, learnt, keyed)
    parts = run_tasks(_survey_part, wanted, text.parts(), engine=engine, jobs=jobs, paths=paths, input_bytes=text.size)
    with closing(parts), Progress("reading pairs", text.size) as progress:
        for part in parts:
            for name, counts in part.token_counts.items():
                found.token_counts[name].update(counts)
            found.keys.append([key if isinstance(key, str) else str(first + key) for key in part.keys if key != ""])
            found.first_positions.append(first if any(isinstance(key, int) for key in part.keys) else 0)
            first += part.position_count
            progress.advance(part.size)
    return found


class _PartSurvey(NamedTuple):
    size: int
    token_counts: dict[str, Counter[str]]
    #: The features in use: each a key or, where the input names none, the pair's position within the part.
    keys: list[str | int]
    position_count: int


def _survey_part(wanted: tuple[Dialect, Sequence[str], bool], part: PairPart) -> _PartSurvey:
    dialect, learnt, keyed = wanted
    records, counted = dialect.parse(part)
    present, counts = records.present, {}
    for name in learnt:
        counts[name] = count_tokens(
            records.given[name] if present.all() else records.given[name].take(np.flatnonzero(present))
        )
    keys = list(dict.fromkeys(compress(_keys_or_positions(records, counted), present))) if keyed else []
    return _PartSurvey(part.size, counts, keys, len(counted))


def _keys_or_positions(records: BlockRecords, counted: Array) -> list[str | int]:
    positions = counted.searchsorted(records.block.lines).tolist()
    return [position if key is None else key for key, position in zip(records.given["key"], positions, strict=True)]


@dataclass(frozen=True)
class TextJob(Job):
    part: PairPart
    dialect: Dialect
    #: Of the keys in this part alone, so that its shard outlasts a change to other features. None if there are none.
    catalog: Catalog | None = None
    #: How many pairs come before this part, if positions are keys.
    first_position: int = 0

    @property
    def files(self) -> Sequence[InputFile]:
        return self.part.files

    @property
    def size(self) -> int:
        return self.part.size

    def digests(self) -> Mapping[str, str]:
        return self.part.digests()

    def depends_on(self) -> Sequence[object]:
        return () if self.catalog is None else (self.first_position, vars(self.catalog))

    def read(self) -> list[BlockRecords]:
        records, counted = self.dialect.parse(self.part)
        if self.catalog is not None:
            given = _keys_or_positions(records, counted)
            keys = records.given["key"] = [
                key if isinstance(key, str) else str(self.first_position + key) for key in given
            ]
            for number in np.flatnonzero(records.present).tolist():
                if keys[number] and keys[number] not in self.catalog.stored:
                    records.discard(
                        number, self.catalog.fault(keys[number], is_position=isinstance(given[number], int))
                    )
        return [records]

    def complete(self, shard: ShardDraft) -> None:
        shard.arrange("line")
        columns, [records] = shard.columns, shard.blocks
        columns["line"] = columns["line"].astype(np.uint32)
        if self.dialect.is_sltunet or self.catalog is not None:
            columns["feature_key"] = list(compress(records.given["key"], records.sound))
        if self.catalog is not None:
            stored = [self.catalog.stored[key] if key else (NO_FEATURES, np.inf) for key in columns["feature_key"]]
            columns["feature_row"] = np.array([row for row, _ in stored], np.int64)
            self._warn_of_few_frames(shard, np.array([frames for _, frames in stored], float))

    def _warn_of_few_frames(self, shard: ShardDraft, frames: Array) -> None:
        lengths = shard.columns["source"].lengths
        for row in np.flatnonzero(lengths > frames).tolist():
            tokens, key = count(lengths[row], "token"), quote(shard.columns["feature_key"][row])
            message = (
                f"the source has {tokens}, but the features {key} have only {count(int(frames[row]), 'frame')}, so CTC"
                " cannot align them; check that they belong together"
            )
            shard.problems.warning(self.files[0].name, int(shard.columns["line"][row]), message)
        shard.problems.sort(key=lambda problem: problem.line or 0)
