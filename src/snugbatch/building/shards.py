"""The workers' side of a build: a job's records go through the fields into a shard, unless that shard is there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.building.remarks import unremarked_notes, unremarked_problems
from snugbatch.core.arrays import narrowest
from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.files import stamp
from snugbatch.core.problems import DataError, Problem, Problems
from snugbatch.core.ragged import Ragged, joined, taken
from snugbatch.fields.base import Field
from snugbatch.inputs.block_records import BY_HEAD, READ, BlockRecords, Link
from snugbatch.inputs.files import stored_path
from snugbatch.inputs.jobs import Job, ShardDraft, Task
from snugbatch.storage.manifest import SHARD_NAME
from snugbatch.storage.shards import map_file, read_receipt, write_shard
from snugbatch.storage.store import with_paths

_ALIKE_FAULTS = 10_000


@dataclass(frozen=True)
class Schema:
    """How records become samples."""

    fields: Sequence[Field]
    root: Path = Path()
    #: Otherwise a record's paths start at its own file's folder.
    paths_start_at_root: bool = True
    #: So many records are joined into each sample.
    group: int = 1
    counts_unread: bool = False

    def draft(self, job: Job) -> ShardDraft:
        shard, encoded = ShardDraft(info={"sources": []}), []
        for records in job.read():
            encoded.append(self._encode(records))
            shard.blocks.append(records)
            shard.problems.extend(sorted(records.problems, key=lambda problem: problem.line or 0))
            shard.info["sources"].append([records.block.file.name, len(encoded[-1]["line"])])
            _add_tallies(shard, records)
        if encoded:
            lines = joined([block.pop("line") for block in encoded])
            shard.columns = {name: joined([block[name] for block in encoded]) for name in encoded[0]}
            for each in self.fields:
                each._store(shard.columns, shard.info)
            shard.columns["line"] = narrowest(lines)
        job.complete(shard)
        return shard

    def plain_reading(self, blocks: Sequence[BlockRecords], rows: int) -> dict[str, int]:
        """The counts of the keys read, if all records are like the first and wholly read.

        A shard of which that is true does not say so, and thus has the bytes that it has always had.
        """
        records = rows if self.group == 1 else sum(map(len, blocks))
        return dict.fromkeys(blocks[0].first_keys(), records) if self.counts_unread and blocks and records else {}

    def _encode(self, records: BlockRecords) -> dict[str, Any]:
        records.root, records.paths_start_at_root = self.root, self.paths_start_at_root
        records.bare = len(self.fields) == 1
        for each in self.fields:
            records.encoded |= each._take(records)
        if self.counts_unread:
            records.tally_keys()
        records.report_faults()
        columns: dict[str, Any] = {**records.encoded, "line": records.block.lines}
        if not records.sound.all():
            _stop_if_all_fail_alike(records)
            columns = {name: taken(values, np.flatnonzero(records.sound)) for name, values in columns.items()}
        return columns if self.group == 1 else {name: self._grouped(values) for name, values in columns.items()}

    def _grouped(self, values: Any) -> Any:
        if isinstance(values, Ragged):
            return Ragged(values.values, np.append(values.offsets[: -1 : self.group], len(values.values)))
        return values[:: self.group]


@dataclass(frozen=True)
class Receipt:
    """What the driver learns of a job. Problems are by input name, with lines as the job numbered them."""

    table: str
    digests: Mapping[str, str]
    input_bytes: int
    file: str | None = None  # None if the job was not allowed to run
    kept: bool = False
    bytes: int = 0
    rows: int = 0
    line_count: int = 0
    problems: Sequence[Problem] = ()
    info: Mapping[str, Any] = field(default_factory=dict)
    #: The `file` and `bytes` that the shard would have without its remarks, if it has any.
    unremarked: tuple[str, int] | None = None
    #: Of the files that the records name: a hash of their stamps, and those that are no longer what the shard holds.
    links_stamp: str | None = None
    changed_links: Sequence[Path] = ()


@dataclass(frozen=True)
class ShardMaker:
    """All that a worker needs beside its jobs."""

    folder: Path
    recipe: str  # the hash of the kind, the options and all else that shards depend on
    schema: Schema
    existing: Mapping[str, Sequence[str]]  # shards in the folder, by key
    allowed_keys: frozenset[str] | None  # if set, no other shard may be made

    def run(self, task: Task) -> list[Receipt]:
        return [self._run(job) for job in ([task] if isinstance(task, Job) else task)]

    def _run(self, job: Job) -> Receipt:
        before = {file.location: stamp(file.location) for file in job.files if file.location is not None}
        digests = dict(job.digests())
        key = digest_json([self.recipe, job.table, list(digests.items()), *job.depends_on()])
        changed: list[Path] = []
        for path in filter(is_whole, map(self.folder.joinpath, self.existing.get(key, ()))):
            noted = read_receipt(map_file(path))["info"].get("links", {})
            links = {
                name: Link.to(stored_path(self.schema.root, name), by_head=digest.startswith(BY_HEAD))
                for name, digest in noted.items()
            }
            if not (changed := [link.path for name, link in links.items() if link.digest != noted[name]]):
                return self._keep(job, digests, path, links)
        if self.allowed_keys is not None and (changed or key not in self.allowed_keys):
            return Receipt(job.table, digests, job.size, changed_links=changed)
        return self._make(job, digests, key, before)

    def _keep(self, job: Job, digests: Mapping[str, str], shard: Path, links: Mapping[str, Link]) -> Receipt:
        kept = _receipt(job, digests, shard, links, kept=True)
        if not self.schema.counts_unread or READ in kept.info:
            return kept
        return _with_reading(kept, self.schema.plain_reading(list(job.read()), kept.rows))

    def _make(self, job: Job, digests: Mapping[str, str], key: str, before: dict[str, str]) -> Receipt:
        """`before` has the stamps of the job's files from before they were hashed."""
        try:
            shard = self.schema.draft(job)
            links = dict(sorted(item for records in shard.blocks for item in records.links.items()))
            before |= {str(link.path): link.stamp for link in links.values()}
        finally:  # A shard of the new content must not be kept under the key of the old.
            refuse_changed(path for path, was in before.items() if stamp(path) != was)
        if links:
            shard.info["links"] = {name: link.digest for name, link in links.items()}
        rows = len(next(iter(shard.columns.values())))
        plain = self.schema.plain_reading(shard.blocks, rows)
        if {key: tally["count"] for key, tally in shard.info.setdefault(READ, {}).items()} == plain:
            del shard.info[READ]
        problems = with_paths(shard.problems, {file.location or file.name: file.name for file in job.files})
        receipt = {
            "info": shard.info,
            "line_count": shard.blocks[0].block.line_count if len(shard.blocks) == 1 else 0,
            "problems": list(map(astuple, problems)),
            "rows": rows,
        }
        unremarked = {"info": unremarked_notes(shard), "problems": list(map(astuple, unremarked_problems(problems)))}
        path = write_shard(self.folder, key, shard.columns, receipt, receipt | unremarked)
        return _with_reading(_receipt(job, digests, path, links, kept=False), plain)


