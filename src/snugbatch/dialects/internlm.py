"""InternLM's token files: JSON Lines in `train.bin`, and in `train.bin.meta` each line's byte offset and tokens."""

import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from snugbatch.core.exporting import exported_file, refuse_existing
from snugbatch.core.problems import DataError, Problem, count, quote, warn
from snugbatch.core.types import Array, Batch
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.rows import Rows, row_sums
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.in_place import mapped_bytes
from snugbatch.storage.shards import Shard

_FIX = "the lines are read all the same, and `snugbatch export --format internlm` writes a true meta"


def wrong_metas(paths: Iterable[str]) -> Iterator[Problem]:
    """Warn of each meta beside these files that the original reader would follow to the wrong records."""
    for path in (path for path in paths if path.endswith(".bin") and Path(f"{path}.meta").is_file()):
        if fault := _fault_of_meta(Path(f"{path}.meta"), mapped_bytes(Path(path))):
            yield Problem(f"{path}.meta", None, f"{fault}; {_FIX}", "warning")


def looking_ahead(batch: BatchPlan) -> BatchPlan:
    """Each piece with the token that follows it, since labels look one token ahead, even into the next pack."""
    lengths = batch.lengths.ravel()
    ends = lengths if batch.starts is None else batch.starts + lengths
    return replace(
        batch, lengths=lengths + ((ends < batch.sizes.ravel()) & ~batch.truncated), sizes=batch.sizes.ravel()
    )


def as_batch(batch: BatchPlan, rows: Rows) -> Batch:
    """InternLM's keys. The `rows` have shifted labels."""
    height, width = rows.input_ids.shape
    edges = rows.bounds.searchsorted(np.arange(height + 1) * width).tolist()
    bounds = [rows.bounds[edges[row] : edges[row + 1] + 1] - np.int32(row * width) for row in range(height)]
    return {
        "input_ids": rows.input_ids,
        "labels": rows.labels,
        "indexes": rows.positions,
        "type_ids": np.zeros_like(rows.input_ids),
        "cu_seqlens": np.stack(bounds) if len({len(row) for row in bounds}) == 1 else bounds,
        "loss_weights": (row_sums(batch, ~batch.filler) > 0).astype(np.float32),
    }


def export(reader: IdsReader, out: Path, *, overwrite: bool) -> None:
    """A `.bin` with its meta in each subfolder that the inputs were in."""
    numbers: dict[Path, int] = {}

    def destinations(shard: Shard) -> Array:
        names, lengths = shard.runs("sources")
        return np.repeat([numbers.setdefault(out / _bin_name(name), len(numbers)) for name in names], lengths)

    for shard in reader.table.shards:  # An input without a sample gets its pair of files too.
        destinations(shard)
    for path in numbers:
        refuse_existing(path, overwrite=overwrite)
    chosen, unmarkable = reader.table.per_row(destinations, np.int32), 0
    order = np.argsort(chosen, kind="stable")
    bounds = chosen[order].searchsorted(np.arange(len(numbers) + 1))

    def signed(values: Array) -> list[int]:
        nonlocal unmarkable
        unmarkable += int(np.count_nonzero(values[1:] == ~0))
        tokens: list[int] = (values + (values < 0)).tolist()
        return tokens

    for path, number in numbers.items():
        _write_pair(path, map(signed, reader.each(order[bounds[number] : bounds[number + 1]])), overwrite=overwrite)
    if unmarkable:
        warn(
            f"{count(unmarkable, 'token')} with id 0 carry no loss, which InternLM's minus sign cannot say, so they"
            " will be trained on; the jsonl format keeps the difference"
        )


def _bin_name(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise DataError(f"the store names the input {quote(name)}, which would lie outside the export's folder")
    return path if path.suffix.lower() == ".bin" else path.parent / "train.bin"


def _fault_of_meta(meta: Path, content: Array) -> str | None:
    """Judge its offsets, which must be rising starts of lines, up to that of the last."""
    try:
        rows: Array = np.lib.format.open_memmap(meta, mode="r")  # It never unpickles.
    except Exception:  # noqa: BLE001 - NumPy's header parser raises all sorts.
        rows = np.empty(())
    if rows.shape != (0,) and (rows.shape[1:] != (2,) or rows.dtype.kind not in "iu"):  # The original writes `[0]`.
        return "the meta is not a NumPy file of integers with the shape [records, 2]"
    starts = rows.reshape(-1, 2)[:, 0].astype(np.int64)
    is_right = (np.diff(starts, prepend=-1) > 0) & (starts < len(content))
    is_right[is_right] = (starts[is_right] == 0) | (content[starts[is_right] - 1] == ord("\n"))
    if not is_right.all():
        wrong = is_right.argmin()
        return f"entry {wrong} of the meta gives the offset {starts[wrong]}, where the next record does not start"
    rest = content[starts[-1] if len(starts) else 0 :][: 1 << 24].tobytes().strip()
    if b"\n" in rest if len(starts) else rest:
        return f"the meta lists {count(len(starts), 'record')}, but the file has more"
    return None


def _write_pair(path: Path, records: Iterable[list[int]], *, overwrite: bool) -> None:
    """The old meta goes first and the new one comes last, so a crash never leaves a pair that disagrees."""
    meta_path = path.with_name(path.name + ".meta")
    rows = array("q")
    with exported_file(meta_path, overwrite=overwrite) as meta_file, exported_file(path, overwrite=overwrite) as file:
        for tokens in records:
            rows.extend((file.tell(), len(tokens)))
            file.write(json.dumps({"tokens": tokens}).encode() + b"\n")
        np.save(meta_file, np.array(rows, np.int64).reshape(-1, 2))
        meta_path.unlink(missing_ok=True)
