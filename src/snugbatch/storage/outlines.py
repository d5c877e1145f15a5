"""The index of sizes that lies beside an uploaded store, so that it can be planned without its shards.

A shard's *outline* is all of it but its hashes and the values within lists and texts. Those of a few shards in a
row make one file, a compressed `.npz`, and `index-CHECKSUM.json` lists these files. Both are stored formats.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snugbatch.core.arrays import frozen, narrowest
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.storage.manifest import FileEntry, Manifest
from snugbatch.storage.shards import HASHES, PREFIX_PARTS, Shard

_FORMAT = "snugbatch index"
_FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"sizes-[0-9a-f]{32}\.npz")
# A stream wants one shard's outline at a time, and a loader all of them. A file also stays small beside a shard.
_BYTES_A_FILE = 1 << 18


@dataclass(frozen=True)
class Outline:
    names: list[str]
    info: dict[str, Any]
    numbers: dict[str, Array]
    offsets: dict[str, Array]
    lists: dict[str, Ragged]
    """Those that plans are made from, whole."""


def index_name(manifest: Manifest) -> str:
    return f"index-{manifest.checksum}.json"


def outline_files(shards: Iterable[Shard]) -> Iterator[tuple[FileEntry, int, bytes]]:
    """Each file, how many shards it covers, and its content."""
    arrays: dict[str, Any] = {}
    covered = size = 0
    for shard in shards:
        own = {"head": np.frombuffer(json.dumps({"names": shard.names, "info": shard.info}).encode(), np.uint8)}
        for column, name in enumerate(shard.names):
            if shard.has_offsets(name):
                own[f"lengths{column}"] = narrowest(np.diff(shard.offsets(name)))
                if name.endswith(PREFIX_PARTS):
                    own[f"values{column}"] = shard.lists(name).values.copy()
            elif name not in HASHES:
                own[f"numbers{column}"] = shard.numbers(name).copy()
        arrays |= {f"{shard.entry.digest}-{key}": array for key, array in own.items()}
        covered, size = covered + 1, size + sum(array.nbytes for array in own.values())
        if size >= min(_BYTES_A_FILE, shard.entry.bytes // 8):
            yield _packed(arrays, covered)
            arrays, covered, size = {}, 0, 0
    if covered:
        yield _packed(arrays, covered)


def read_outline(content: Any, digest: str) -> Outline:
    """That of the shard with this hash, out of the file that covers it."""
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        head = json.loads(arrays[f"{digest}-head"].tobytes())
        outline = Outline(head["names"], head["info"], {}, {}, {})
        for column, name in enumerate(outline.names):
            if (key := f"{digest}-lengths{column}") in arrays:
                outline.offsets[name] = frozen(offsets_of(arrays[key]))
                if (key := f"{digest}-values{column}") in arrays:
                    outline.lists[name] = Ragged(frozen(arrays[key]), outline.offsets[name])
            elif name not in HASHES:
                outline.numbers[name] = frozen(arrays[f"{digest}-numbers{column}"])
    return outline


def index_to_bytes(files: Sequence[tuple[FileEntry, int]]) -> bytes:
    listed = [{**vars(entry), "shards": covered} for entry, covered in files]
    return json.dumps({"format": _FORMAT, "format_version": _FORMAT_VERSION, "files": listed}).encode() + b"\n"


def parse_index(content: bytes, manifest: Manifest, path: str) -> dict[str, FileEntry]:
    """For each shard's name, the file with its outline."""
    try:
        document = json.loads(content)
        if document["format"] != _FORMAT or document["format_version"] != _FORMAT_VERSION:
            message = f"is not an index of version {_FORMAT_VERSION}, which this release reads; upgrade snugbatch"
            raise DataError.at(path, None, message)
        files: list[FileEntry] = []
        for listed in document["files"]:
            if not _FILE_NAME.fullmatch(listed["file"]) or not 0 < listed["shards"] <= len(manifest.all_shards):
                raise ValueError("it lists a file that is not one of sizes")
            files += [FileEntry(listed["file"], int(listed["bytes"]))] * listed["shards"]
        return {shard.file: file for shard, file in zip(manifest.all_shards, files, strict=True)}
    except DataError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError.at(path, None, f"is damaged ({error}); upload the store again") from None


def _packed(arrays: dict[str, Any], covered: int) -> tuple[FileEntry, int, bytes]:
    np.savez_compressed(file := io.BytesIO(), **arrays)
    content = file.getvalue()
    return FileEntry(f"sizes-{digest_bytes(content)}.npz", len(content)), covered, content
