"""A job turns some input into one shard. This is the part of a build that runs in the workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.problems import DataError, Problem, Problems
from snugbatch.inputs.files import InputFile
from snugbatch.storage.manifest import SHARD_NAME
from snugbatch.storage.shards import map_file, read_receipt, write_shard
from snugbatch.storage.sources import stamp
from snugbatch.storage.store import with_paths


@dataclass(frozen=True)
class Made:
    """What a job made. It must be the same, byte for byte, on any machine: no path, no time."""

    #: Columns of equal length: NumPy arrays, `Ragged`s, or lists of `str` or `bytes`.
    columns: Mapping[str, Any]
    #: Small JSON that the shard keeps and the driver gets back, such as counts.
    info: Mapping[str, Any] = field(default_factory=dict)
    #: For a job that numbers lines from the start of its part of a file: how many lines the part has.
    line_count: int = 0


class Job(ABC):
    """Picklable. A finished shard is used again if the options and the `digests` are the same."""

    table = "samples"

    @property
    @abstractmethod
    def files(self) -> Sequence[InputFile]:
        """The inputs that this job reads for itself or carries a part of. Problems name one by its path."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Bytes of input, for progress."""

    @abstractmethod
    def digests(self) -> Mapping[str, str]:
        """By input name, a hash of all that this job takes from that input, with any line numbers that it is told."""

    def depends_on(self) -> Sequence[object]:
        """As JSON, whatever else shapes this job's shard and not those of all jobs."""
        return ()

    @abstractmethod
    def make(self, shared: Any, problems: Problems) -> Made:
        """Leave out each bad record, and add a problem for it."""


#: What one worker takes at a time: a job, or a picklable iterable of jobs that can only be made in order.
Task = Job | Iterable[Job]


@dataclass(frozen=True)
class Finished:
    """A job's small result. Problems are by input name, with lines as the job numbered them."""

    table: str
    digests: Mapping[str, str]
    input_bytes: int
    file: str | None  # None if the job was not allowed to run
    kept: bool = False
    bytes: int = 0
    rows: int = 0
    line_count: int = 0
    problems: Sequence[Problem] = ()
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Workshop:
    """All that a worker needs beside its jobs."""

    folder: Path
    recipe: str  # the hash of the kind, the options and all else that shards depend on
    shared: Any
    existing: Mapping[str, Sequence[str]]  # shards in the folder, by key
    allowed_keys: frozenset[str] | None  # if set, no other shard may be made

    def run(self, task: Task) -> list[Finished]:
        return [self._run(job) for job in ([task] if isinstance(task, Job) else task)]

    def _run(self, job: Job) -> Finished:
        before = _stamps(job)
        digests = dict(job.digests())
        key = digest_json([self.recipe, job.table, list(digests.items()), *job.depends_on()])
        for name in self.existing.get(key, ()):
            if _is_whole(self.folder / name):
                return _finished(job, digests, self.folder / name, kept=True)
        if self.allowed_keys is not None and key not in self.allowed_keys:
            return Finished(job.table, digests, job.size, None)

        problems = Problems()
        try:
            made = job.make(self.shared, problems)
        finally:  # A shard of the new content must not be kept under the key of the old.
            refuse_changed(path for path, was in before.items() if stamp(path) != was)
        names = {str(file.path or file.name): file.name for file in job.files}
        receipt = {
            "info": made.info,
            "line_count": made.line_count,
            "problems": [astuple(problem) for problem in with_paths(problems, names)],
            "rows": len(next(iter(made.columns.values()))),
        }
        return _finished(job, digests, write_shard(self.folder, key, made.columns, receipt), kept=False)


@contextmanager
def unchanging(paths: Iterable[Path]) -> Iterator[None]:
    """For files that the driver reads to learn what the inputs are. Make the `Build` in the same block."""
    before = {path: stamp(path) for path in paths}
    yield
    refuse_changed(path for path, was in before.items() if stamp(path) != was)


def refuse_changed(paths: Iterable[str | Path]) -> None:
    problems = Problems()
    for path in paths:
        problems.error(path, None, "changed while the build was reading it; build again once it is complete")
    if problems:
        raise DataError(problems=problems)


def _stamps(job: Job) -> dict[Path, str]:
    return {file.path: stamp(file.path) for file in job.files if file.path is not None}


def _is_whole(shard: Path) -> bool:
    name = SHARD_NAME.fullmatch(shard.name)
    return name is not None and shard.is_file() and digest_file(shard) == name["digest"]


def _finished(job: Job, digests: Mapping[str, str], shard: Path, *, kept: bool) -> Finished:
    """From the shard's own receipt, so that a kept shard and a new one cannot differ."""
    content = map_file(shard)
    receipt = read_receipt(content)
    problems = [Problem(*fields) for fields in receipt.pop("problems")]
    return Finished(job.table, digests, job.size, shard.name, kept, content.size, problems=problems, **receipt)
