"""What a function has computed so far, in any order and in any shards, and the input that makes a store of it."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import pyarrow as pa

from snugbatch import fields
from snugbatch.building.build import Recipe
from snugbatch.building.returned import VALUE, Forms
from snugbatch.building.shards import is_whole
from snugbatch.core.columns import as_strings, to_arrow
from snugbatch.core.digests import digest_bytes
from snugbatch.core.hashing import hash_columns
from snugbatch.core.ragged import Ragged, offsets_of
from snugbatch.core.types import Array
from snugbatch.fields.array import PackedArray
from snugbatch.fields.packed import packed
from snugbatch.fields.value import ValueReader
from snugbatch.inputs.blocks import INPUT_KEY, Block, Content, Values
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.sources import Chunk, Inputs, Reading, Source
from snugbatch.storage.manifest import Manifest, ShardEntry
from snugbatch.storage.shards import Shard, map_file, read_receipt, write_shard
from snugbatch.storage.tables import Table

_INPUT = InputFile(None, "<computed>")
# A crash loses at most so much work.
_UNSAVED_SECONDS, _UNSAVED_BYTES = 60, 128 << 20
_SHARD_BYTES, _SHARD_ROWS = 32 << 20, 100_000


class Results:
    """Finds each sample's result by its input key: in an earlier store, or in a folder that many processes add to.

    The folder's shards have their names from `recipe`, and the columns of a store's that cannot be worked out again.
    """

    def __init__(self, folder: Path, recipe: str, input_keys: Array) -> None:
        self.forms: Forms = {}
        self._folder, self._recipe, self._keys, self._order = folder, recipe, input_keys, np.argsort(input_keys)
        self._sorted_keys = input_keys[self._order]
        #: For each sample, the number of a shard that has its result, or -1, and its row there.
        self._homes, self._rows = np.full((2, len(input_keys)), -1)
        self._shards: list[Shard] = []
        self._seen: set[Path] = set()
        self._unverified: dict[int, Path] = {}
        #: What is not yet saved, by name: the arrays' bytes, and for each sample its value, or its form and length.
        self._contents: dict[str, io.BytesIO] = defaultdict(io.BytesIO)
        self._cells: dict[str, list[Any]] = defaultdict(list)
        self._samples: list[int] = []
        self._saved_at = monotonic()

    def adopt(self, store: Path, manifest: Manifest) -> None:
        """Use the results of an earlier store of the same recipe."""
        forms = {field.name: field.options.get("axis", VALUE) for field in manifest.fields}
        for entry in manifest.shards:
            self._note(store / entry.file, forms)

    def missing(self, *, verify: bool = False) -> Array:
        """A mask of the samples that nobody has saved; with `verify`, also of those in a damaged shard."""
        for path in sorted(set(self._folder.glob(f"{self._recipe}-*.arrow")) - self._seen):
            self._note(path)
        if verify:
            damaged = [number for number, path in self._unverified.items() if not self._is_whole(number, path)]
            self._homes[np.isin(self._homes, damaged)], self._unverified = -1, {}
        return np.asarray(self._homes < 0)

    def expect(self, forms: Forms) -> None:
        if self.forms and self.forms != forms:
            raise ValueError(
                f"the function must give the same for every batch, but its results and their padded axes were"
                f" {self.forms} and then {forms}; if it has changed, change the version too, and if not, pass axes"
            )
        self.forms = self.forms or forms

    def add(self, samples: Array, columns: Mapping[str, Any]) -> None:
        """Copy these samples' results, or none of them if a `ValueError` says what cannot be stored."""
        encoded = {name: _encoded(name, values, self.forms[name]) for name, values in columns.items()}
        for name, (contents, cells) in encoded.items():
            self._cells[name] += cells
            self._contents[name].writelines(contents)
        self._samples += samples.tolist()

    def save_if_due(self) -> None:
        is_full = sum(own.tell() for own in self._contents.values()) >= _UNSAVED_BYTES
        if is_full or monotonic() - self._saved_at >= _UNSAVED_SECONDS:
            self.save()

    def save(self) -> None:
        samples, self._samples, self._saved_at = self._samples, [], monotonic()
        if not samples:
            return
        columns: dict[str, Any] = {INPUT_KEY: self._keys[samples]}
        for name, form in self.forms.items():
            cells, buffer = self._cells.pop(name)[: len(samples)], self._contents[name]  # Ctrl-C may cut `add` short.
            if form != VALUE:
                forms, lengths = [own for own, _ in cells], [own for _, own in cells]
                rows = Ragged.from_lengths(np.frombuffer(buffer.getbuffer(), np.uint8, sum(lengths)), lengths)
                columns |= {f"{name}.content": as_strings(rows, binary=True), f"{name}.form": forms}
                buffer.seek(0)  # Fresh memory would cost more than the copying does.
            elif str in set(map(type, cells)):
                columns[f"{name}.value"] = list(map(str, cells))
            else:
                columns[f"{name}.number"] = np.array(cells)
        receipt = {"forms": list(self.forms.items()), "rows": len(samples)}
        digest = digest_bytes(hash_columns(columns.values(), len(samples)))
        self._note(write_shard(self._folder, self._recipe, columns, receipt, digest), is_verified=True)

    def as_recipe(self, kind: str, options: Mapping[str, Any], inherited: Mapping[str, Array]) -> Recipe:
        """Once nothing is missing. `inherited` has the samples' repeats and subjects."""
        used, homes = np.unique(self._homes, return_inverse=True)
        shards = [self._shards[number] for number in used.tolist()]
        table = Table(shards, offsets_of(list(map(len, shards)))[homes] + self._rows)
        own = {name: fields.Value() if form == VALUE else PackedArray(axis=form) for name, form in self.forms.items()}
        source = _Sorted(table, self.forms, {INPUT_KEY: self._keys, **inherited})
        inputs = Inputs([_INPUT], lambda: [source])
        return Recipe(kind, inputs, {}, own, attrgetter("content.columns"), options)

    def _is_whole(self, number: int, path: Path) -> bool:
        if path.parent != self._folder:
            return is_whole(path)
        shard = self._shards[number]
        columns = (shard.column(name) if shard.has_offsets(name) else shard.numbers(name) for name in shard.names)
        return digest_bytes(hash_columns(columns, len(shard))) == shard.entry.digest

    def _note(self, path: Path, forms: Forms | None = None, *, is_verified: bool = False) -> None:
        self._seen.add(path)
        try:
            receipt = read_receipt(content := map_file(path))
            shard = Shard(path.parent, ShardEntry(path.name, content.size, receipt["rows"], 0), lambda _: content)
            keys, forms = shard.numbers(INPUT_KEY), forms or dict(receipt["forms"])
        except (FileNotFoundError, ValueError, LookupError, TypeError, pa.ArrowException):
            return  # What is damaged counts as not done, and what is gone has been published meanwhile.
        self.expect(forms)
        samples = self._order.take(self._sorted_keys.searchsorted(keys), mode="clip")
        rows = np.flatnonzero(self._keys[samples] == keys)
        self._homes[samples[rows]], self._rows[samples[rows]] = len(self._shards), rows
        self._unverified |= {} if is_verified else {len(self._shards): path}
        self._shards.append(shard)


