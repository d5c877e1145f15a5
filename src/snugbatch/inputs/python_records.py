"""Records from Python, cut into chunks: as Arrow tables while they are regular, and from then on as plain copies."""

import array
import io
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.columns import to_arrow
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import BadRecordError
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.inputs.arrow_rows import cut_tables
from snugbatch.inputs.arrow_values import Mender
from snugbatch.inputs.blocks import BARE, Block, Objects
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.iterables import is_a, is_repeatable, items_of
from snugbatch.inputs.sources import Chunk, Reading, Source
from snugbatch.inputs.text import too_long

# A value takes far more memory as a Python object than pickled.
_MEMORY_FACTOR = 4
_BATCHES_A_CHUNK = 8
# What a record counts toward a batch: a string beyond its characters, and any other.
_STRING_BYTES, _RECORD_BYTES = 16, 2048
_NUMBER_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_TOO_DEEP = "this record contains itself, or is nested hundreds of levels deep; flatten it"


class RecordSource(Source):
    """A record that can change is copied as it arrives, so a generator may reuse its buffers.

    Where media are wanted, a Pillow image becomes Hugging Face's struct of `bytes` and `path`, and a path a string.
    `mend` is applied to each record as it is read.
    """

    def __init__(self, file: InputFile, reading: Reading, records: Any, mend: Mender | None) -> None:
        super().__init__(file, reading)
        self._records, self._mend = records, mend
        self.repeatable = is_repeatable(records)

    def chunks(self) -> Iterator[Chunk]:
        items, irregular = items_of(self._records), list[Any]()
        for chunk in cut_tables(self.file, self._tables(items, irregular), self.reading):
            if chunk.rows or not irregular:
                yield chunk
        if irregular:
            yield from self._copied(chain(irregular, items))

    def _tables(self, items: Iterator[Any], batch: list[Any]) -> Iterator[pa.Table]:
        """Batches of whole groups. The first that is no table like those before it is left in `batch`."""
        can_wait, schema = isinstance(self._records, list | tuple | np.ndarray), None
        full, group = self.reading.shard_bytes / _BATCHES_A_CHUNK, self.reading.group
        while True:
            size = 0
            for record in items:
                batch.append(record)
                if type(record) is str:
                    size += len(record) + _STRING_BYTES
                elif can_wait:
                    size += _RECORD_BYTES
                else:
                    return
                if size >= full and len(batch) % group == 0:
                    break
            table = _as_table(batch)
            if table is None or (schema is not None and table.schema != schema):
                return
            batch.clear()
            schema = table.schema
            yield table

    def _copied(self, records: Iterable[Any]) -> Iterator[Chunk]:
        full, copies = self.reading.shard_bytes / _MEMORY_FACTOR, _Copies(self.reading.media)
        for record in records:
            if copies.size >= full and copies.count % self.reading.group == 0:
                yield _CopiedChunk(self.file, copies.size, copies.buffer.getvalue(), copies.count, self._mend)
                copies = _Copies(self.reading.media)
            copies.add(record)
        yield _CopiedChunk(self.file, copies.size, copies.buffer.getvalue(), copies.count, self._mend)


@dataclass(frozen=True, eq=False)
class _CopiedChunk(Chunk):
    #: One pickle for each of `count` records, made in this run by `_Copies`.
    payload: bytes
    count: int
    mend: Mender | None

    def digest(self) -> str:
        return digest_bytes(b"records", self.payload)

    def read(self) -> Block:
        unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(self.payload), 1024))  # noqa: S301 - never from a file
        values = [unpickler.load() for _ in range(self.count)]
        content = _PlainObjects(list(map(self.mend, values)) if self.mend else values)
        return Block(content, self.files, np.arange(1, self.count + 1), self.count)


class _PlainObjects(Objects):
    def table(self) -> pa.Table | None:
        return _as_table(self.records)


def _as_table(records: Sequence[Any]) -> pa.Table | None:
    """Strings, lists of ids, or dicts that all have the same keys, and under each strings, numbers or lists of ids."""
    with suppress(TypeError, KeyError, OverflowError, UnicodeEncodeError):
        if set(map(type, records)) != {dict}:
            return pa.Table.from_arrays([_as_column(records)], [BARE])
        keys = list(records[0])
        if set(map(type, keys)) == {str} and BARE not in keys and len(set(map(len, records))) == 1:
            return pa.Table.from_arrays([_as_column([record[key] for record in records]) for key in keys], keys)
    return None


def _as_column(values: Sequence[Any]) -> pa.Array:
    kinds = set(map(type, values))
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is str:
        return to_arrow(list(values))
    if kind in _NUMBER_TYPES:
        return to_arrow(np.array(values, _NUMBER_TYPES[kind]))
    if kind is list:
        return to_arrow(_whole_numbers(values))
    if kind is np.ndarray:
        dtype = values[0].dtype
        if dtype.kind in "iu" and dtype.isnative and all(row.dtype == dtype and row.ndim == 1 for row in values):
            return to_arrow(Ragged.from_rows(values, dtype))
    raise TypeError("these values make no plain column")


def _whole_numbers(rows: Sequence[list[Any]]) -> Ragged:
    numbers = array.array("q")  # Unlike NumPy, it refuses fractions and strings.
    for row in rows:
        numbers.fromlist(row)
    ids = Ragged.from_lengths(np.frombuffer(numbers, np.int64), list(map(len, rows)))
    bits = np.flatnonzero(ids.values.view(np.uint64) <= 1)
    owners = np.searchsorted(ids.offsets, bits, "right") - 1
    written = map(getitem, map(rows.__getitem__, owners.tolist()), (bits - ids.offsets[owners]).tolist())
    if bool in set(map(type, written)):
        raise TypeError("True and False are no numbers")
    return ids


class _Copies:
    """Pickles, end to end. A `BadRecordError` takes the place of a record that cannot be copied."""

    def __init__(self, media: bool) -> None:
        self.buffer, self.count, self.size = io.BytesIO(), 0, 0
        self._pickler = _PlainPickler(self.buffer, media)

    def add(self, record: Any) -> None:
        try:
            self._pickler.dump(record)
            if self.buffer.tell() - self.size > limits.MAX_RECORD_BYTES:
                raise BadRecordError(too_long("record"))
        except (RecursionError, ValueError) as error:
            self.buffer.truncate(self.buffer.seek(self.size))
            self._pickler = _PlainPickler(self.buffer, self._pickler.media)
            self._pickler.dump(BadRecordError(str(error) if isinstance(error, BadRecordError) else _TOO_DEEP))
        self.count, self.size = self.count + 1, self.buffer.tell()


@dataclass(frozen=True, repr=False)
class Unusable:
    """Stands for a value that is neither text, nor numbers, nor a container, such as an image in a spare field."""

    type_name: str

    def __repr__(self) -> str:
        return f"<{self.type_name}>"


class _PlainPickler(pickle.Pickler):
    """Equal values give equal bytes, and loading them needs none of the user's classes."""

    def __init__(self, file: io.BytesIO, media: bool) -> None:
        super().__init__(file, protocol=4)
        self.media = media
        self.fast = True  # Otherwise the bytes depend on which values happen to be the same object.

    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in scalars and containers."""
        if value is _same or value is _array or value is Unusable or value is BadRecordError:
            return NotImplemented
        if isinstance(value, BadRecordError):
            return BadRecordError, value.args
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
