"""A dataset that lives in a store: all that follows from its fields, whatever its kind."""

import inspect
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from snugbatch.core.checks import one_of, position
from snugbatch.core.exporting import write_json_lines
from snugbatch.core.files import local_path
from snugbatch.core.problems import DataError, Problem, count, quote, warn
from snugbatch.core.types import Array, StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.fields.chosen import open_field
from snugbatch.fields.readers import FieldReader
from snugbatch.storage import remote
from snugbatch.storage.buckets import Bucket, is_url
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.building.build import Build, BuildSummary

_WHEREABOUTS = ("path", "root", "cache", "cache_limit", "storage_options")


class StoredDataset(BaseDataset):
    """Its fields are those that the store describes, and a preset's own. A preset adds those to what it inherits.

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
        super().__init__(len(self._store.table()), manifest.data_fingerprint)
        self._info, self._options = manifest.info, manifest.options
        self._given_root = None if root is None else Path(root).expanduser().absolute()
        #: What the build did, on the dataset that `build` returned.
        self.built: BuildSummary | None = None

    @classmethod
    def _from_build(cls, build: "Build") -> Self:
        data = cls(build.folder)
        data.built = build.summary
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

    def summary(self) -> dict[str, Any]:
        """The store at a glance, as plain JSON. A kind adds its own counts."""
        manifest, options = self._store.manifest, dict(self._options)
        fields = {saved["name"]: saved["type"].removeprefix("snugbatch.") for saved in options.pop("stored_fields", ())}
        return {
            "store": str(self.path),
            "kind": self.kind,
            "samples": len(self),
            "shards": len(manifest.shards),
            "bytes": sum(entry.bytes for entry in manifest.files),
            "errors": manifest.errors,
            "warnings": manifest.warnings,
            "fingerprint": self.fingerprint,
            "options": options,
            **({"fields": fields} if fields else {}),
            **{name: value for reader in self._kept.values() for name, value in reader.summary().items()},
            **self._account(),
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
    ) -> remote.Uploaded:
        """Copy the store into object storage, with an index of its sizes. Run again, it sends only what is missing."""
        if not is_url(url):
            raise ValueError(f"{quote(url)} is not a URL such as 's3://bucket/store'; a folder can simply be copied")
        self._refuse_upload()
        if (root := self._store.sources.root) and any(reader.resizable for reader in self._readers.values()):
            warn(
                f"images that the store names by path stay in {root}; where it is opened, say where they are with root="
            )
        return remote.upload(self._store, Bucket(url, storage_options), overwrite=overwrite)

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
        return self._store.table().select(self._selection)

    @property
    def _root(self) -> Path | None:
        """The folder that stored paths are relative to."""
        remembered = self._store.sources.root
        return self._given_root or (None if remembered is None else Path(remembered))

    @cached_property
    def _kept(self) -> dict[str, FieldReader]:
        """The fields that the user chose: all of `Records`, or a preset's `keep`."""
        described = self._options.get("stored_fields", ())
        return {saved["name"]: open_field(saved, self._store, self._table, self._root) for saved in described}

    def _account(self) -> dict[str, Any]:
        """What the build read, left unread and guessed. Only `sources.json` has the first, so an upload lacks it."""
        read = self._store.sources.read_fields.get(self._store.manifest.fingerprint)
        account = {} if read is None else {"read_fields": read, "unused_fields": {}, "guesses": {}}
        return account | {key: self._info[key] for key in ("unused_fields", "guesses", "lost") if key in self._info}

    def _sample(self, index: int) -> dict[str, Any]:
        return {name: reader.value(index) for name, reader in self._kept.items()}

    def _place(self, index: int) -> tuple[str, int | None]:
        name, line = self._table.origin(index)
        name = self._only_input() if name is None else name
        return self._store.sources.paths.get(name, name), line

    def _only_input(self) -> str:
        """The input that all samples came from, where the shards name none."""
        return str(self.path)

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
        return [problem for reader in (self._readers | self._kept).values() for problem in reader.check_files()]


def _named(option: Any) -> Any:
    """An option as JSON, in which a function or any other object has only its name."""

    def name_of(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)

    return json.loads(json.dumps(option, default=name_of, skipkeys=True))
