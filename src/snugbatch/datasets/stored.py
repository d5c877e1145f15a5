"""A dataset that lives in a store: all that follows from its fields, whatever its kind."""

import copy
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np

from snugbatch.core.checks import one_of, position
from snugbatch.core.credentials import is_url
from snugbatch.core.digests import digest_bytes
from snugbatch.core.exporting import write_json_lines
from snugbatch.core.files import local_path
from snugbatch.core.findings import GUESSED, LEFT_OUT, LOST, READ, REPEATED, UNREAD
from snugbatch.core.problems import DataError, Problem, count, quote, warn
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.splitting import count_duplicates
from snugbatch.fields.readers import FieldReader
from snugbatch.fields.registry import open_field
from snugbatch.fields.value import ValueReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage import remote
from snugbatch.storage.buckets import Bucket
from snugbatch.storage.index import Linked
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.shards import repeats_in
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table
from snugbatch.storage.uploading import Uploaded, upload

if TYPE_CHECKING:
    from snugbatch.building.build import BuildSummary
    from snugbatch.building.options import BuildOptions

#: Gives a batch the keys that some tool or model expects.
Layout: TypeAlias = Callable[[Batch, BatchPlan], Batch]

_WHEREABOUTS = ("path", "root", "cache", "cache_limit", "storage_options")
#: The options of fields that change samples by chance. A masked model's masks are its task, and are not among them.
_BY_CHANCE = {"flip", "crop", "transform", "caption_dropout", "shuffle_tags", "dropout", "dropout_rate", "variants"}
_BY_CHANCE |= {"mask_prob", "speed"}


