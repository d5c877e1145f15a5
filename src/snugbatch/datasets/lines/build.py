"""From annotations or an LMDB to a store. The driver streams its input, and keeps next to nothing for each line."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from snugbatch.building.build import Build
from snugbatch.building.bundles import bundles
from snugbatch.building.jobs import Job
from snugbatch.building.listed import ListedFiles
from snugbatch.core.problems import DataError, Problems
from snugbatch.core.types import StrPath
from snugbatch.datasets.lines.annotations import Annotation, read_annotations
from snugbatch.datasets.lines.jobs import AnnotationJob, DatabaseJob, Recipe, images_name
from snugbatch.datasets.lines.vietocr import data_file, list_images
from snugbatch.inputs.files import InputFile, locate, portable_name
from snugbatch.storage.sources import file_size
from snugbatch.storage.store import Store

T = TypeVar("T")

_MEAN_LINES_IN_JOB = 2048
_MOST_BYTES_IN_JOB = 16 << 20
# A line weighs about this much more than its file: the time to decode it, and the room for its pixels.
_BYTES_FOR_EACH_LINE = 8 << 10


def build_lines(
    source: StrPath, out: StrPath, recipe: Recipe, *, root: StrPath | None, encoding: str | None, **common: Any
) -> Build:
    """`common` is what every kind's build takes: `skip_bad`, `overwrite`, `jobs` and `engine`."""
    given = Path(source).expanduser()
    if not given.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(source))
    database = data_file(given)
    path = (database or given).absolute()
    file = InputFile(path, portable_name(Path(path.name)))
    folder = Path(root).expanduser() if root is not None else Path() if database else given.parent
    if not database and not folder.is_dir():
        raise DataError.at(folder, None, "there is no such folder; give --root (root=) the one where image paths start")
    images = None if database else _AnnotatedImages(file, folder.absolute(), encoding)
    characters = None if recipe.alphabet is None else recipe.alphabet.characters
    options = {**asdict(recipe.scale), "alphabet": characters, "normalize": recipe.form, "encoding": encoding}

    # Without a root, VietOCR's `filenames` are the paths as they were written.
    build = Build(out, "lines", options, [file], listed=images, root=None if folder == Path() else folder, **common)
    with build:
        if not build.up_to_date:
            if images is None:
                # Listed first, as a process can have a database open only once.
                jobs = list(_database_jobs(file, build.problems, encoding))
                finished = build.run(jobs, recipe, total_bytes=sum(job.size for job in jobs))
            else:
                finished = build.run(images.jobs(build.problems), recipe, total_bytes=images.total_bytes())
            if not finished and not build.problems:
                raise DataError.at(given, None, "there is no labelled image in it; check the path")
            build.problems.sort(key=lambda problem: problem.line or 0)
            learnt = "".join(sorted({character for shard in finished for character in shard.info["characters"]}))
            build.publish(info={"alphabet": characters or learnt, "source": file.name})
    return build


class _AnnotatedImages(ListedFiles):
    def __init__(self, file: InputFile, root: Path, encoding: str | None) -> None:
        self._file, self._root, self._encoding = file, root, encoding
        super().__init__(images_name(file))

    def paths(self) -> Iterator[Path]:
        return (annotation.path for annotation in self._annotations(Problems()))

    def differing_from(self, store: Store) -> Iterator[Path]:
        table = store.table()
        for row in range(len(table)):
            path, stored = locate(self._root, table.text("path", row)), table.values("file", row)
            if file_size(path) != len(stored) or path.read_bytes() != stored.tobytes():
                yield path

    def total_bytes(self) -> int:
        return sum(file_size(path) + _BYTES_FOR_EACH_LINE for path in self.paths())

    def jobs(self, problems: Problems) -> Iterator[Job]:
        lines_before = 0
        for run, size in _runs(self._annotations(problems), lambda each: each.name, lambda each: file_size(each.path)):
            yield AnnotationJob(self._file, size, run, lines_before)
            lines_before = run[-1].line

    def _annotations(self, problems: Problems) -> Iterator[Annotation]:
        assert self._file.path is not None
        return read_annotations(self._file.path, self._root, problems, encoding=self._encoding)


def _database_jobs(file: InputFile, problems: Problems, encoding: str | None) -> Iterator[Job]:
    assert file.path is not None
    for run, size in _runs(list_images(file.path, problems), lambda image: image[0].hex(), lambda image: image[1]):
        yield DatabaseJob(file, size, run[0][0], run[-1][0], encoding)


def _runs(
    items: Iterable[T], name: Callable[[T], str], file_bytes: Callable[[T], int]
) -> Iterator[tuple[list[T], int]]:
    def size(item: T) -> int:
        return file_bytes(item) + _BYTES_FOR_EACH_LINE

    for run in bundles(items, name, mean=_MEAN_LINES_IN_JOB, size=size, most_bytes=_MOST_BYTES_IN_JOB):
        yield run, sum(map(size, run))
