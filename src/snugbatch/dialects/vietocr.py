"""VietOCR: reading and writing its LMDB databases, and its batches."""

import errno
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.exporting import refuse_existing
from snugbatch.core.extras import require
from snugbatch.core.files import sync_folder, unfinished_file
from snugbatch.core.problems import DataError, Problems
from snugbatch.core.types import Batch

_DATA_FILE = "data.mdb"
_RECORDS_IN_TRANSACTION = 1000


class Record(NamedTuple):
    """`number` is the end of its keys, such as `b"000000007"`. What the database lacks is empty."""

    number: bytes
    image: bytes
    label: bytes
    path: bytes


def as_batch(plain: Batch) -> Batch:
    """VietOCR's keys, from ours."""
    targets = plain["targets"]
    return {
        "img": plain["images"],
        "tgt_input": np.ascontiguousarray(plain["labels"].T),
        "tgt_output": np.pad(targets[:, 1:], [(0, 0), (0, 1)]),
        "tgt_padding_mask": np.arange(targets.shape[1]) >= plain["label_lengths"][:, None] - 1,
        "filenames": plain["filenames"],
        "loss_weights": plain["loss_weights"],
    }


def data_file(database: Path) -> Path | None:
    """The file that holds an LMDB, or None if the path is some other file or folder."""
    if not database.is_dir():
        return database if database.suffix.lower() in (".mdb", ".lmdb") else None
    return database / _DATA_FILE if (database / _DATA_FILE).is_file() else None


def list_images(file: Path, problems: Problems) -> Iterator[tuple[bytes, int]]:
    """Each image's number and length. The keys count: VietOCR writes a `num-samples` that is one too few."""
    with _reading(file) as transaction:
        images = 0
        for number, content in _with_prefix(transaction, b"image-"):
            images += 1
            yield number, len(content)
        for number, _ in _with_prefix(transaction, b"label-"):
            if transaction.get(b"image-" + number) is None:
                name = number.decode(errors="replace")
                problems.error(file, None, f"label-{name} has no image-{name}; make the database again")
        claimed = bytes(transaction.get(b"num-samples", b"0")).strip()
        if not images and transaction.get(b"num-samples") is None:
            raise DataError.at(file, None, "this LMDB has no keys such as image-000000000; give one made for VietOCR")
        if claimed.isdigit() and len(claimed) < 20 and int(claimed) > images:
            message = (
                f"num-samples is {int(claimed):,}, but there are {images:,} images; the database may be half built"
            )
            problems.warning(file, None, message)


def read_records(file: Path, first: bytes, last: bytes) -> list[Record]:
    """Those with numbers from `first` to `last`. No handle stays open, so none can reach a forked process."""
    records = []
    with _reading(file) as transaction:
        for number, image in _with_prefix(transaction, b"image-", first):
            if number > last:
                break
            label, path = (bytes(transaction.get(kind + number, b"")) for kind in (b"label-", b"path-"))
            records.append(Record(number, bytes(image), label, path))
    return records


def write_database(
    folder: Path,
    samples: Iterable[tuple[bytes, str, str, tuple[int, int]]],
    *,
    count: int,
    content_bytes: int,
    overwrite: bool,
) -> None:
    """Each sample is (image file's bytes, label, path, (width, height))."""
    lmdb = require("lmdb", extra="lmdb", purpose="Writing an LMDB")
    if folder.is_file():
        raise NotADirectoryError(errno.ENOTDIR, "is a file, but an LMDB is a folder; choose another", str(folder))
    refuse_existing(folder / _DATA_FILE, overwrite=overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    items = _items(samples)
    room = 2 * content_bytes + (32 << 10) * count + (64 << 20)  # Only address space: the file grows as it is written.
    with unfinished_file(folder, known_as=folder / _DATA_FILE) as unfinished:
        try:
            with lmdb.open(str(unfinished.path), subdir=False, lock=False, sync=False, map_size=room) as database:
                while some := list(islice(items, _RECORDS_IN_TRANSACTION)):
                    with database.begin(write=True) as transaction:
                        transaction.cursor().putmulti(some)
        except lmdb.Error as error:
            raise OSError(errno.EIO, f"cannot be written ({error}); check that the disk has room") from error
        unfinished.finish(_DATA_FILE)
    sync_folder(folder)


def _items(samples: Iterable[tuple[bytes, str, str, tuple[int, int]]]) -> Iterator[tuple[bytes, bytes]]:
    number = -1
    for number, (image, label, path, (width, height)) in enumerate(samples):
        yield b"image-%09d" % number, image
        yield b"label-%09d" % number, label.encode()
        yield b"path-%09d" % number, path.encode()
        yield b"dim-%09d" % number, struct.pack("<2i", height, width)
    yield b"num-samples", b"%d" % (number + 1)


@contextmanager
def _reading(file: Path) -> Iterator[Any]:
    lmdb = require("lmdb", extra="lmdb", purpose="Reading an LMDB")
    file_bytes = file.stat().st_size
    try:
        with lmdb.open(str(file), subdir=False, readonly=True, lock=False, create=False) as database:
            # The file is mapped, so reading past its end would kill the process.
            needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if file_bytes < needed:
                raise DataError.at(file, None, f"is cut off: it has {file_bytes:,} of {needed:,} bytes; copy it again")
            with database.begin(buffers=True) as transaction:
                yield transaction
    except lmdb.Error as error:
        fix = "close it first" if "already open" in str(error) else "copy it again, or build from the annotation file"
        raise DataError.at(file, None, f"cannot be read as an LMDB ({error}); {fix}") from None


def _with_prefix(transaction: Any, prefix: bytes, first: bytes = b"") -> Iterator[tuple[bytes, memoryview]]:
    cursor = transaction.cursor()
    for key, value in cursor if cursor.set_range(prefix + first) else ():
        if not (name := bytes(key)).startswith(prefix):
            break
        yield name.removeprefix(prefix), value
