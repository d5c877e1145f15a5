"""The workers' side of a build: a chunk's records go through the schema into a shard, unless that shard is there."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.building.schema import Schema
from snugbatch.core.digests import digest_file, digest_json
from snugbatch.core.files import stamp
from snugbatch.core.findings import Findings
from snugbatch.core.hashing import hash_order
from snugbatch.core.problems import DataError, Problem
from snugbatch.inputs.files import InputFile, stored_path
from snugbatch.inputs.links import Link
from snugbatch.inputs.sources import Chunk, Source
from snugbatch.inputs.splits import tally_linked_splits
from snugbatch.storage.manifest import SHARD_NAME
from snugbatch.storage.shards import KEY, REPEATS, map_file, read_receipt, write_shard


@dataclass(frozen=True)
class Receipt:
    """What the driver learns of a chunk and its shard. Files are known by their names, and lines count in the chunk."""

    inputs: Sequence[str]
    input_bytes: int
    lines_before: int | None
    line_count: int
    file: str
    bytes: int
    rows: int
    order: int
    is_kept: bool
    found: Findings
    #: How many samples each input gave.
    sources: Sequence[tuple[str, int]]
    #: Of the files that the records name, if any: a hash of their stamps, and whether all are inputs too.
    links_stamp: str | None
    links_are_inputs: bool


@dataclass(frozen=True)
class ShardMaker:
    """All that a worker needs beside its chunks."""

    folder: Path
    schema: Schema
    #: The hash of all that shards depend on, apart from their chunks.
    recipe: str
    #: The shards that are in the folder, by the hash that starts their names.
    existing: Mapping[str, Sequence[str]]

    def run(self, task: Chunk | Source) -> list[Receipt]:
        return list(map(self._run, chunks_of(task)))

    def _run(self, chunk: Chunk) -> Receipt:
        stamps = {file.location: stamp(file.location) for file in chunk.files if file.location is not None}
        made_from = digest_json([self.recipe, chunk.digest(), list(map(self._place, chunk.files))])
        for shard in filter(is_whole, map(self.folder.joinpath, self.existing.get(made_from, ()))):
            links, changed = links_now(shard, self.schema.root)
            if not changed:
                return _receipt(chunk, shard, links, is_kept=True)
        try:
            block = chunk.read()
            columns, starts = self.schema.columns(block)
            links = [link for _, link in sorted(block.links.items())]
            stamps = {link.path: link.stamp for link in links} | stamps
        finally:  # A shard of the new content must not be kept under the hash of the old.
            refuse_changed(path for path, was in stamps.items() if stamp(path) != was)
        tally_linked_splits((link.name for link in links), block.found)
        rows = np.bincount(block.file_numbers[starts], minlength=len(block.files)).tolist()
        info = {
            "sources": [[file.name, own] for file, own in zip(block.files, rows, strict=True)],
            "links": {link.name: link.hash for link in links},
        }
        counts = {"rows": len(starts), "line_count": block.line_count, "order": _order_of(columns)}
        shard = write_shard(self.folder, made_from, columns, {"info": info, "found": block.found.to_json(), **counts})
        return _receipt(chunk, shard, links, is_kept=False)

    def _place(self, file: InputFile) -> str | list[str]:
        """Its name and, if its records' paths start at its own folder, the way there from where stored paths start."""
        if self.schema.paths_start_beside_input and file.path:
            return [file.name, os.path.relpath(file.path, self.schema.root)]
        return file.name


def links_now(shard: Path, root: str) -> tuple[list[Link], list[str]]:
    """Hash the files that a shard's records name again. Gives them, and the paths of those that have changed."""
    hashes = read_receipt(map_file(shard))["info"]["links"]
    links = [_link(str(stored_path(Path(root), name)), name) for name in hashes]
    return links, [link.path for link in links if link.hash != hashes[link.name]]


def chunks_of(task: Chunk | Source) -> Iterable[Chunk]:
    return [task] if isinstance(task, Chunk) else task.chunks()


def refuse_changed(paths: Iterable[str]) -> None:
    message = "changed while the build was reading it; build again once it is complete"
    if problems := [Problem(path, None, message) for path in paths]:
        raise DataError(problems=problems)


def is_whole(shard: Path) -> bool:
    name = SHARD_NAME.fullmatch(shard.name)
    return name is not None and shard.is_file() and digest_file(shard) == name["digest"]


def _link(path: str, name: str) -> Link:
    with suppress(OSError):
        return Link.to(path, name)._replace(content=None)
    return Link(path, name, stamp(path), None)


def _order_of(columns: Mapping[str, Any]) -> int:
    """Hash the keys and the repeats, where a repeat of 1 changes nothing."""
    if REPEATS not in columns:
        return hash_order(columns[KEY])
    return hash_order(columns[KEY] + (columns[REPEATS].view(np.uint64) ^ np.float64(1).view(np.uint64)).byteswap())


def _receipt(chunk: Chunk, shard: Path, links: Sequence[Link], *, is_kept: bool) -> Receipt:
    """Read it from the shard itself, so that a kept shard and a new one cannot differ."""
    content = map_file(shard)
    noted = read_receipt(content)
    return Receipt(
        inputs=[file.name for file in chunk.files],
        input_bytes=chunk.size,
        lines_before=chunk.lines_before,
        line_count=noted["line_count"],
        file=shard.name,
        bytes=content.size,
        rows=noted["rows"],
        order=noted["order"],
        is_kept=is_kept,
        found=Findings.from_json(noted["found"]),
        sources=noted["info"]["sources"],
        links_stamp=digest_json([link.stamp for link in links]) if links else None,
        links_are_inputs={link.path for link in links} <= {file.location for file in chunk.files},
    )
