"""Building a store of tokens."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from snugbatch.building.build import Build
from snugbatch.building.bundles import bundles
from snugbatch.building.jobs import Finished, Job, Made, Task
from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.problems import Problems
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.datasets.tokens import internlm
from snugbatch.datasets.tokens.rules import Rules
from snugbatch.datasets.tokens.samples import BlockReader, Samples
from snugbatch.fields.marks import count_targets, unmarked
from snugbatch.fields.tokenizing.encoders import BytesEncoder, OwnEncoder
from snugbatch.inputs.blocks import Block, JsonBlock
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.parts import Part, Source
from snugbatch.inputs.sources import Cutting
from snugbatch.inputs.text_parts import TextSource

# With more small files than this, several share a shard. Otherwise each file has its own, which a change then spares.
_MANY_FILES = 1000
_SMALL_BYTES = 256 << 10
_FILES_A_BUNDLE = 256


@dataclass(frozen=True)
class Meta:
    """An InternLM meta to check, with the hash of its content."""

    file: InputFile
    digest: str


@dataclass(frozen=True)
class TokensJob(Job):
    """One part of a large input, or several small files whole."""

    parts: Sequence[Part]
    meta: Meta | None = None

    @property
    def files(self) -> list[InputFile]:
        return [part.file for part in self.parts]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def digests(self) -> dict[str, str]:
        digests = {part.file.name: part.digest() for part in self.parts}
        if self.meta is not None:
            digests[self.meta.file.name] = digest_json([self.meta.digest, self.parts[0].offset])
        return digests

    def make(self, shared: Rules, problems: Problems) -> Made:
        info: dict[str, Any] = {"sources": []}
        values, lengths, lines = [], [], []
        for part in self.parts:
            found = Problems()
            block = part.read(found)
            samples = BlockReader(block, shared, found).samples()
            problems.extend(sorted(found, key=lambda problem: problem.line or 0))
            if self.meta is not None and part.offset is not None and isinstance(block, JsonBlock):
                counts = _record_lengths(block, samples, shared)
                info["meta"] = internlm.compare_meta(self.meta.file, part.offset, block.starts + part.offset, counts)
            firsts = np.arange(0, len(samples.ids), shared.group)
            values.append(samples.ids.values)
            lengths.append(np.diff(samples.ids.offsets[firsts], append=len(samples.ids.values)))
            lines.append(block.lines[samples.records[firsts]])
            info["sources"].append([part.file.name, len(firsts)])
        ids = Ragged.from_lengths(values[0] if len(values) == 1 else np.concatenate(values), np.concatenate(lengths))
        columns, info["max_id"] = _columns(ids, shared.dtype)
        info["masked"] = "loss" in columns
        columns["line"] = _narrowest(np.concatenate(lines))
        return Made(columns, info, block.line_count if len(self.parts) == 1 else 0)


@dataclass(frozen=True)
class _WholeFile:
    """The jobs of one file, for a worker to make as it reads."""

    source: Source
    meta: Meta | None

    def __iter__(self) -> Iterator[TokensJob]:
        return (TokensJob([part], self.meta) for part in self.source.parts())


def build_tokens(build: Build, sources: Sequence[Source], metas: Mapping[str, InputFile], rules: Rules) -> None:
    hashed = {name: Meta(file, digest_file(file.path)) for name, file in metas.items() if file.path is not None}
    sizes = [source.size for source in sources]
    total_bytes = None if None in sizes else sum(filter(None, sizes))
    compiled = build.workers > 1 and _is_work_for_kernels(sources, rules, build.workers)
    finished = build.run(_tasks(sources, hashed, build.workers), rules, total_bytes=total_bytes, compiled=compiled)
    _check_metas(finished, metas, build.problems)
    encoder, conventions = rules.encoder, rules.conventions
    info = {
        "eos_id": _first_given(rules.eos, conventions.eos_id, *conventions.suffix[-1:]),  # BERT has only its [SEP].
        "pad_id": _first_given(conventions.pad_id, conventions.eos_id, rules.eos, 0),
        "max_id": max((result.info["max_id"] for result in finished), default=0),
        "masked": any(result.info["masked"] for result in finished),
        "tokenizer": encoder and encoder.digest,
    }
    tokenizer = encoder and {"runner": encoder.runner, "definition": encoder.definition}
    build.publish(info=info, assets={"tokenizer": tokenizer})


def _first_given(*choices: int | None) -> int | None:
    return next((choice for choice in choices if choice is not None), None)


def _is_work_for_kernels(sources: Sequence[Source], rules: Rules, workers: int) -> bool:
    """Judged by the head of the largest file. A wrong guess costs only time."""
    if not isinstance(rules.encoder, OwnEncoder | BytesEncoder | None) or _unpacked_by_workers(sources, workers):
        return False
    sizes = [source.size or 0 for source in sources]
    if not all(isinstance(source, TextSource) for source in sources) or sum(sizes) <= _SMALL_BYTES * len(sizes):
        return False
    largest = copy.copy(sources[sizes.index(max(sizes))])
    largest.cutting = Cutting(_SMALL_BYTES, group=1)
    _, left = BlockReader(next(largest.parts()).read(Problems()), rules, Problems()).sure_samples()
    return bool(left.sum() <= len(left) / 50)


def _unpacked_by_workers(sources: Sequence[Source], workers: int) -> bool:
    """Unpacking many archives in the driver would keep the workers waiting."""
    return sum(source.sequential and source.file.path is not None for source in sources) >= 2 * workers


def _tasks(sources: Sequence[Source], metas: Mapping[str, Meta], workers: int) -> Iterator[Task]:
    """Which shards there are depends on the input alone. The number of workers decides only who reads an archive."""

    def is_small(source: Source) -> bool:
        size = source.size
        return size is not None and size < _SMALL_BYTES and not source.sequential and source.file.name not in metas

    bundling = len(sources) > _MANY_FILES
    whole_archives = _unpacked_by_workers(sources, workers)
    for small, run in groupby(sources, key=lambda source: bundling and is_small(source)):
        if small:
            for bundle in bundles(
                run,
                lambda source: source.file.name,
                mean=_FILES_A_BUNDLE,
                size=lambda source: source.size or 0,
                most_bytes=sources[0].cutting.part_bytes,
            ):
                yield from _bundle_jobs(bundle)
            continue
        for source in run:
            jobs = _WholeFile(source, metas.get(source.file.name))
            if source.sequential and whole_archives:
                yield jobs
            else:
                yield from jobs


def _bundle_jobs(sources: Sequence[Source]) -> Iterator[TokensJob]:
    parts = [part for source in sources for part in source.parts()]
    if len(parts) == len(sources):
        yield TokensJob(parts)
    else:  # A file in several parts needs its lines counted from one to the next.
        yield from (TokensJob([part]) for part in parts)


def _check_metas(finished: Sequence[Finished], metas: Mapping[str, InputFile], problems: Problems) -> None:
    comparisons = defaultdict(list)
    for result in finished:
        if "meta" in result.info:
            comparisons[result.info["sources"][0][0]].append(result.info["meta"])
    for name, found in comparisons.items():
        internlm.check_meta(metas[name], found, problems)


def _record_lengths(block: Block, samples: Samples, rules: Rules) -> Array:
    lengths = np.full(len(block), -1)
    lengths[samples.records] = samples.ids.lengths - (rules.eos is not None)
    return lengths


def _columns(ids: Ragged, dtype: str | None) -> tuple[dict[str, Any], int]:
    """The columns that hold the ids, and the highest of them. Loss flags are stored only if some token has no loss."""
    masked = ids.values.min(initial=0) < 0
    tokens = unmarked(ids.values) if masked else ids.values
    max_id = int(tokens.max(initial=0))
    stored_type = np.min_scalar_type(max_id) if dtype is None else f"u{np.dtype(dtype).itemsize}"
    columns: dict[str, Any] = {"tokens": Ragged(tokens.astype(stored_type), ids.offsets)}
    if masked:
        columns["loss"] = Ragged(ids.values >= 0, ids.offsets)
        columns["targets"] = _narrowest(count_targets(columns["loss"]))
    return columns, max_id


def _narrowest(counts: Array) -> Array:
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))
