"""What the kinds of data that live in a store share."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from snugbatch.core.checks import one_of
from snugbatch.core.problems import DataError, Problem, count, quote
from snugbatch.core.types import StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.building.build import Build, BuildSummary

#: Text for people to read, in pieces, each with a flag: is this piece trained on?
Spans = list[tuple[str, bool]]


class StoredDataset(BaseDataset):
    """A subclass keeps what it derives from the store in `cached_property`s, which pickling leaves behind."""

    #: What `export` can write.
    export_formats: tuple[str, ...] = ("jsonl",)

    def __init__(self, path: StrPath | Store) -> None:
        self._store = path if isinstance(path, Store) else Store(path)
        manifest = self._store.manifest
        if manifest.kind != self.kind:
            message = f"this store holds {quote(manifest.kind)}, not {quote(self.kind)}; open it with open_store"
            raise DataError.at(self.path, None, message)
        super().__init__(len(self._store.table()), manifest.fingerprint)
        #: What the build did, on the dataset that `build` returned.
        self.built: BuildSummary | None = None

    @classmethod
    def _from_build(cls, build: "Build") -> Self:
        data = cls(build.folder)
        data.built = build.summary
        return data

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.path}: {count(len(self), 'sample')}>"

    def __getstate__(self) -> dict[str, Any]:
        # `select` copies through here too, so a subset never inherits a cache.
        return {name: value for name, value in vars(self).items() if not _is_cached(type(self), name)}

    @property
    def path(self) -> Path:
        return self._store.path

    @property
    def problems(self) -> list[Problem]:
        """What the build met: its warnings, and the bad records that it skipped."""
        return self._store.problems

    def summary(self) -> dict[str, Any]:
        """The store at a glance, as plain JSON. A kind adds its own counts."""
        manifest = self._store.manifest
        return {
            "store": str(self.path),
            "kind": self.kind,
            "samples": len(self),
            "shards": len(manifest.shards),
            "bytes": sum(entry.bytes for entry in manifest.files),
            "errors": manifest.errors,
            "warnings": manifest.warnings,
            "fingerprint": self.fingerprint,
            "options": manifest.options,
        }

    def describe(self, index: int) -> dict[str, Any]:
        """One sample for people to read, as plain JSON: its place, its size and its text, but no pixels or frames."""
        row = self._row(index)
        file, line = self._place(row)
        return {"sample": int(index) % len(self), "file": file, "line": line, **self._describe(row)}

    def export(self, out: StrPath, *, format: str = "jsonl", overwrite: bool = False) -> None:
        """Write these samples in another tool's format. Each file appears whole or not at all."""
        self._export(Path(out), one_of("format", format, self.export_formats), overwrite=overwrite)

    @abstractmethod
    def _describe(self, row: int) -> dict[str, Any]:
        """Under the key "spans", a kind may give its text as `Spans`, which `show` prints in colour."""

    @abstractmethod
    def _export(self, out: Path, format: str, *, overwrite: bool) -> None:
        """`datasets.exporting` has the parts for this."""

    def _check_inputs(self) -> list[Problem]:
        """For `check`, in a kind that leaves its content outside the store: what has changed there since the build."""
        return []

    def _input_path(self, name: str) -> str:
        return self._store.sources.paths.get(name, name)


def _is_cached(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), cached_property)
