"""What a function has computed so far, kept in any order in a folder until it can become a store in the data's."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from snugbatch.building.returned import Forms
from snugbatch.building.shards import is_whole
from snugbatch.core.digests import digest_bytes
from snugbatch.core.findings import Findings
from snugbatch.core.problems import DataError
from snugbatch.core.types import Array
from snugbatch.fields.packed import packed, unpacked
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.listing import Entry, ListedSource
from snugbatch.inputs.sources import Inputs, Reading
from snugbatch.storage.manifest import ShardEntry
from snugbatch.storage.shards import Shard, map_file, read_receipt, write_shard
from snugbatch.storage.tables import Table

_INPUT = InputFile(None, "<computed>")
# A crash loses at most so much work.
_UNSAVED_SECONDS, _UNSAVED_BYTES = 60, 128 << 20
_SHARD_BYTES, _SHARD_ROWS = 64 << 20, 100_000


class Results:
    """Several processes may add to one folder at once. Its files are shards with a column `sample`."""

    def __init__(self, folder: Path, samples: int) -> None:
        self.folder = folder
        self.forms: Forms | None = None
        self._done = np.zeros(samples, bool)
        self._files: set[str] = set()
        self._unsaved: dict[int, dict[str, tuple[bytes, str]]] = {}
        self._unsaved_bytes, self._saved_at = 0, monotonic()

    def missing(self) -> Array:
        """A mask of the samples that nobody has saved."""
        for path in sorted(self.folder.glob("*.arrow")):
            if path.name not in self._files:
                with suppress(FileNotFoundError):  # The store has been published meanwhile.
                    self._note(path)
        return ~self._done

    def add(self, sample: int, values: Mapping[str, Any]) -> None:
        """The values are copied, so their memory may be used again."""
        self._unsaved[sample] = row = {name: packed(value) for name, value in values.items()}
        self._unsaved_bytes += sum(len(content) for content, _ in row.values())
        if self._unsaved_bytes >= _UNSAVED_BYTES or monotonic() - self._saved_at >= _UNSAVED_SECONDS:
            self.save()

    def expect(self, forms: Forms) -> None:
        if self.forms not in (None, forms):
            raise ValueError(
                f"the function must give the same for every batch, but gave {self.forms} and then {forms}; if it has"
                " changed since an earlier run, change the version too"
            )
        self.forms = self.forms or forms

    def save(self) -> None:
        rows, self._unsaved, self._unsaved_bytes, self._saved_at = self._unsaved, {}, 0, monotonic()
        if rows and self.forms:
            columns: dict[str, Any] = {"sample": np.array(list(rows), np.int64)}
            for name in self.forms:
                columns[f"{name}.content"] = [row[name][0] for row in rows.values()]
                columns[f"{name}.form"] = [row[name][1] for row in rows.values()]
            receipt = {"info": {"forms": list(self.forms.items())}, "rows": len(rows)}
            write_shard(self.folder, digest_bytes(columns["sample"]), columns, receipt)

    def as_inputs(self) -> Inputs:
        """Once nothing is missing: a record for each sample, in the data's order, with its number as "__sample"."""
        if damaged := [path for path in map(self.folder.joinpath, self._files) if not is_whole(path)]:
            for path in damaged:
                path.unlink()
            raise DataError.at(damaged[0], None, "was damaged, and is removed; run again to compute its samples anew")
        table = Table([self._shard(self.folder / name) for name in sorted(self._files)])
        table = table.select(np.unique(table.numbers("sample", np.int64), return_index=True)[1])
        names = list(self.forms or ())
        sizes = np.array([table.lengths(f"{name}.content") for name in names], np.int64).sum(axis=0)

        def entries(_: Findings) -> Iterator[Entry]:
            return (Entry(_INPUT, sample + 1, sample) for sample in range(len(table)))

        def weight(entry: Entry) -> float:
            return float(sizes[entry.record]) + _SHARD_BYTES / _SHARD_ROWS

        fetch = partial(_records, table, names)
        return Inputs(
            [_INPUT], lambda: [ListedSource(_INPUT, Reading(shard_bytes=_SHARD_BYTES), entries, weight, fetch=fetch)]
        )

    def _note(self, path: Path) -> None:
        try:
            shard = self._shard(path)
            samples, forms = shard.numbers("sample"), dict(shard.info["forms"])
        except (ValueError, LookupError):  # What is damaged counts as not done.
            return
        self.expect(forms)
        self._done[samples] = True
        self._files.add(path.name)

    def _shard(self, path: Path) -> Shard:
        content = map_file(path)
        entry = ShardEntry(path.name, content.size, read_receipt(content)["rows"], 0)
        return Shard(self.folder, entry, lambda _: content)


def _records(table: Table, names: list[str], samples: list[int]) -> list[dict[str, Any]]:
    def value(name: str, sample: int) -> Any:
        return unpacked(table.values(f"{name}.content", sample), table.text(f"{name}.form", sample))

    return [{"__sample": sample, **{name: value(name, sample) for name in names}} for sample in samples]
