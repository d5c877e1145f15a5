"""The LMDB databases of VietOCR and its kin, as records."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from snugbatch.core.extras import require
from snugbatch.core.findings import Findings
from snugbatch.core.problems import BadRecordError, DataError, quote
from snugbatch.dialects.lines.records import line_weight
from snugbatch.dialects.pictures import IMAGE, TEXT
from snugbatch.dialects.vietocr import DATA_FILE
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.listing import Entry, ListedSource
from snugbatch.inputs.sources import Reading, Source


def data_file(database: Path) -> Path | None:
    """The file that holds an LMDB, or `None` if the path leads to no such thing."""
    file = database / DATA_FILE if database.is_dir() else database
    return file if file.suffix.lower() in (".mdb", ".lmdb") and file.is_file() else None


def database_source(file: InputFile, reading: Reading, labelled: bool) -> Source:
    """A listed record is the end of its keys, such as `b"000000007"`, and its image's length."""
    return ListedSource(
        file,
        reading,
        partial(_entries, file),
        lambda entry: line_weight(entry.record[1]),
        name=lambda entry: entry.record[0].hex(),
        fetch=partial(_fetch, file, (reading.encoding or "utf-8") if labelled else None),
    )


def _entries(file: InputFile, found: Findings) -> Iterator[Entry]:
    """The keys say what there is, since VietOCR writes a `num-samples` that is one too few."""
    with _transaction(file) as transaction:
        # All at once, because a process can have a database open only once.
        images = [(number, len(content)) for number, content in _with_prefix(transaction, b"image-")]
        for number, _ in _with_prefix(transaction, b"label-"):
            if transaction.get(b"image-" + number) is None:
                name = number.decode(errors="replace")
                found.problems.error(file.name, None, f"label-{name} has no image-{name}; make the database again")
        claimed = bytes(transaction.get(b"num-samples", b"")).strip()
    if not images and not claimed:
        fault = "this LMDB has no keys such as image-000000000; give one made for VietOCR"
        raise DataError.at(file.location or file.name, None, fault)
    if claimed.isdigit() and len(claimed) < 20 and int(claimed) > len(images):
        counts = f"num-samples is {int(claimed):,}, but there are {len(images):,} images"
        found.problems.warning(file.name, None, f"{counts}; the database may be half built")
    return (Entry(file, line, image) for line, image in enumerate(images, 1))


def _fetch(file: InputFile, encoding: str | None, listed: list[tuple[bytes, int]]) -> list[Any]:
    """Without an `encoding`, no label is read. No handle stays open, so none can reach a forked process."""
    with _transaction(file) as transaction:
        return [_record(transaction, number, encoding) for number, _ in listed]


def _record(transaction: Any, number: bytes, encoding: str | None) -> dict[str, Any] | BadRecordError:
    image, label, path = (bytes(transaction.get(kind + number, b"")) for kind in (b"image-", b"label-", b"path-"))
    name = (path or b"image-" + number).decode(errors="backslashreplace")
    try:
        text = label.decode(encoding).removeprefix("\ufeff") if encoding else None
    except UnicodeDecodeError as error:
        fix = "name the labels' encoding with --encoding (encoding=)"
        return BadRecordError(f"{name}: the label {quote(label)} is not valid {error.encoding}; {fix}")
    return {IMAGE: {"bytes": image, "path": name}, TEXT: text}


@contextmanager
def _transaction(file: InputFile) -> Iterator[Any]:
    lmdb, path = require("lmdb", extra="lmdb", purpose="Reading an LMDB"), file.path
    assert path is not None
    file_bytes = path.stat().st_size
    try:
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False, create=False) as database:
            # The file is mapped, so reading past its end would kill the process.
            needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if file_bytes < needed:
                raise DataError.at(path, None, f"is cut off: it has {file_bytes:,} of {needed:,} bytes; copy it again")
            with database.begin(buffers=True) as transaction:
                yield transaction
    except lmdb.Error as error:
        fix = "close it first" if "already open" in str(error) else "copy it again, or build from the annotation file"
        raise DataError.at(path, None, f"cannot be read as an LMDB ({error}); {fix}") from None


def _with_prefix(transaction: Any, prefix: bytes) -> Iterator[tuple[bytes, memoryview]]:
    cursor = transaction.cursor()
    for key, value in cursor if cursor.set_range(prefix) else ():
        if not (name := bytes(key)).startswith(prefix):
            break
        yield name.removeprefix(prefix), value