def refuse_changed(paths: Iterable[str | Path]) -> None:
    problems = Problems()
    for path in paths:
        problems.error(path, None, "changed while the build was reading it; build again once it is complete")
    if problems:
        raise DataError(problems=problems)


def _stop_if_all_fail_alike(records: BlockRecords) -> None:
    """Then an option is wrong, not the records, and a problem for each in a large corpus would fill memory."""
    if len(records) > _ALIKE_FAULTS and not records.sound.any():
        messages = {problem.message for problem in records.problems}
        if len(messages) == 1:
            file = records.block.file
            raise DataError.at(file.path or file.name, None, f"in {len(records):,} records in a row, {messages.pop()}")


def _add_tallies(shard: ShardDraft, records: BlockRecords) -> None:
    """A tally names its file only if that is not the shard's first."""
    file = {} if records is shard.blocks[0] else {"file": records.block.file.name}
    for topic, by_name in records.tallies.items():
        for name, tally in by_name.items():
            total = shard.info.setdefault(topic, {}).setdefault(name, {**tally, **file, "count": 0})
            total["count"] += tally["count"]


def _with_reading(receipt: Receipt, plain: Mapping[str, int]) -> Receipt:
    tallies = {key: {"count": records, "line": 0, "text": ""} for key, records in plain.items()}
    return replace(receipt, info={READ: tallies, **receipt.info})


def is_whole(shard: Path) -> bool:
    name = SHARD_NAME.fullmatch(shard.name)
    return name is not None and shard.is_file() and digest_file(shard) == name["digest"]


def _receipt(job: Job, digests: Mapping[str, str], shard: Path, links: Mapping[str, Link], *, kept: bool) -> Receipt:
    """From the shard itself, so that a kept shard and a new one cannot differ."""
    content = map_file(shard)
    noted = read_receipt(content)
    noted["problems"] = [Problem(*fields) for fields in noted["problems"]]
    if noted["info"].pop("links", None):
        noted["links_stamp"] = digest_json([link.stamp for link in links.values()])
    return Receipt(job.table, digests, job.size, shard.name, kept, content.size, **noted)