def _encoded(name: str, values: Any, form: Any) -> tuple[list[Any], list[Any]]:
    """Arrays as runs of bytes, with each one's form and length. Plain values stand for themselves."""
    try:
        if form == VALUE:
            return [], list(map(fields.Value().encode, values))
        encode = fields.Array(axis=form).encode
        if isinstance(values, np.ndarray):
            content, stored_form = packed(encode(values[0]))
            return [np.ascontiguousarray(encode(values)).data], [(stored_form, len(content))] * len(values)
        rows = [packed(encode(value)) for value in values]
        return [content for content, _ in rows], [(stored_form, len(content)) for content, stored_form in rows]
    except ValueError as error:
        raise ValueError(f"{name} cannot be stored: {str(error).partition(';')[0]}") from None


class _Sorted(Source):
    """The results in the data's order. Input keys decide where a shard ends, so an update leaves most shards be."""

    def __init__(self, table: Table, forms: Forms, given: Mapping[str, Array]) -> None:
        super().__init__(_INPUT, Reading())
        self._table, self._given = table, given
        self._lengths = {name: table.lengths(f"{name}.content") for name, form in forms.items() if form != VALUE}
        self._readers = {name: _value_reader(name, table) for name, form in forms.items() if form == VALUE}

    def chunks(self) -> Iterator[Chunk]:
        chances = sum(lengths / _SHARD_BYTES for lengths in self._lengths.values()) + 1 / _SHARD_ROWS
        ends = np.flatnonzero(self._given[INPUT_KEY] / 2.0**64 < chances) + 1
        for start, stop in pairwise(np.union1d(ends, [0, len(self._table)]).tolist()):
            given = {name: column[start:stop] for name, column in self._given.items()}
            yield _Run(_INPUT, stop - start, given, partial(self._gather, np.arange(start, stop)), lines_before=start)

    def _gather(self, samples: Array) -> dict[str, Values]:
        values: dict[str, Values] = {}
        for name, reader in self._readers.items():
            is_text = reader.type == "str"
            values[name] = list(map(reader.value, samples.tolist())) if is_text else to_arrow(reader.numbers[samples])
        for name, all_lengths in self._lengths.items():
            lengths, forms = all_lengths[samples].astype(np.int64), self._table.pieces(f"{name}.form", samples)
            if (lengths == lengths[0]).all():
                content = self._table.byte_rows(f"{name}.content", samples, lengths, lengths[0]).reshape(-1)
            else:
                content = np.concatenate(self._table.cells(f"{name}.content", samples))
            values[name] = PackedArray.values_of(Ragged.from_lengths(content, lengths), forms)
        return values


def _value_reader(name: str, table: Table) -> ValueReader:
    if table.has(f"{name}.value"):
        return ValueReader(name, table, "str")
    return ValueReader(name, table, np.result_type(*{own.numbers(f"{name}.number").dtype for own in table.shards}).name)


@dataclass(frozen=True, eq=False)
class _Run(Chunk):
    """Of `size` samples. Their results follow from their input keys, which are among what is `given`."""

    given: Mapping[str, Array]
    gather: Callable[[], dict[str, Values]]

    def digest(self) -> str:
        return digest_bytes(*self.given.values())

    def read(self) -> Block:
        return Block(_Gathered({**self.given, **self.gather()}), [self.file], np.arange(1, self.size + 1))


@dataclass(frozen=True)
class _Gathered(Content):
    columns: dict[str, Values]

    def values(self) -> list[Any]:
        return []
