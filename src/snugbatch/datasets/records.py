"""Samples of any fields."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from snugbatch.core.checks import whole_number
from snugbatch.core.files import local_path
from snugbatch.core.types import Array, Batch, StrPath
from snugbatch.datasets.base import BaseDataset, Cost, truncation_cost
from snugbatch.datasets.stored import StoredDataset
from snugbatch.datasets.wrapped import Collate, checked_collate, collated_by
from snugbatch.fields.base import Field
from snugbatch.fields.chosen import named_fields
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.datasets.computing import BatchSource, Function


class Records(StoredDataset):
    """A store of samples made of named fields. `data[i]` is a dict of them, and the size columns have their names.

    A batch has each field by name, `NAME_lengths` for a padded one, `indices` and `loss_weights`. With `collate` it is
    instead what `collate(samples, batch_plan)` makes of the whole samples. `root` is where the images are now, if they
    have moved since the build.
    """

    kind = "records"

    def __init__(
        self,
        path: StrPath | Store,
        *,
        collate: Collate | None = None,
        root: StrPath | None = None,
        **fetching: Unpack[RemoteOptions],
    ) -> None:
        self._function = None if collate is None else checked_collate(collate)
        super().__init__(path, root, **fetching)
        sized = {name: reader for name, reader in self._readers.items() if reader.size_names}
        self._sized = tuple(sized)
        self.size_columns = tuple(column for reader in sized.values() for column in reader.size_names)
        self.text_columns = tuple(name for name, reader in sized.items() if not reader.resizable)

    @classmethod
    def build(
        cls,
        inputs: Any,
        out: StrPath,
        *,
        fields: Mapping[str, Field],
        root: StrPath | None = None,
        document: str = "line",
        encoding: str | None = None,
        shard_bytes: int = 16 << 20,
        skip_bad: bool = False,
        overwrite: bool = False,
        jobs: int | None = None,
        engine: str = "local",
    ) -> Self:
        """Write a store of `fields` into the folder `out`, and open it.

        `inputs` is files, folders, WebDataset tars, a Hugging Face dataset or an iterable of records. A record's paths
        start at `root`, by default its own file's folder. The other options are as for `Tokens.build`.
        """
        from snugbatch.building.account import warn_of_unlisted
        from snugbatch.building.build import Build
        from snugbatch.inputs.opening import find_sources

        if not (chosen := named_fields("fields", fields, taken=())):
            raise ValueError("fields is empty; name at least one, as in {'text': fields.Text(tokenizer='bytes')}")
        reading: dict[str, Any] = {"document": document, "encoding": encoding}
        part_bytes = whole_number("shard_bytes", shard_bytes)
        found = find_sources(inputs, **reading, part_bytes=part_bytes, skip=out, field=chosen[0]._key, media=True)
        common: dict[str, Any] = {"skip_bad": skip_bad, "overwrite": overwrite, "jobs": jobs, "engine": engine}
        options = {**reading, "shard_bytes": part_bytes}
        with Build(out, cls.kind, options, found.files, keep=chosen, root=root, **common) as build:
            if not build.up_to_date:
                build.run_sources(found, [])
                build.publish()
        data = cls._from_build(build)
        warn_of_unlisted(data._store)
        return data

    @classmethod
    def compute(
        cls, loader: "BatchSource", out: StrPath, function: "Function", *, version: str, overwrite: bool = False
    ) -> Self:
        """Store what `function(batch)` returns for each sample of a `Loader`'s data, in the data's order, and open it.

        The function returns a dict with one value a sample under each name. An array that comes with `NAME_lengths` is
        trimmed to them and padded again in batches; any other shares a batch only with those of its shape.

        `version` names the function: change it when that changes. A run that is cut short goes on where it was. Every
        rank may call this with its own loader: they share the work, and each returns once the store is whole.
        """
        from snugbatch.datasets.computing import Computation

        folder = local_path(out)
        built = Computation(loader, folder, function, version, overwrite=overwrite).run()
        data = cls(folder)
        data.built = built
        return data

    def repeats(self) -> Array | None:
        return self._repeats

    @cached_property
    def _repeats(self) -> Array | None:
        return self._table.numbers("repeats", np.float64) if self._options.get("repeats") else None

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        pictures = [reader for reader in self._kept.values() if reader.resizable]
        for reader in pictures[1:]:
            reader.follow(pictures[0])  # type: ignore[attr-defined]
        return self._kept

    def _traits(self) -> dict[str, object]:
        types = {f"field {saved['name']}": saved["type"] for saved in self._options["stored_fields"]}
        return {**types, **super()._traits(), "size columns": self.size_columns, "collate function": self._function}

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if strategy.packs and (self._function is None or len(self.size_columns) != 1):
            raise ValueError(
                "records need Padded (--budget or --batch-size), or with an image AspectBuckets (--resolution); to pack"
                " text, use Tokens with keep=, or give records of one size column a collate function"
            )
        if strategy.resizes and len(self.text_columns) == len(self._sized):
            raise ValueError("AspectBuckets needs an Image field; these records need Padded (--budget or --batch-size)")
        if self.size_columns:
            strategy = strategy.for_columns(self.size_columns, self.text_columns or self.size_columns, self._rates)
        if strategy.pads and strategy.overlong == "truncate":
            for name in (name for name in self.text_columns if not self._readers[name].truncatable):
                limit = strategy.length_limits(len(self.size_columns))[self.size_columns.index(name)]
                if (data._readers[name].stored_sizes > limit).any():
                    raise ValueError(f"{name} has no axis to truncate along; raise its limit, or pass overlong='skip'")
        return strategy

    def _costs(self, data: BaseDataset, plan: Plan) -> list[Cost]:
        if not 0 < len(self._rates) < len(self.text_columns):
            return []
        return [truncation_cost(data, "cut_clips", plan.truncated, "with a transcript that no longer matches", "clip")]

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        return super()._collate(data, batch) if self._function is None else collated_by(self._function, data, batch)
