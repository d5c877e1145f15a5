"""From annotations or an LMDB to a store."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snugbatch.building.build import Build
from snugbatch.building.bundles import bundles
from snugbatch.building.jobs import Job, unchanging
from snugbatch.core.problems import DataError, Problems
from snugbatch.core.types import StrPath
from snugbatch.datasets.lines.annotations import Annotation, read_annotations
from snugbatch.datasets.lines.jobs import AnnotationJob, DatabaseJob, Recipe
from snugbatch.datasets.lines.vietocr import data_file, list_images
from snugbatch.reading.inputs import InputFile, portable_name
from snugbatch.storage.sources import file_size

_MEAN_LINES_IN_JOB = 2048
_MOST_BYTES_IN_JOB = 16 << 20
# A line weighs about this much more than its file: the time to decode it, and the room for its pixels.
_BYTES_FOR_EACH_LINE = 8 << 10


def build_lines(
    source: StrPath, out: StrPath, recipe: Recipe, *, root: StrPath | None, encoding: str | None, **common: Any
) -> Build:
    """`common` is what every kind's build takes: `skip_bad`, `overwrite`, `jobs` and `engine`."""
    given = Path(source).expanduser()
    database = data_file(given)
    file = InputFile((database or given).absolute(), portable_name(Path((database or given).name)))
    folder = Path(root).expanduser() if root is not None else Path() if database else given.parent
    characters = None if recipe.alphabet is None else recipe.alphabet.characters
    options = {**asdict(recipe.scale), "alphabet": characters, "normalize": recipe.form, "encoding": encoding}

    assert file.path is not None
    os.stat(file.path)  # noqa: PTH116 - a missing input is reported before the store's folder is made
    problems = Problems()
    with unchanging([file.path]):
        annotations = (
            [] if database else list(read_annotations(file.path, folder.absolute(), problems, encoding=encoding))
        )
        files = [*(InputFile(annotation.path, annotation.name) for annotation in annotations), file]
        build = Build(out, "lines", options, files, root=None if folder == Path() else folder, **common)

    with build:
        if not build.up_to_date:
            jobs = list(_database_jobs(file, problems, encoding) if database else _annotation_jobs(file, annotations))
            if not jobs and not problems:
                raise DataError.at(given, None, "there is no labelled image in it; check the path")
            build.problems.extend(problems)
            finished = build.run(jobs, recipe, total_bytes=sum(job.size for job in jobs))
            build.problems.sort(key=lambda problem: problem.line or 0)
            learnt = "".join(sorted({character for shard in finished for character in shard.info["characters"]}))
            build.publish(info={"alphabet": characters or learnt, "source": file.name})
    return build


def _annotation_jobs(file: InputFile, annotations: Sequence[Annotation]) -> Iterator[Job]:
    lines_before = 0
    for run, size in _runs(annotations, lambda annotation: annotation.name, lambda each: file_size(each.path)):
        yield AnnotationJob(file, size, run, lines_before)
        lines_before = run[-1].line


def _database_jobs(file: InputFile, problems: Problems, encoding: str | None) -> Iterator[Job]:
    assert file.path is not None
    for run, size in _runs(list_images(file.path, problems), lambda image: image[0].hex(), lambda image: image[1]):
        yield DatabaseJob(file, size, run[0][0], run[-1][0], encoding)


def _runs(
    items: Iterable[Any], name: Callable[[Any], str], file_bytes: Callable[[Any], int]
) -> Iterator[tuple[list[Any], int]]:
    def size(item: Any) -> int:
        return file_bytes(item) + _BYTES_FOR_EACH_LINE

    for run in bundles(items, name, mean=_MEAN_LINES_IN_JOB, size=size, most_bytes=_MOST_BYTES_IN_JOB):
        yield run, sum(map(size, run))
