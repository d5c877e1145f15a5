"""VietOCR: its batches, and writing its LMDB databases."""

import errno
import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from snugbatch.core.exporting import refuse_existing
from snugbatch.core.extras import require
from snugbatch.core.files import sync_folder, unfinished_file
from snugbatch.core.types import Batch
from snugbatch.planning.batch import BatchPlan

DATA_FILE = "data.mdb"
_RECORDS_IN_TRANSACTION = 1000


def as_batch(batch: Batch, plan: BatchPlan) -> Batch:
    """VietOCR's keys, from ours."""
    targets = batch["targets"]
    return {
        "img": batch["images"],
        "tgt_input": np.ascontiguousarray(batch["labels"].T),
        "tgt_output": np.pad(targets[:, 1:], [(0, 0), (0, 1)]),
        "tgt_padding_mask": np.arange(targets.shape[1]) >= batch["label_lengths"][:, None] - 1,
        "filenames": batch["filenames"],
        "loss_weights": batch["loss_weights"],
    }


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
    refuse_existing(folder / DATA_FILE, overwrite=overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    items = _items(samples)
    room = 2 * content_bytes + (32 << 10) * count + (64 << 20)  # Only address space: the file grows as it is written.
    with unfinished_file(folder, known_as=folder / DATA_FILE) as unfinished:
        try:
            with lmdb.open(str(unfinished.path), subdir=False, lock=False, sync=False, map_size=room) as database:
                while some := list(islice(items, _RECORDS_IN_TRANSACTION)):
                    with database.begin(write=True) as transaction:
                        transaction.cursor().putmulti(some)
        except lmdb.Error as error:
            raise OSError(errno.EIO, f"cannot be written ({error}); check that the disk has room") from error
        unfinished.finish(DATA_FILE)
    sync_folder(folder)


def _items(samples: Iterable[tuple[bytes, str, str, tuple[int, int]]]) -> Iterator[tuple[bytes, bytes]]:
    number = -1
    for number, (image, label, path, (width, height)) in enumerate(samples):
        yield b"image-%09d" % number, image
        yield b"label-%09d" % number, label.encode()
        yield b"path-%09d" % number, path.encode()
        yield b"dim-%09d" % number, struct.pack("<2i", height, width)
    yield b"num-samples", b"%d" % (number + 1)
