"""`manifest.json`: what a store holds, each file by its content hash. It names no path and no time."""

import json
import re
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, get_origin

from snugbatch.core.digests import digest_json
from snugbatch.core.problems import DataError, quote

T = TypeVar("T")

MANIFEST = "manifest.json"
FORMAT = "snugbatch store"
FORMAT_VERSION = 1
DATA_FINGERPRINT = "data_fingerprint"
REBUILD = "build the store again with overwrite=True (--overwrite)"

# A store's files are named by these patterns alone, so a manifest cannot point outside its folder.
SHARD_NAME = re.compile(r"(?P<key>[0-9a-f]{32})-(?P<digest>[0-9a-f]{32})\.arrow")
ASSET_NAME = re.compile(r"[a-z_]+-(?P<digest>[0-9a-f]{32})\.json")


@dataclass(frozen=True)
class FileEntry:
    """A file of the store. Its name ends in the hash of its content."""

    file: str
    bytes: int

    @property
    def digest(self) -> str:
        return self.file.rpartition("-")[2].partition(".")[0]


@dataclass(frozen=True)
class ShardEntry(FileEntry):
    """The name starts with a key: the hash of all that the shard was made from."""

    table: str
    rows: int
    line_offset: int  # lines of the input file before the part that this shard was made from

    @property
    def key(self) -> str:
        return self.file.partition("-")[0]


@dataclass(frozen=True)
class Manifest:
    kind: str
    options: dict[str, Any]
    inputs: dict[str, str]  # content hashes by name; a long list is the asset "inputs" instead
    info: dict[str, Any]  # what the kind learnt while building
    errors: int
    warnings: int
    assets: dict[str, FileEntry]
    shards: list[ShardEntry]

    @property
    def files(self) -> list[FileEntry]:
        """Each once, though an input that repeats itself can give the same shard twice."""
        return list({entry.file: entry for entry in [*self.shards, *self.assets.values()]}.values())

    @cached_property
    def fingerprint(self) -> str:
        return digest_json(self._content())

    @property
    def data_fingerprint(self) -> str:
        """What saved states know the samples by. It leaves out what the build only remarked on."""
        return str(self.info.get(DATA_FINGERPRINT, self.fingerprint))

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": self.fingerprint}
        return json.dumps({**header, **self._content()}, indent=1, allow_nan=False).encode() + b"\n"

    def _content(self) -> dict[str, Any]:
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        assets = {name: vars(entry) for name, entry in self.assets.items()}
        return {**content, "assets": assets, "shards": [vars(entry) for entry in self.shards]}


class ForeignManifestError(DataError):
    """The manifest is sound, but not for this release to read or replace."""


def read_manifest(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise DataError.at(folder, None, _why_no_store(folder)) from None
    return parse_manifest(content, folder / MANIFEST)


def parse_manifest(content: bytes, path: Path | str) -> Manifest:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError.at(path, getattr(error, "lineno", None), f"is damaged ({error}); {REBUILD}") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ForeignManifestError.at(path, None, "is not a snugbatch store's manifest; choose another folder")
    version = document.pop("format_version", None)
    if type(version) is int and version > FORMAT_VERSION:
        raise ForeignManifestError.at(
            path,
            None,
            f"the store has format version {version}, which is newer than the {FORMAT_VERSION} that this release"
            " reads; upgrade snugbatch",
        )
    try:
        if version != FORMAT_VERSION:
            raise ValueError(f"the format version is {quote(version)}")
        return _parse(document)
    except (ValueError, RecursionError) as error:
        raise DataError.at(path, None, f"is damaged ({error}); {REBUILD}") from None


def _parse(document: dict[str, Any]) -> Manifest:
    fingerprint = document.pop("fingerprint", None)
    raw = _typed(Manifest, document)
    assets = {name: _entry(FileEntry, value, ASSET_NAME) for name, value in document["assets"].items()}
    shards = [_entry(ShardEntry, value, SHARD_NAME) for value in raw.shards]
    if any(entry.rows > entry.bytes for entry in shards):
        raise ValueError("a shard has more rows than bytes")
    manifest = Manifest(**{**document, "assets": assets, "shards": shards})
    if manifest.fingerprint != fingerprint:
        raise ValueError("its content does not match its fingerprint")
    return manifest


E = TypeVar("E", bound=FileEntry)


def _entry(cls: type[E], value: object, name: re.Pattern[str]) -> E:
    entry = _typed(cls, value)
    if not name.fullmatch(entry.file):
        raise ValueError(f"{quote(entry.file)} is not the name of a file inside the store's folder")
    return entry


def _typed(cls: type[T], value: object) -> T:
    """A dataclass from a JSON object that has exactly its fields, each of its type."""
    expected = {field.name: get_origin(field.type) or field.type for field in fields(cls)}  # type: ignore[arg-type]
    if not isinstance(value, dict) or value.keys() != expected.keys():
        raise ValueError(f"expected the keys {', '.join(expected)} in {quote(value)}")
    for name, item in value.items():
        if type(item) is not expected[name] or (type(item) is int and not 0 <= item < 2**56):
            raise ValueError(f"{name} is {quote(item)}")
    return cls(**value)


def _why_no_store(folder: Path) -> str:
    if not folder.exists():
        return "there is no such store; check the path, or make one with: snugbatch build"
    if not folder.is_dir():
        return "is a file, but a store is a folder; make one from it with: snugbatch build"
    if any(SHARD_NAME.fullmatch(path.name) for path in folder.iterdir()):
        return f"has no {MANIFEST}, as its build did not finish; run the build again, which keeps the finished shards"
    return f"has no {MANIFEST}, so it is not a store; make one with: snugbatch build"
