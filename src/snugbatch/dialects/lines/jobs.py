"""An annotation file or an LMDB as jobs. The driver streams its input, and keeps next to nothing for each line."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import file_size
from snugbatch.core.problems import Problems, quote
from snugbatch.dialects.lines.annotations import Annotation
from snugbatch.dialects.vietocr import Record, list_images, read_records
from snugbatch.fields.findings import Findings
from snugbatch.fields.line_image import file_content
from snugbatch.inputs.block_records import READ, UNREAD, BlockRecords
from snugbatch.inputs.blocks import RecordBlock
from snugbatch.inputs.bundles import bundles
from snugbatch.inputs.files import InputFile, locate
from snugbatch.inputs.jobs import Job, ShardDraft
from snugbatch.inputs.names import find_field
from snugbatch.storage.listed import ListedFiles
from snugbatch.storage.store import Store

T = TypeVar("T")

_MEAN_LINES_IN_JOB = 2048
_MOST_BYTES_IN_JOB = 16 << 20
# A line weighs about this much more than its file: the time to decode it, and the room for its pixels.
_BYTES_FOR_EACH_LINE = 8 << 10


class AnnotatedImages(ListedFiles):
    """`kept` are the other columns that are stored too. `paths` lists the files, where labels have their own."""

    def __init__(
        self,
        file: InputFile,
        root: Path,
        annotations: Callable[[Problems], Iterator[Annotation]],
        kept: Sequence[str],
        paths: Callable[[], Iterator[Path]] | None = None,
    ) -> None:
        self._file, self._root, self._annotations, self._kept, self._paths = file, root, annotations, kept, paths
        super().__init__(_images_name(file))

    def paths(self) -> Iterator[Path]:
        return self._paths() if self._paths else self._images()

    def differing_from(self, store: Store) -> Iterator[Path]:
        table = store.table()
        for row in range(len(table)):
            path, stored = locate(self._root, table.text("path", row)), table.values("file", row)
            if file_size(path) != len(stored) or path.read_bytes() != stored.tobytes():
                yield path

    def total_bytes(self) -> int:
        return sum(file_size(path) + _BYTES_FOR_EACH_LINE for path in self._images())

    def jobs(self, found: Findings) -> Iterator[Job]:
        lines_before, annotations = 0, self._annotations(found.problems)
        for run, size in _runs(annotations, lambda each: each.name, lambda each: file_size(each.path)):
            for each in filter(lambda each: each.cells, run):
                read = {*each.columns, *(find_field(each.cells, key) for key in self._kept)}
                for name in each.cells:
                    found.tally(READ if name in read else UNREAD, name, self._file.name, each.line)
            yield _AnnotationJob(self._file, size, run, lines_before, bool(self._kept))
            lines_before = run[-1].line

    def _images(self) -> Iterator[Path]:
        return (annotation.path for annotation in self._annotations(Problems()))


def database_jobs(file: InputFile, problems: Problems, encoding: str | None, *, labelled: bool) -> list[Job]:
    """Listed at once, as a process can have a database open only once."""
    assert file.path is not None
    runs = _runs(list_images(file.path, problems), lambda image: image[0].hex(), lambda image: image[1])
    return [_DatabaseJob(file, size, run[0][0], run[-1][0], encoding, labelled) for run, size in runs]


class _Line(NamedTuple):
    """A sample as its source gives it. If `fault` is set, the source could not give it whole."""

    line: int | None
    called: str
    path: str
    label: str = ""
    content: bytes = b""
    fault: str = ""
    cells: Mapping[str, Any] = {}


class _LineRecords(BlockRecords):
    def __init__(self, file: InputFile, lines: Sequence[_Line]) -> None:
        numbers = np.array([line.line or 0 for line in lines], np.int64)
        super().__init__(RecordBlock(file, numbers, lines[-1].line or 0, [line.cells for line in lines]), Problems())
        self._lines = lines
        self.given = {name: [getattr(line, name) for line in lines] for name in ("path", "label")}
        self.given["image"] = [ValueError(line.fault) if line.fault else line.content for line in lines]

    def place(self, number: int) -> tuple[str, int | None]:
        return self.block.file.name, self._lines[number].line or None

    def _called(self, number: int) -> str:
        return f"{self._lines[number].called}: "


@dataclass(frozen=True)
class _LinesJob(Job):
    source: InputFile
    input_bytes: int

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.source]

    @property
    def size(self) -> int:
        return self.input_bytes

    @abstractmethod
    def _lines(self) -> Sequence[_Line]: ...

    def read(self) -> list[BlockRecords]:
        return [_LineRecords(self.source, self._lines())]

    def complete(self, shard: ShardDraft) -> None:
        shard.arrange("path", "label")
        shard.columns["line"] = shard.columns["line"].astype(np.int32)


@dataclass(frozen=True)
class _AnnotationJob(_LinesJob):
    """Numbers its lines from its own start, so that lines added further up do not change its shard."""

    annotations: Sequence[Annotation]
    lines_before: int
    keep_cells: bool

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.source, *(InputFile(annotation.path, annotation.name) for annotation in self.annotations)]

    def digests(self) -> Mapping[str, str]:
        lines = self._lines()
        return {
            self.source.name: digest_json(
                [[one.line, one.path, one.label, *[one.cells] * self.keep_cells] for one in lines]
            ),
            _images_name(self.source): digest_json([line.fault or digest_bytes(line.content) for line in lines]),
        }

    def _lines(self) -> Sequence[_Line]:
        return [self._read(annotation) for annotation in self.annotations]

    def _read(self, annotation: Annotation) -> _Line:
        name = annotation.name
        line = _Line(annotation.line - self.lines_before, name, name, annotation.label, cells=annotation.cells)
        if not os.path.isfile(annotation.path):  # noqa: PTH113 - survives any name
            return line._replace(fault="the image is missing; correct the path or --root (root=), or remove the line")
        try:
            return line._replace(content=file_content(str(annotation.path)))
        except ValueError as error:
            return line._replace(fault=str(error))


@dataclass(frozen=True)
class _DatabaseJob(_LinesJob):
    first: bytes
    last: bytes
    encoding: str | None
    labelled: bool

    def digests(self) -> Mapping[str, str]:
        lines = [[line.called, line.label, line.fault, digest_bytes(line.content)] for line in self._lines()]
        return {self.source.name: digest_json(lines)}

    def _lines(self) -> Sequence[_Line]:
        assert self.source.path is not None
        return [self._decoded(record) for record in read_records(self.source.path, self.first, self.last)]

    def _decoded(self, record: Record) -> _Line:
        key = f"image-{record.number.decode(errors='replace')}"
        path = record.path.decode(errors="backslashreplace")
        line = _Line(None, f"{key} ({path})" if path else key, path or key, content=record.image)
        if not self.labelled:
            return line
        if not record.label:
            return line._replace(fault="its label is missing or empty; make the database again")
        try:
            return line._replace(label=record.label.decode(self.encoding or "utf-8").removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            fix = "name the labels' encoding with --encoding (encoding=)"
            return line._replace(fault=f"the label {quote(record.label)} is not valid {error.encoding}; {fix}")


def _images_name(annotations: InputFile) -> str:
    """What the store calls all the images of an annotation file, which are one input to it."""
    return f"the images of {annotations.name}"


def _runs(
    items: Iterable[T], name: Callable[[T], str], file_bytes: Callable[[T], int]
) -> Iterator[tuple[list[T], int]]:
    def size(item: T) -> int:
        return file_bytes(item) + _BYTES_FOR_EACH_LINE

    for run in bundles(items, name, mean=_MEAN_LINES_IN_JOB, size=size, most_bytes=_MOST_BYTES_IN_JOB):
        yield run, sum(map(size, run))
