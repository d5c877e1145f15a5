"""A job is the share of a build's input that becomes one shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from snugbatch.core.problems import Problems
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.bundles import bundles
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.sources import Part, Source

# With more small files than this, several share a shard. Otherwise each file has its own, which a change then spares.
_MANY_FILES = 1000
_FILES_A_BUNDLE = 256
SMALL_BYTES = 256 << 10


@dataclass
class ShardDraft:
    """A shard about to be written. It must be the same, byte for byte, on any machine: no path, no time."""

    #: Of equal length: NumPy arrays, `Ragged`s, or lists of `str` or `bytes`.
    columns: dict[str, Any] = field(default_factory=dict)
    #: Small JSON that the shard keeps and the driver gets back, such as counts.
    info: dict[str, Any] = field(default_factory=dict)
    blocks: list[BlockRecords] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)

    def arrange(self, *names: str) -> None:
        """For the shards whose bytes format 1 fixed otherwise: these columns first, and no note of "sources"."""
        self.columns = {name: self.columns[name] for name in names if name in self.columns} | self.columns
        del self.info["sources"]


class Job(ABC):
    """Picklable. A finished shard is used again if the options and the `digests` are the same."""

    table = "samples"

    @property
    @abstractmethod
    def files(self) -> Sequence[InputFile]:
        """The inputs that this job reads for itself or carries a part of."""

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
    def read(self) -> Iterable[BlockRecords]:
        """The records for the fields to take their values from."""

    def complete(self, shard: ShardDraft) -> None:  # noqa: B027
        """Add what the dialect knows and no field does."""


#: What one worker takes at a time: a job, or a picklable iterable of jobs that can only be made in order.
Task = Job | Iterable[Job]
#: Gives a block's values our names.
Dialect = Callable[[BlockRecords], None]


@dataclass(frozen=True)
class PartsJob(Job):
    """One part of a large input, or several small files whole."""

    parts: Sequence[Part]
    dialect: Dialect | None = None

    @property
    def files(self) -> list[InputFile]:
        return [part.file for part in self.parts]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def digests(self) -> dict[str, str]:
        return {part.file.name: part.digest() for part in self.parts}

    def read(self) -> Iterator[BlockRecords]:
        for part in self.parts:
            records = BlockRecords(part.read(problems := Problems()), problems)
            if self.dialect is not None:
                self.dialect(records)
            yield records


JobMaker = Callable[[Sequence[Part]], Job]


@dataclass(frozen=True)
class _WholeFile:
    """The jobs of one file, for a worker to make as it reads."""

    source: Source
    make_job: JobMaker

    def __iter__(self) -> Iterator[Job]:
        return (self.make_job([part]) for part in self.source.parts())


def tasks_of(
    sources: Sequence[Source], workers: int, make_job: JobMaker = PartsJob, own: Mapping[str, JobMaker] | None = None
) -> Iterator[Task]:
    """Which shards there are depends on the input alone. The number of workers decides only who reads an archive.

    A file that is named in `own` has its jobs made that way, and shares none.
    """
    own = own or {}

    def is_small(source: Source) -> bool:
        size = source.size
        return size is not None and size < SMALL_BYTES and not source.sequential and source.file.name not in own

    bundling = len(sources) > _MANY_FILES
    whole_archives = unpacked_by_workers(sources, workers)
    for small, run in groupby(sources, key=lambda source: bundling and is_small(source)):
        if small:
            yield from map(make_job, _bundled_parts(run, sources[0].cutting.part_bytes))
            continue
        for source in run:
            jobs = _WholeFile(source, own.get(source.file.name, make_job))
            yield from [jobs] if source.sequential and whole_archives else jobs


def total_size(sources: Sequence[Source]) -> int | None:
    """In bytes; `None` for records from Python."""
    sizes = [source.size for source in sources]
    return None if None in sizes else sum(filter(None, sizes))


def unpacked_by_workers(sources: Sequence[Source], workers: int) -> bool:
    """Unpacking many archives in the driver would keep the workers waiting."""
    return sum(source.sequential and source.file.path is not None for source in sources) >= 2 * workers


def _bundled_parts(sources: Iterable[Source], most_bytes: int) -> Iterator[list[Part]]:
    for bundle in bundles(
        sources, lambda one: one.file.name, mean=_FILES_A_BUNDLE, size=lambda one: one.size or 0, most_bytes=most_bytes
    ):
        parts = [part for source in bundle for part in source.parts()]
        # A file in several parts needs its lines counted from one to the next.
        yield from [parts] if len(parts) == len(bundle) else ([part] for part in parts)
