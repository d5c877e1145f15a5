"""The folder that a build writes into: which of its files are the store's, and putting a new store in its place."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa

from snugbatch.core.digests import digest_file
from snugbatch.core.files import sync_folder, write_whole
from snugbatch.core.problems import DataError, Problem
from snugbatch.storage.manifest import ASSET_NAME, MANIFEST, SHARD_NAME, ForeignManifestError, Manifest, read_manifest
from snugbatch.storage.shards import map_file, read_receipt
from snugbatch.storage.sources import SOURCES, SourcesFile, read_sources

PROBLEMS = "problems.jsonl"
# Where a failed build lists its problems if `problems.jsonl` belongs to an earlier store.
UNPUBLISHED_PROBLEMS = "problems.unpublished.jsonl"


def shards_by_origin(folder: Path) -> dict[str, list[str]]:
    """The names of the shards in a folder, by the hash of what they were made from."""
    found = defaultdict(list)
    for name in sorted(path.name for path in folder.iterdir()):
        if match := SHARD_NAME.fullmatch(name):
            found[match["origin"]].append(name)
    return dict(found)


def remove_new_shards(folder: Path, earlier: Mapping[str, Sequence[str]]) -> None:
    """Remove those that an `earlier` call of `shards_by_origin` did not find."""
    for name in {*chain(*shards_by_origin(folder).values())}.difference(*earlier.values()):
        (folder / name).unlink()


def earlier_manifest(folder: Path, *, overwrite: bool) -> Manifest | None:
    """That of the store in the folder. What is no store, or a damaged one that must stay, is refused."""
    is_there = (folder / MANIFEST).exists()
    try:
        return read_manifest(folder)
    except DataError as error:
        _refuse_strangers(folder)
        if isinstance(error, ForeignManifestError) or (is_there and not overwrite):
            raise
        return None


def _refuse_strangers(folder: Path) -> None:
    """For a folder with no readable manifest: a file of the user's must not be replaced because of its name."""
    if shards_by_origin(folder) or read_sources(folder) != SourcesFile():
        return
    for path in (folder / MANIFEST, folder / SOURCES, folder / PROBLEMS):
        if path.exists() and not (path.name == PROBLEMS and _lists_problems(path)):
            raise DataError.at(path, None, "is not a store's, and a build would replace it; choose another folder")


def _lists_problems(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError, TypeError):
        Problem(**json.loads(file.readline(1 << 20) or '{"file": "", "line": 0, "message": ""}'))
        return True
    return False


def problem_lines(problems: Sequence[Problem]) -> bytes:
    lines = (json.dumps(vars(problem), ensure_ascii=False) + "\n" for problem in problems)
    return "".join(lines).encode(errors="backslashreplace")


def write_assets(folder: Path, assets: Mapping[str, bytes]) -> None:
    for name, content in assets.items():
        _write_if_new(folder / name, content)


def publish(
    folder: Path,
    manifest: Manifest,
    sources: SourcesFile,
    problems: Sequence[Problem] | None,
    replaced: Manifest | None,
) -> None:
    """Make a store appear whose shards and assets are there, and remove the files that no longer belong to it.

    Only the manifest's rename changes what a reader sees: all that it needs has a name of its own until then.
    """
    if problems is not None:
        _write_if_new(folder / PROBLEMS, problem_lines(problems))
    if replaced is not None:
        sources = sources.succeeding(read_sources(folder), replaced.checksum)
    _write_if_new(folder / SOURCES, sources.kept_in(folder).to_bytes())
    sync_folder(folder)
    _write_if_new(folder / MANIFEST, manifest.to_bytes())
    sync_folder(folder)
    listed = {entry.file for entry in manifest.files}
    ours = {UNPUBLISHED_PROBLEMS, *(entry.file for entry in (replaced.files if replaced else ()))}
    for path in [path for path in folder.iterdir() if path.name not in listed]:
        with suppress(OSError):  # A leftover costs only room, and the next build tries again.
            if path.name in ours or _is_left_by_a_build(path):
                path.unlink()


def _is_left_by_a_build(path: Path) -> bool:
    """A user's file may have such a name too, but not such content."""
    if name := ASSET_NAME.fullmatch(path.name):
        return digest_file(path) == name["digest"]
    with suppress(pa.ArrowException, ValueError, TypeError, KeyError):
        return bool(SHARD_NAME.fullmatch(path.name) and read_receipt(map_file(path)))
    return False


def _write_if_new(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_whole(path, content)
