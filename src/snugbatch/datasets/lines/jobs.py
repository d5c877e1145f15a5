"""Turning some labelled lines into a shard: each file's bytes, and its pixels at training size."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugbatch.building.jobs import Job, Made
from snugbatch.core import limits
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.problems import Problems, quote
from snugbatch.datasets.lines.alphabet import Alphabet, Normalization, normalized
from snugbatch.datasets.lines.annotations import Annotation
from snugbatch.datasets.lines.scaling import LineScale
from snugbatch.datasets.lines.vietocr import Record, read_records
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.images import BadImageError, read_image


@dataclass(frozen=True)
class Recipe:
    scale: LineScale
    form: Normalization
    alphabet: Alphabet | None  # None while it is being learnt.


class _Entry(NamedTuple):
    """A sample as its source gives it. If `fault` is set, the source could not give it whole."""

    line: int | None
    called: str
    path: str
    label: str = ""
    content: bytes = b""
    fault: str = ""


class _Row(NamedTuple):
    """The shard's columns. A line is 0 where the source has none."""

    path: str
    label: str
    file: bytes
    pixels: bytes
    width: int
    image_width: int
    image_height: int
    line: int


@dataclass(frozen=True)
class _LinesJob(Job):
    source: InputFile
    input_bytes: int

    @property
    def size(self) -> int:
        return self.input_bytes

    @abstractmethod
    def _entries(self) -> Sequence[_Entry]: ...

    def make(self, shared: Recipe, problems: Problems) -> Made:
        entries, rows = self._entries(), []
        for entry in entries:
            try:
                rows.append(_row(entry, shared))
            except ValueError as error:
                problems.error(str(self.source.path), entry.line, f"{entry.called}: {error}")
        columns = {name: [getattr(row, name) for row in rows] for name in _Row._fields}
        numbers = {
            name: np.array(columns[name], np.int32) for name in _Row._fields if _Row.__annotations__[name] is int
        }
        characters = "".join(sorted(set("".join(columns["label"]))))
        return Made({**columns, **numbers}, {"characters": characters}, line_count=entries[-1].line or 0)


@dataclass(frozen=True)
class AnnotationJob(_LinesJob):
    """Numbers its lines from its own start, so that lines added further up do not change its shard."""

    annotations: Sequence[Annotation]
    lines_before: int

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.source, *(InputFile(annotation.path, annotation.name) for annotation in self.annotations)]

    def digests(self) -> Mapping[str, str]:
        entries = self._entries()
        return {
            self.source.name: digest_json([[entry.line, entry.path, entry.label] for entry in entries]),
            images_name(self.source): digest_json([entry.fault or digest_bytes(entry.content) for entry in entries]),
        }

    def _entries(self) -> Sequence[_Entry]:
        return [self._read(annotation) for annotation in self.annotations]

    def _read(self, annotation: Annotation) -> _Entry:
        entry = _Entry(annotation.line - self.lines_before, annotation.name, annotation.name, annotation.label)
        try:
            if not os.path.isfile(annotation.path):  # noqa: PTH113 - survives any name
                return entry._replace(
                    fault="the image is missing; correct the path or --root (root=), or remove the line"
                )
            if annotation.path.stat().st_size > limits.MAX_RECORD_BYTES:
                limit = limits.mebibytes(limits.MAX_RECORD_BYTES)
                return entry._replace(fault=f"the file is larger than the limit of {limit}; scale it down")
            return entry._replace(content=annotation.path.read_bytes())
        except OSError as error:
            return entry._replace(fault=f"cannot be read ({error.strerror}); mend it, or remove the line")


@dataclass(frozen=True)
class DatabaseJob(_LinesJob):
    first: bytes
    last: bytes
    encoding: str | None

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.source]

    def digests(self) -> Mapping[str, str]:
        entries = [[entry.called, entry.label, entry.fault, digest_bytes(entry.content)] for entry in self._entries()]
        return {self.source.name: digest_json(entries)}

    def _entries(self) -> Sequence[_Entry]:
        assert self.source.path is not None
        return [self._decoded(record) for record in read_records(self.source.path, self.first, self.last)]

    def _decoded(self, record: Record) -> _Entry:
        key = f"image-{record.number.decode(errors='replace')}"
        path = record.path.decode(errors="backslashreplace")
        entry = _Entry(None, f"{key} ({path})" if path else key, path or key, content=record.image)
        if not record.label:
            return entry._replace(fault="its label is missing or empty; make the database again")
        try:
            return entry._replace(label=record.label.decode(self.encoding or "utf-8").removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            fix = "name the labels' encoding with --encoding (encoding=)"
            return entry._replace(fault=f"the label {quote(record.label)} is not valid {error.encoding}; {fix}")


def images_name(annotations: InputFile) -> str:
    """What the store calls all the images of an annotation file, which are one input to it."""
    return f"the images of {annotations.name}"


def _row(entry: _Entry, recipe: Recipe) -> _Row:
    """Raises a `ValueError` with all that is wrong with the entry."""
    label = normalized(entry.label, recipe.form)
    faults = [entry.fault, None if recipe.alphabet is None else recipe.alphabet.objection(label)]
    if not entry.fault:
        try:
            image = read_image(entry.content)
        except BadImageError as error:
            faults.append(str(error))
    if any(faults):
        raise ValueError("; also, ".join(filter(None, faults)))
    width = recipe.scale.width(*image.size)
    pixels = recipe.scale.planes(image, width).tobytes()
    return _Row(entry.path, label, entry.content, pixels, width, *image.size, entry.line or 0)