class StoredDataset(BaseDataset):
    """Its fields are those that the store describes. A kind is a preset: it chooses fields, a dialect and a layout.

    `path` may be a URL that `upload` has written to. Shards are then kept in the folder `cache`, within `cache_limit`
    bytes or a size such as "200GB", and `storage_options` go to fsspec.
    """

    #: What `export` can write.
    export_formats: tuple[str, ...] = ("jsonl",)
    _given_options: dict[str, Any]

    def __new__(cls, *_: Any, **options: Any) -> Self:
        data = super().__new__(cls)
        data._given_options = {name: _named(value) for name, value in options.items() if name not in _WHEREABOUTS}
        return data

    def __init__(self, path: StrPath | Store, root: StrPath | None = None, **fetching: Unpack[RemoteOptions]) -> None:
        self._store = remote.store_at(path, **fetching)
        manifest = self._store.manifest
        if manifest.kind != self.kind:
            message = f"this store holds {quote(manifest.kind)}, not {quote(self.kind)}; open it with open_store"
            raise DataError.at(self.path, None, message)
        super().__init__(len(self._store.table), manifest.fingerprint)
        self._has_hashes = manifest.version > 1
        self._given_root = None if root is None else Path(root).expanduser().absolute()
        #: What the build did, on the dataset that `build` returned.
        self.built: BuildSummary | None = None

    def _open_fields(self, options: Mapping[str, Mapping[str, Any]]) -> None:
        """End `__init__`: give each field its options, by its name, and have it check them."""
        self._field_options = options
        images = [reader for reader in self._fields.values() if reader.resizable]
        if images and options.get(images[0].name, {}).get("transform") and (beside := [own.name for own in images[1:]]):
            warn(f"transform is not applied to {', '.join(beside)}, so it must not move the photo's pixels")

    @classmethod
    def _build(cls, out: StrPath, shared: "BuildOptions", **recipe: Any) -> Self:
        """Build a `Recipe` of this kind, and open the store."""
        from snugbatch.building.build import Recipe, build  # Opening a store, as each rank does, does without it.

        built = build(out, Recipe(cls.kind, **recipe), shared)
        data = cls(local_path(out))
        data.built = built
        return data

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.path}: {count(len(self), 'sample')}>"

    @property
    def path(self) -> Any:
        """A `Path`; or a URL as a string, without its credentials."""
        return self._store.path

    @property
    def problems(self) -> list[Problem]:
        """What the build met: its warnings, and the bad records that it skipped."""
        return self._store.problems

    def repeats(self) -> Array | None:
        return self._repeats

    def summary(self) -> dict[str, Any]:
        """The store at a glance, as plain JSON. A kind adds its own counts."""
        manifest, notes = self._store.manifest, self._store.manifest.notes
        fields = {field.name: field.type.removeprefix("snugbatch.") for field in self._store.fields if field.kept}
        account = {"read_fields": READ, "unused_fields": UNREAD, "guesses": GUESSED}
        return {
            "store": str(self.path),
            "kind": self.kind,
            "samples": len(self),
            "duplicates": None if (keys := self._keys()) is None else count_duplicates(keys),
            "shards": len(manifest.shards),
            "bytes": sum(entry.bytes for entry in manifest.files),
            "errors": manifest.errors,
            "warnings": manifest.warnings,
            "fingerprint": self.fingerprint,
            "options": self._options,
            **({"fields": fields} if fields else {}),
            **{name: value for reader in self._kept.values() for name, value in reader.summary().items()},
            **{name: notes.get(topic, {}) for name, topic in account.items()},
            **{name: notes[topic] for name, topic in (("lost", LOST), ("passed_over", LEFT_OUT)) if notes.get(topic)},
        }

    def describe(self, index: int) -> dict[str, Any]:
        """One sample for people to read, as plain JSON: its place, its size and its text, but no pixels or frames."""
        index = position("sample", index, len(self))
        file, line = self._place(index)
        kept = {key: value for reader in self._kept.values() for key, value in reader.described(index).items()}
        head = {"sample": index, "file": file, "line": line}
        return {**head, **self._described(index), **{key + "_" * (key in head): value for key, value in kept.items()}}

    def export(self, out: StrPath, *, format: str = "jsonl", overwrite: bool = False) -> None:
        """Write these samples in another tool's format. Each file appears whole or not at all."""
        if one_of("format", format, self.export_formats) == "jsonl":
            kept = ({name: reader.exported(index) for name, reader in self._kept.items()} for index in range(len(self)))
            write_json_lines(local_path(out), map(dict.__or__, self._exported(), kept), overwrite=overwrite)
            return
        self._export_as(format, local_path(out), overwrite=overwrite)
        if self._kept:
            warn(f"the {format} format has no place for {', '.join(self._kept)}; the jsonl format keeps all fields")

    @property
    def _opened_with(self) -> dict[str, Any]:
        """As JSON, the options that make its batches other than the store's own, such as a flip."""
        known = inspect.signature(type(self).__init__).parameters
        return {
            name: value
            for name, value in self._given_options.items()
            if name not in known or value != _named(known[name].default)
        }

    def upload(
        self, url: str, *, overwrite: bool = False, storage_options: Mapping[str, Any] | None = None
    ) -> Uploaded:
        """Copy the store into object storage, with its linked images and an index of its sizes, keys and subjects.

        Run again, it sends only what is missing. `overwrite` replaces another store, and mends a damaged one.
        """
        if not is_url(url):
            raise ValueError(f"{quote(url)} is not a URL such as 's3://bucket/store'; a folder can simply be copied")
        self._refuse_upload()

        def linked(samples: range) -> Linked:
            return {name: image for reader in self._fields.values() for name, image in reader.linked(samples).items()}

        return upload(self._store, linked, Bucket(url, storage_options), overwrite=overwrite)

    def _refuse_upload(self) -> None:
        if self._selection is not None:
            raise ValueError("this is a subset of a store; upload the whole, and select from it again once it is open")

    def _excerpt(self, indices: Array) -> Self:
        """As `select`, but only the shards of these samples are opened, and only for as long as it lives."""
        subset = self.select(indices)
        subset._table = self._table.excerpt(indices)
        return subset

    @cached_property
    def _table(self) -> Table:
        return self._store.table.select(self._selection)

    @property
    def _root(self) -> Path | None:
        """The folder that stored paths are relative to."""
        remembered = self._store.sources.root
        return self._given_root or (None if remembered is None else Path(remembered))

    @property
    def _options(self) -> dict[str, Any]:
        """What it was built with: how the input was read, and the options of the kind's own fields."""
        own = [field for field in self._store.fields if not field.kept]
        of_fields = {
            name if len(own) == 1 else f"{field.name}_{name}": value
            for field in own
            for name, value in field.options.items()
        }
        return self._store.manifest.options | of_fields

    @cached_property
    def _fields(self) -> dict[str, Any]:
        """A reader for each field. Further images get the first one's crop and flip, as masks must."""
        readers: dict[str, Any] = {}
        for field in self._store.fields:
            options = self._field_options.get(field.name, {})
            readers[field.name] = reader = open_field(field, self._table, self._root, **options)
            if reader.resizable and (leader := next(own for own in readers.values() if own.resizable)) is not reader:
                readers[field.name] = reader.following(leader)  # type: ignore[attr-defined]
        return readers

    @property
    def _kept(self) -> dict[str, FieldReader]:
        """The fields that the user chose: all of `Records`, or a preset's `keep`."""
        return {field.name: self._fields[field.name] for field in self._store.fields if field.kept}

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        return self._fields

    @cached_property
    def _repeats(self) -> Array | None:
        return self._table.per_row(repeats_in, np.float64) if self._store.manifest.notes.get(REPEATED) else None

    @property
    def _sharded_fingerprint(self) -> str:
        """The fingerprint with the shards' boundaries, on which a stream's order depends. Format 1's covers them."""
        manifest = self._store.manifest
        rows = np.array([shard.rows for shard in manifest.shards if shard.rows], "<i8")
        return self.fingerprint if manifest.version == 1 else digest_bytes(self.fingerprint.encode(), rows)

    def _hashes(self, column: str) -> Array | None:
        return self._table.numbers(column, np.uint64) if self._has_hashes else None

    def _column(self, name: str) -> Array:
        reader = self._kept.get(name)
        return reader.whole_column() if isinstance(reader, ValueReader) else super()._column(name)

    def _unaugmented(self) -> Self:
        def without_chance(options: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in options.items() if name not in _BY_CHANCE}

        plain = copy.copy(self)
        plain._field_options = {name: without_chance(own) for name, own in self._field_options.items()}
        plain._given_options = without_chance(self._given_options)
        return plain

    def _noted(self, topic: str, *names: str) -> int:
        """What the build counted under a topic, for these names or for all."""
        counts = self._store.manifest.notes.get(topic, {})
        return sum(counts.get(name, 0) for name in names or counts)

    def _sample(self, index: int) -> dict[str, Any]:
        return {name: reader.value(index) for name, reader in self._kept.items()}

    def _place(self, index: int) -> tuple[str, int | None]:
        name, line = self._table.origin(index)
        return self._store.sources.paths.get(name, name), line

    def _described(self, index: int) -> dict[str, Any]:
        """A preset's own fields. Under "spans" it may give text in runs, each with whether it is trained on."""
        return {}

    def _exported(self) -> Iterator[dict[str, Any]]:
        """A preset's own fields for each sample, as JSON that its build takes back."""
        return ({} for _ in range(len(self)))

    def _export_as(self, format: str, out: Path, *, overwrite: bool) -> None:
        """Each of `export_formats` but "jsonl"."""
        raise NotImplementedError

    def _check_files(self) -> list[Problem]:
        """What has changed, since the build, in content that the store leaves outside."""
        return [problem for reader in self._fields.values() for problem in reader.check_files()]


def rows_as_text(ids: Any, decode: Callable[[Iterable[int]], str]) -> Any:
    """Decode a row of ids from any library; for `[B, T]` ids, give a list of texts."""
    values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    return [rows_as_text(row, decode) for row in values] if values and np.ndim(values[0]) else decode(map(int, values))


def _named(option: Any) -> Any:
    """An option as JSON, in which a function or any other object has only its name."""

    def name_of(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)

    return json.loads(json.dumps(option, default=name_of, skipkeys=True))
