"""Records from Python, cut into parts."""

import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snugbatch.core import limits
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import BadRecordError, Problem, Problems
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_values import Mender
from snugbatch.inputs.blocks import RecordBlock, TextBlock
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.iterables import is_a
from snugbatch.inputs.sources import Cutting, Part, Source
from snugbatch.inputs.spans import as_array
from snugbatch.inputs.text import too_long

# A value takes far more memory as a Python object than pickled.
_MEMORY_FACTOR = 4
_STRING_OVERHEAD = 16
_TOO_DEEP = "this record contains itself, or is nested hundreds of levels deep; flatten it"


@dataclass(frozen=True, eq=False)
class RecordPart(Part):
    """`payload` has one pickle for each of `count` records, made in this run by `_Snapshots`."""

    payload: bytes
    count: int
    problems: tuple[Problem, ...]
    mend: Mender | None = None

    def digest(self) -> str:
        return digest_bytes(
            b"records", repr([(each.line, each.message) for each in self.problems]).encode(), self.payload
        )

    def read(self, problems: Problems) -> RecordBlock:
        problems.extend(self.problems)
        lines = np.setdiff1d(np.arange(1, self.count + 1), [problem.line or 0 for problem in self.problems])
        unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(self.payload), 1024))  # noqa: S301 - never from a file
        values = [unpickler.load() for _ in lines]
        return RecordBlock(self.file, lines, self.count, list(map(self.mend, values)) if self.mend else values)


@dataclass(frozen=True, eq=False)
class StringsPart(Part):
    """Records that are all strings: `payload` is their UTF-8, end to end."""

    payload: bytes
    offsets: Array

    def digest(self) -> str:
        return digest_bytes(f"{len(self.offsets)} strings".encode(), self.offsets, self.payload)

    def read(self, problems: Problems) -> TextBlock:
        count, offsets = len(self.offsets) - 1, self.offsets.copy()
        return TextBlock(self.file, np.arange(1, count + 1), count, as_array(self.payload), offsets[:-1], offsets[1:])


class RecordSource(Source):
    """Each record is copied as it arrives, so a generator may reuse its buffers.

    With `media`, a Pillow image becomes Hugging Face's struct of `bytes` and `path`, and a path becomes a string.
    `mend` is applied to each record as it is read.
    """

    def __init__(
        self,
        file: InputFile,
        cutting: Cutting,
        records: Iterable[Any],
        *,
        media: bool = False,
        mend: Mender | None = None,
    ) -> None:
        super().__init__(file, cutting)
        self._records = records
        self._media, self._mend = media, mend

    def parts(self) -> Iterator[Part]:
        full, group = self.cutting.part_bytes / _MEMORY_FACTOR, self.cutting.group
        snapshots, strings, characters = _Snapshots(self.file, self._media), list[str](), 0
        for record in self._records:
            if snapshots.size + characters >= full and (snapshots.count + len(strings)) % group == 0:
                yield self._part(snapshots, strings)
                snapshots, strings, characters = _Snapshots(self.file, self._media), [], 0
            if type(record) is str:  # It cannot change, so it can wait to be encoded with the others.
                strings.append(record)
                characters += len(record) + _STRING_OVERHEAD
            else:
                snapshots.add(*strings, record)
                strings, characters = [], 0
        yield self._part(snapshots, strings)

    def _part(self, snapshots: "_Snapshots", strings: list[str]) -> Part:
        if strings and not snapshots.count:
            with suppress(UnicodeEncodeError):
                encoded = list(map(str.encode, strings))
                lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
                if lengths.max() <= limits.MAX_RECORD_BYTES:
                    return StringsPart(self.file, int(lengths.sum()), b"".join(encoded), offsets_of(lengths))
        snapshots.add(*strings)
        return replace(snapshots.part(), mend=self._mend)


@dataclass(frozen=True, repr=False)
class Unusable:
    """Stands for a value that is neither text, nor numbers, nor a container, such as an image in a spare field."""

    type_name: str

    def __repr__(self) -> str:
        return f"<{self.type_name}>"


class _Snapshots:
    def __init__(self, file: InputFile, media: bool) -> None:
        self._file = file
        self._buffer = io.BytesIO()
        self._pickler = _PlainPickler(self._buffer, media)
        self._problems = Problems()
        self.count = self.size = 0

    def add(self, *records: Any) -> None:
        for record in records:
            self._add(record)

    def _add(self, record: Any) -> None:
        self.count += 1
        try:
            self._pickler.dump(record)
            fault = too_long("record") if self._buffer.tell() - self.size > limits.MAX_RECORD_BYTES else None
        except (RecursionError, ValueError) as error:
            fault = str(error) if isinstance(error, BadRecordError) else _TOO_DEEP
            self._pickler = _PlainPickler(self._buffer, self._pickler.media)
        if fault:
            self._problems.error(self._file.name, self.count, fault)
            self._buffer.truncate(self._buffer.seek(self.size))
        self.size = self._buffer.tell()

    def part(self) -> RecordPart:
        return RecordPart(self._file, self.size, self._buffer.getvalue(), self.count, tuple(self._problems))


class _PlainPickler(pickle.Pickler):
    """Equal values give equal bytes, and loading them needs none of the user's classes."""

    def __init__(self, file: io.BytesIO, media: bool) -> None:
        super().__init__(file, protocol=4)
        self.media = media
        self.fast = True  # Otherwise the bytes depend on which values happen to be the same object.

    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in scalars and containers."""
        if value is _same or value is _array or value is Unusable:
            return NotImplemented
        if self.media and isinstance(value, os.PathLike):
            return _same, (os.fspath(value),)
        if self.media and is_a(value, "PIL.Image", "Image"):
            from snugbatch.inputs.pillow_images import file_bytes  # Text does without Pillow.

            return _same, ({"bytes": file_bytes(value), "path": None},)
        if isinstance(value, np.generic):
            return _same, (
                value.item() if value.dtype.kind in "biufUS" and value.dtype != np.longdouble else str(value),
            )
        for plain in (str, int, float):
            if isinstance(value, plain):
                return _same, (str.__str__(value) if plain is str else plain(value),)
        if isinstance(value, Mapping):
            return _same, (dict(value),)
        if (array := _as_array(value)) is not None:
            if array.dtype.kind in "biuf" and array.ndim:
                return _array, (array.tobytes(), array.dtype.str, array.shape)
            return _same, (array.tolist(),)
        if isinstance(value, Sequence):
            return _same, (list(value),)
        return Unusable, (type(value).__name__,)


def _as_array(value: Any) -> Array | None:
    """NumPy's arrays, and the tensors and columns of other libraries."""
    if isinstance(value, type) or not hasattr(value, "__array__"):
        return None
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        return None


def _same(value: Any) -> Any:
    return value


def _array(content: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(content, dtype).reshape(shape)


# A pickle spells out the module of these three, and stores keep the pickles' digests. So that name never changes.
_same.__module__ = _array.__module__ = Unusable.__module__ = "snugbatch.reading.record_parts"
sys.modules[Unusable.__module__] = sys.modules[__name__]
