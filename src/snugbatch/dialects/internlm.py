"""InternLM's token files: JSON Lines in `train.bin`, and in `train.bin.meta` each line's byte offset and tokens."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.exporting import exported_file, refuse_existing
from snugbatch.core.problems import DataError, Problems, count, quote, warn
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array, Batch
from snugbatch.fields.findings import Findings
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.rows import Rows, row_sums
from snugbatch.inputs.blocks import JsonBlock
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.jobs import JobMaker, PartsJob, ShardDraft
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.shards import Shard

_FIX = "the lines are read all the same, and `snugbatch export --format internlm` writes a true meta"


def meta_of(file: InputFile) -> InputFile | None:
    if file.location is None or not os.access(path := file.location + ".meta", os.F_OK) or not Path(path).is_file():
        return None
    return InputFile(path, file.name + ".meta")


def job_makers(metas: Mapping[str, InputFile], *, added: int) -> dict[str, JobMaker]:
    """`metas` are by the name of their file. `added` is how many tokens the build adds to each record."""
    digests = {name: digest_file(Path(str(meta.location))) for name, meta in metas.items()}
    return {name: partial(_MetaJob, meta=meta, meta_digest=digests[name], added=added) for name, meta in metas.items()}


@dataclass(frozen=True, kw_only=True)
class _MetaJob(PartsJob):
    """Also compares its part with the file's `meta`."""

    meta: InputFile
    meta_digest: str
    added: int

    def digests(self) -> dict[str, str]:
        return {**super().digests(), self.meta.name: digest_json([self.meta_digest, self.parts[0].offset])}

    def complete(self, shard: ShardDraft) -> None:
        [records], offset = shard.blocks, self.parts[0].offset
        if (
            offset is not None
            and isinstance(records.block, JsonBlock)
            and isinstance(ids := records.encoded["tokens"], Ragged)
        ):
            counts = np.where(records.sound, ids.lengths - self.added, -1)
            shard.info["meta"] = _compare(self.meta, offset, records.block.starts + offset, counts)


def check_metas(metas: Mapping[str, InputFile], found: Findings) -> None:
    comparisons = defaultdict(list)
    for shard in found.shards:
        if "meta" in shard.info:
            comparisons[shard.file].append(shard.info["meta"])
    for name, own in comparisons.items():
        _check(metas[name], own, found.problems)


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


def _compare(meta: InputFile, part_offset: int, offsets: Array, counts: Array) -> dict[str, Any]:
    """What one part of a file makes of its meta. A count of -1 is a bad record's."""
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


def _check(meta: InputFile, comparisons: Sequence[dict[str, Any]], problems: Problems) -> None:
    """One warning for a wrong meta, which the original reader would follow to the wrong records."""
    rows, records = _read_meta(meta), sum(comparison["records"] for comparison in comparisons)
    fault = next((comparison["fault"] for comparison in comparisons if comparison["fault"]), None)
    if rows is None:
        fault = "the meta is not a NumPy file of integers with the shape [records, 2]"
    elif fault is None and len(rows) != records:
        fault = f"the meta lists {len(rows):,} records, but the file has {records:,}"
    if fault:
        problems.warning(meta.path or meta.name, None, f"{fault}; {_FIX}")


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


def _read_meta(meta: InputFile) -> Array | None:
    assert meta.path is not None
    try:
        rows = np.lib.format.open_memmap(meta.path, mode="r")  # It never unpickles.
    except Exception:  # noqa: BLE001 - NumPy's header parser raises all sorts.
        return None
    if rows.shape == (0,):  # as the original writes an empty one
        return np.empty((0, 2), np.int64)
    return rows if rows.ndim == 2 and rows.shape[1] == 2 and rows.dtype.kind in "iu" else None
