"""What the exports of all kinds share."""

import errno
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from snugbatch.core.files import replacing
from snugbatch.core.types import Array

_ENCODER = json.JSONEncoder(ensure_ascii=False)


def refuse_existing(path: Path, *, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(errno.EEXIST, "exists; pass overwrite=True (--overwrite) to replace it", str(path))


@contextmanager
def exported_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A file that appears, with its folders, once it is whole."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder; name the file to write", str(path))
    refuse_existing(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        yield file


def json_lists(numbers: Array, offsets: Array) -> list[bytes]:
    """Rows of whole numbers as JSON, without a Python object for each number."""
    import pyarrow.compute as pc  # Slow to import.

    rows = pa.LargeListArray.from_arrays(offsets, pa.array(numbers).cast(pa.large_string()))
    joined = pc.binary_join(rows, pa.scalar(", ", pa.large_string())).cast(pa.large_binary())
    return [b"[%b]" % row for row in joined.to_pylist()]


def write_json_lines(path: Path, records: Iterable[Mapping[str, object]], *, overwrite: bool) -> None:
    """A value that is `bytes` is JSON already."""
    with exported_file(path, overwrite=overwrite) as file:
        for record in records:
            file.write(b"{%b}\n" % b", ".join([_json(key) + b": " + _json(value) for key, value in record.items()]))


def _json(value: object) -> bytes:
    return value if isinstance(value, bytes) else _ENCODER.encode(value).encode(errors="backslashreplace")
