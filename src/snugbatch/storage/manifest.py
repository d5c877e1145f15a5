"""`manifest.json`: a store's fields, and each of its files by its content hash. It names no path or time."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, get_origin

from snugbatch.core.digests import digest_json
from snugbatch.core.hashing import join_orders
from snugbatch.core.problems import DataError, quote

if TYPE_CHECKING:
    from snugbatch.storage.shards import Shard
    from snugbatch.storage.store import Store

T = TypeVar("T")

MANIFEST = "manifest.json"
FORMAT = "snugbatch store"
FORMAT_VERSION = 2
REBUILD = "build the store again with overwrite=True (--overwrite)"

# A store's files are named by these patterns alone, so a manifest cannot point outside its folder.
SHARD_NAME = re.compile(r"(?P<origin>[0-9a-f]{32})-(?P<digest>[0-9a-f]{32})\.arrow")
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
    """The name starts with the hash of all that the shard was made from."""

    rows: int
    #: The lines of the input before the chunk that it was made from.
    line_offset: int
    #: The `hash_order` of its samples' keys and repeats.
    order: int = 0


@dataclass(frozen=True)
class FieldEntry:
    """A field of the store. Its columns are called `NAME.PART`."""

    name: str
    type: str
    #: Where the records had it.
    key: str
    #: Whether the user added it to those of the store's kind.
    kept: bool
    options: dict[str, Any]
    #: What the build learnt of it. "largest" has the largest value in each of its size columns.
    info: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    version: ClassVar[int] = FORMAT_VERSION

    kind: str
    #: How the input was read.
    options: dict[str, Any]
    fields: list[FieldEntry]
    #: The build's account: counts by topic, and then by name.
    notes: dict[str, dict[str, int]]
    errors: int
    warnings: int
    #: JSON beside the manifest, by name: "problems", and "field NAME" for a tokenizer or the like.
    assets: dict[str, FileEntry]
    shards: list[ShardEntry]

    @cached_property
    def fingerprint(self) -> str:
        """What saved states know the samples by. No message, file name, input format or shard boundary is in it."""
        described = [[field.name, field.type, field.options, field.info] for field in self.fields]
        order = join_orders((shard.order, shard.rows) for shard in self.shards)
        return digest_json([described, sum(shard.rows for shard in self.shards), order])

    @cached_property
    def checksum(self) -> str:
        """The hash of the whole manifest, and so of the whole store."""
        return digest_json(self._content())

    @property
    def all_shards(self) -> list[ShardEntry]:
        """Those of the samples, and any that samples refer to."""
        return self.shards

    @property
    def files(self) -> list[FileEntry]:
        """Each once, though an input that repeats itself can give the same shard twice."""
        return list({entry.file: entry for entry in [*self.all_shards, *self.assets.values()]}.values())

    def fields_in(self, store: "Store") -> list[tuple[FieldEntry, Callable[[], Any]]]:
        """Each field, with what reads its asset."""
        return [(field, partial(store.asset, f"field {field.name}")) for field in self.fields]

    def shards_in(self, store: "Store") -> list["Shard"]:
        """The samples' shards, with the columns that this release reads."""
        return list(map(store.shard, self.shards))

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "format_version": self.version, **self._hashes()}
        return json.dumps({**header, **self._content()}, indent=1, allow_nan=False).encode() + b"\n"

    def _hashes(self) -> dict[str, str]:
        return {"checksum": self.checksum, "fingerprint": self.fingerprint}

    def _content(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | {
            "fields": list(map(vars, self.fields)),
            "assets": {name: vars(entry) for name, entry in self.assets.items()},
            "shards": list(map(vars, self.shards)),
        }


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
        newer = f"the store has format version {version}, which is newer than the {FORMAT_VERSION} that this release"
        raise ForeignManifestError.at(path, None, f"{newer} reads; upgrade snugbatch")
    hashes = {name: document.pop(name) for name in ("checksum", "fingerprint") if name in document}
    try:
        manifest = _parse(document, version)
        if manifest._hashes() != hashes:
            raise ValueError("its content does not match its hash")
        if any(entry.rows > entry.bytes for entry in manifest.all_shards):
            raise ValueError("a shard has more rows than bytes")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DataError.at(path, None, f"is damaged ({error}); {REBUILD}") from None
    return manifest


def checked_entry(cls: type[T], value: Mapping[str, Any]) -> T:
    """Make an entry of a JSON object that has exactly its fields, each of its type."""
    expected = {field.name: get_origin(field.type) or field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    if value.keys() != expected.keys():
        raise ValueError(f"expected the keys {', '.join(expected)} in {quote(value)}")
    for name, item in value.items():
        if type(item) is not expected[name] or (type(item) is int and name != "order" and not 0 <= item < 2**56):
            raise ValueError(f"{name} is {quote(item)}")
    if "file" in value and not (SHARD_NAME if cls is ShardEntry else ASSET_NAME).fullmatch(value["file"]):
        raise ValueError(f"{quote(value['file'])} is not the name of a file inside the store's folder")
    return cls(**value)


def _parse(document: dict[str, Any], version: object) -> Manifest:
    if version == 1:
        from snugbatch.storage.format1 import Format1Manifest

        return Format1Manifest.parse(document)
    if version != FORMAT_VERSION:
        raise ValueError(f"the format version is {quote(version)}")
    entries = {
        "fields": [checked_entry(FieldEntry, field) for field in document["fields"]],
        "assets": {name: checked_entry(FileEntry, asset) for name, asset in document["assets"].items()},
        "shards": [checked_entry(ShardEntry, shard) for shard in document["shards"]],
    }
    return checked_entry(Manifest, document | entries)


def _why_no_store(folder: Path) -> str:
    if not folder.exists():
        return "there is no such store; check the path, or make one with: snugbatch build"
    if not folder.is_dir():
        return "is a file, but a store is a folder; make one from it with: snugbatch build"
    if any(SHARD_NAME.fullmatch(path.name) for path in folder.iterdir()):
        return f"has no {MANIFEST}, as its build did not finish; run the build again, which keeps the finished shards"
    return f"has no {MANIFEST}, so it is not a store; make one with: snugbatch build"
