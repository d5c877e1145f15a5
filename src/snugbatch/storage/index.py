"""The index that lies beside an uploaded store. `index-CHECKSUM.json` lists its files, and all are stored formats.

- `sizes-HASH.npz` has the *outlines* of a few shards in a row: all of each but its hashes and the values within lists
  and texts. `hashes-HASH.npz` has their keys and subjects in the same form. Version 1 had only the sizes.
- `images-HASH.zip` is a *pack*: some of the images that one shard links to, in the order of their names.
"""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np

from snugbatch.core.arrays import frozen, narrowest
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.storage.manifest import FileEntry, Manifest
from snugbatch.storage.shards import HASHES, PREFIX_PARTS, Shard
from snugbatch.storage.store import Store

#: By name, what opens each of some linked images and checks it.
Linked = Mapping[str, AbstractContextManager[bytes]]

_FORMAT = "snugbatch index"
_FORMAT_VERSION = 2
_FILE_NAME = re.compile(r"(sizes|hashes|images)-[0-9a-f]{32}\.(npz|zip)")
# A stream wants one shard's outline at a time, and a loader all of them. A file also stays small beside a shard.
_BYTES_A_FILE = 1 << 18
_BYTES_A_PACK = 16 << 20


@dataclass(frozen=True)
class Outline:
    names: list[str]
    info: dict[str, Any]
    numbers: dict[str, Array]
    offsets: dict[str, Array]
    lists: dict[str, Ragged]
    """Those that plans are made from, whole."""


@dataclass(frozen=True)
class Index:
    """By a shard's name, the files that it has. Its packs are by the name of the first image in each."""

    sizes: dict[str, FileEntry] = field(default_factory=dict)
    hashes: dict[str, FileEntry] = field(default_factory=dict)
    packs: dict[str, dict[str, FileEntry]] = field(default_factory=dict)


def index_name(manifest: Manifest) -> str:
    return f"index-{manifest.checksum}.json"


def index_files(store: Store, linked: Callable[[range], Linked]) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each file as the index lists it, and its content. `linked` gives the images of some samples."""
    for kind in ("sizes", "hashes"):
        yield from _outline_files(map(store.shard, store.manifest.all_shards), kind)
    firsts = offsets_of([shard.rows for shard in store.manifest.shards]).tolist()
    for shard, first in dict(zip(store.manifest.shards, firsts, strict=False)).items():
        images = linked(range(first, first + shard.rows))
        names = sorted(images, reverse=True)
        while names:
            with ZipFile(file := io.BytesIO(), "w") as pack:
                while names and file.tell() < _BYTES_A_PACK:
                    with images[name := names.pop()] as content:
                        pack.writestr(ZipInfo(name), content)
            yield _listed("images-{}.zip", file.getvalue(), shard=shard.file, first=pack.namelist()[0])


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
            elif (key := f"{digest}-numbers{column}") in arrays:
                outline.numbers[name] = frozen(arrays[key])
    return outline


def index_to_bytes(listed: list[dict[str, Any]]) -> bytes:
    return json.dumps({"format": _FORMAT, "format_version": _FORMAT_VERSION, "files": listed}).encode() + b"\n"


def parse_index(content: bytes, manifest: Manifest, path: str) -> Index:
    try:
        document, names = json.loads(content), [shard.file for shard in manifest.all_shards]
        if document["format"] != _FORMAT or document["format_version"] not in (1, _FORMAT_VERSION):
            raise DataError.at(path, None, "is an index of a version that this release cannot read; upgrade snugbatch")
        runs: dict[str, list[FileEntry]] = {"sizes": [], "hashes": []}
        packs: dict[str, dict[str, FileEntry]] = {}
        for listed in document["files"]:
            if not (name := _FILE_NAME.fullmatch(listed["file"])) or listed.get("shards", 0) > len(names):
                raise ValueError("it lists a file that is not one of its own")
            entry = FileEntry(listed["file"], int(listed["bytes"]))
            if name[1] in runs:
                runs[name[1]] += [entry] * listed["shards"]
            else:
                packs.setdefault(listed["shard"], {})[listed["first"]] = entry
        hashes = dict(zip(names, runs["hashes"], strict=bool(runs["hashes"])))
        return Index(dict(zip(names, runs["sizes"], strict=True)), hashes, packs)
    except DataError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError.at(path, None, f"is damaged ({error}); upload the store again") from None


def _outline_files(shards: Iterable[Shard], kind: str) -> Iterator[tuple[dict[str, Any], bytes]]:
    arrays: dict[str, Any] = {}
    covered = size = 0
    for shard in shards:
        names = [name for name in shard.names if kind == "sizes" or name in HASHES]
        if not names:  # Format 1 has no hashes.
            return
        head = {"names": names, "info": shard.info if kind == "sizes" else {}}
        own = {"head": np.frombuffer(json.dumps(head).encode(), np.uint8)}
        for column, name in enumerate(names):
            if shard.has_offsets(name):
                own[f"lengths{column}"] = narrowest(np.diff(shard.offsets(name)))
                if name.endswith(PREFIX_PARTS):
                    own[f"values{column}"] = shard.lists(name).values.copy()
            elif kind == "hashes" or name not in HASHES:
                own[f"numbers{column}"] = shard.numbers(name).copy()
        arrays |= {f"{shard.entry.digest}-{key}": array for key, array in own.items()}
        covered, size = covered + 1, size + sum(array.nbytes for array in own.values())
        if size >= min(_BYTES_A_FILE, shard.entry.bytes // 8):
            yield _packed(kind, arrays, covered)
            arrays, covered, size = {}, 0, 0
    if covered:
        yield _packed(kind, arrays, covered)


def _packed(kind: str, arrays: dict[str, Any], covered: int) -> tuple[dict[str, Any], bytes]:
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return _listed(kind + "-{}.npz", file.getvalue(), shards=covered)


def _listed(pattern: str, content: bytes, **facts: object) -> tuple[dict[str, Any], bytes]:
    return {"file": pattern.format(digest_bytes(content)), "bytes": len(content), **facts}, content
