"""InternLM's token files: JSON Lines in `train.bin`, and in `train.bin.meta` each line's byte offset and tokens."""

import json
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.problems import Problems
from snugbatch.core.types import Array
from snugbatch.datasets.exporting import exported_file
from snugbatch.inputs.files import InputFile

_FIX = "the lines are read all the same, and `snugbatch export --format internlm` writes a true meta"


def meta_of(file: InputFile) -> InputFile | None:
    if file.path is None or not (path := file.path.with_name(file.path.name + ".meta")).is_file():
        return None
    return InputFile(path, file.name + ".meta")


def compare_meta(meta: InputFile, part_offset: int, offsets: Array, counts: Array) -> dict[str, Any]:
    """What one part of a file makes of its meta, for `check_meta`. A count of -1 is a bad record's."""
    rows = _read_meta(meta)
    if rows is None or not len(offsets):
        return {"records": len(offsets), "fault": None}
    first = int(rows[:, 0].searchsorted(offsets[0])) if part_offset else 0
    claimed = rows[first : first + len(offsets)]
    offsets, counts, records = offsets[: len(claimed)], counts[: len(claimed)], len(offsets)
    wrong = np.flatnonzero((claimed[:, 0] != offsets) | ((claimed[:, 1] != counts) & (counts >= 0)))
    if not len(wrong):
        return {"records": records, "fault": None}
    i = wrong[0]
    fault = (
        f"entry {first + i} of the meta gives the offset {claimed[i, 0]} and {claimed[i, 1]} tokens, but the record"
        f" starts at byte {offsets[i]} and has {counts[i]}"
    )
    return {"records": records, "fault": fault}


def check_meta(meta: InputFile, comparisons: Sequence[dict[str, Any]], problems: Problems) -> None:
    """One warning for a wrong meta, which the original reader would follow to the wrong records."""
    rows, records = _read_meta(meta), sum(comparison["records"] for comparison in comparisons)
    fault = next((comparison["fault"] for comparison in comparisons if comparison["fault"]), None)
    if rows is None:
        fault = "the meta is not a NumPy file of integers with the shape [records, 2]"
    elif fault is None and len(rows) != records:
        fault = f"the meta lists {len(rows):,} records, but the file has {records:,}"
    if fault:
        problems.warning(meta.path or meta.name, None, f"{fault}; {_FIX}")


def write_pair(path: Path, records: Iterable[list[int]], *, overwrite: bool) -> None:
    """The old meta goes first and the new one comes last, so a crash never leaves a pair that disagrees."""
    meta_path = path.with_name(path.name + ".meta")
    rows = array("q")
    with exported_file(meta_path, overwrite=overwrite) as meta_file, exported_file(path, overwrite=overwrite) as file:
        for tokens in records:
            rows.extend((file.tell(), len(tokens)))
            file.write(json.dumps({"tokens": tokens}).encode() + b"\n")
        np.save(meta_file, np.array(rows, np.int64).reshape(-1, 2))
        meta_path.unlink(missing_ok=True)


def _read_meta(meta: InputFile) -> Array | None:
    assert meta.path is not None
    try:
        rows = np.lib.format.open_memmap(meta.path, mode="r")  # It never unpickles.
    except Exception:  # noqa: BLE001 - NumPy's header parser raises all sorts.
        return None
    if rows.shape == (0,):  # as the original writes an empty one
        return np.empty((0, 2), np.int64)
    return rows if rows.ndim == 2 and rows.shape[1] == 2 and rows.dtype.kind in "iu" else None
