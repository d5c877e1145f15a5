"""From the path that a user gives to the jobs of its lines, whether it is an annotation file, a folder or an LMDB."""

import errno
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from snugbatch.core.problems import DataError
from snugbatch.core.types import StrPath
from snugbatch.dialects import vietocr
from snugbatch.dialects.lines.annotations import maps_names_to_labels, read_annotations
from snugbatch.dialects.lines.folder import LineFolder, listing_in
from snugbatch.dialects.lines.jobs import AnnotatedImages, database_jobs
from snugbatch.dialects.picture_records import holds_records
from snugbatch.fields.findings import Findings
from snugbatch.inputs.files import InputFile, portable_name
from snugbatch.inputs.jobs import Job


def labels_in(given: Any, *, labelled: bool) -> Any:
    """What was given or, for a folder that has one, the file that lists its labels."""
    if not isinstance(given, str | os.PathLike) or not (path := Path(given).expanduser()).is_dir():
        return given
    return (labelled and not vietocr.data_file(path) and listing_in(path)) or given


def is_records(given: Any) -> bool:
    return holds_records(given) and not (isinstance(given, str | os.PathLike) and maps_names_to_labels(given))


class LineSource:
    """`kept` are the keys of the other columns that are stored too."""

    def __init__(
        self,
        given: StrPath,
        *,
        root: StrPath | None,
        skip: StrPath,
        kept: list[str],
        labelled: bool,
        encoding: str | None,
    ) -> None:
        path = Path(given).expanduser()
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(given))
        self._labelled, self._encoding = labelled, encoding
        database = vietocr.data_file(path)
        self.file = InputFile((database or path).absolute(), portable_name((database or path).name))
        self.files, self.images = [self.file], None
        start = Path(root).expanduser() if root is not None else Path() if database else path.parent
        if not database and path.is_dir():
            if root is not None:
                raise ValueError("root is for an annotation file, whose paths start there; a folder is its own root")
            folder = LineFolder(start := path, skip=skip, labelled=labelled, encoding=encoding)
            self.file, self.files = InputFile(None, folder.name), []
            self.images = AnnotatedImages(self.file, folder.root, folder.annotations, kept, folder.paths)
        elif not database:
            if not start.is_dir():
                fix = "give --root (root=) the one where image paths start"
                raise DataError.at(start, None, f"there is no such folder; {fix}")
            read = partial(read_annotations, path.absolute(), start.absolute(), labelled=labelled, encoding=encoding)
            self.images = AnnotatedImages(self.file, start.absolute(), read, kept)
        #: Without one, VietOCR's `filenames` are the paths as they were written.
        self.root = None if start == Path() else start

    def jobs(self, found: Findings) -> tuple[Iterable[Job], int]:
        """With their bytes in sum."""
        if self.images is not None:
            return self.images.jobs(found), self.images.total_bytes()
        jobs = database_jobs(self.file, found.problems, self._encoding, labelled=self._labelled)
        return jobs, sum(job.size for job in jobs)
