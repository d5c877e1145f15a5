"""Samples of any fields."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from snugbatch import fields as own_fields
from snugbatch.building.options import BuildOptions, takes_build_options
from snugbatch.core.files import local_path
from snugbatch.core.types import Batch, Document, StrPath
from snugbatch.datasets.base import BaseDataset
from snugbatch.datasets.stored import StoredDataset
from snugbatch.datasets.wrapped import Collate, checked_collate, collated_by
from snugbatch.fields import rows
from snugbatch.fields.base import Field
from snugbatch.fields.ids import IdsReader
from snugbatch.fields.registry import chosen_fields, class_of
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.strategies import Strategy
from snugbatch.storage.remote import RemoteOptions
from snugbatch.storage.store import Store

if TYPE_CHECKING:
    from snugbatch.datasets.computing import BatchSource, Function


class Records(StoredDataset):
    """A store of samples made of named fields. `data[i]` is a dict of them, and the size columns have their names.

    A batch has each field by name, `NAME_lengths` for a padded one, `indices` and `loss_weights`. With `collate` it is
    instead what `collate(samples, batch_plan)` makes of the whole samples. `root` is where the images are now, if they
    have moved since the build. Each further option goes to the fields that take it, as `flip` does to an `Image`
    and `speed` to an `Audio`.

    Records whose only size is a `Text`'s can be `Packed`, and their batches then have the keys of `Tokens`.
    """

    kind = "records"

    def __init__(
        self,
        path: StrPath | Store,
        *,
        collate: Collate | None = None,
        root: StrPath | None = None,
        **options: Any,
    ) -> None:
        self._function = None if collate is None else checked_collate(collate)
        fetching = {name: options.pop(name) for name in RemoteOptions.__annotations__ if name in options}
        super().__init__(path, root, **fetching)
        takes = {field.name: getattr(class_of(field), "opening_options", ()) for field in self._store.fields}
        for option in options.keys() - {option for own in takes.values() for option in own}:
            raise TypeError(f"no field of {self.path} takes the option {option!r}; leave it out")
        self._open_fields({name: {key: options[key] for key in own if key in options} for name, own in takes.items()})
        sized = {name: reader for name, reader in self._readers.items() if reader.size_names}
        self._sized = tuple(sized)
        self._stands_for_photos = self._store.manifest.options.get("counts_samples", False)
        self.size_columns = tuple(column for reader in sized.values() for column in reader.size_names)
        self.text_columns = tuple(name for name, reader in sized.items() if not reader.resizable)

    @classmethod
    @takes_build_options
    def build(
        cls,
        inputs: Any,
        out: StrPath,
        *,
        fields: Mapping[str, Field] | None = None,
        document: Document = "line",
        **options: Any,
    ) -> Self:
        """Store samples of any fields in the folder `out`.

        Args:
            inputs: files, folders, WebDataset tars, a Hugging Face dataset or an iterable of records; for sound, also
                a folder in LJSpeech's, LibriSpeech's or Kaldi's layout.
            fields: what each sample is made of, by name.
            document: what one record of a plain text file is: a "line", a "paragraph" or the "file".
        """
        from snugbatch.building.account import warn_of_unlisted
        from snugbatch.dialects.speech import as_corpus
        from snugbatch.inputs.opening import find_inputs

        shared = BuildOptions(**options)
        chosen = chosen_fields("fields", fields, taken=())
        if not (chosen := chosen | chosen_fields("keep", shared.keep, taken=chosen)):
            raise ValueError("fields is empty; name at least one, as in {'text': fields.Text(tokenizer='bytes')}")
        reading = shared.reading(out, document=document, keys=[field.key for field in chosen.values()], media=True)
        found = find_inputs(inputs, reading)
        if any(isinstance(field, own_fields.Audio) for field in chosen.values()):
            found = as_corpus(inputs, found, reading)
        data = cls._build(out, shared, inputs=found, fields={}, kept=chosen, options={"document": document})
        warn_of_unlisted(data._store)
        return data

    @classmethod
    def compute(
        cls,
        loader: "BatchSource",
        out: StrPath,
        function: "Function",
        *,
        version: str,
        axes: Mapping[str, int] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Store what `function(batch)` returns for each sample of a `Loader`'s data, in the data's order, and open it.

        The function returns a dict with one value a sample under each name. An array that comes with `NAME_lengths` is
        trimmed to them and padded again in batches; any other shares a batch only with those of its shape. `axes` says
        which axis of a result is the padded one, the batch's aside, where the lengths leave that in doubt.

        When the data changes, only new and changed samples are computed, and a run that is cut short goes on where it
        was. `version` names all that the function's own text does not show, such as its model. Another version, text or
        option needs `overwrite`.

        Every rank may call this with its own loader: they share the work, and each returns once the store is whole.
        """
        from snugbatch.datasets.computing import Computation

        folder = local_path(out)
        built = Computation(loader, folder, function, version, {} if axes is None else axes, overwrite).run()
        data = cls(folder)
        data.built = built
        return data

    def _traits(self) -> dict[str, object]:
        types = {f"field {field.name}": field.type for field in self._store.fields}
        return {**types, **super()._traits(), "size columns": self.size_columns, "collate function": self._function}

    def _fit(self, data: BaseDataset, strategy: Strategy) -> Strategy:
        if strategy.packs and not (len(self.size_columns) == 1 and (self._function or self._packs_text)):
            raise ValueError(
                "records need Padded (--budget or --batch-size), or with an image AspectBuckets (--resolution); to be"
                " packed, they must have one size column, which is a Text's or comes with a collate function"
            )
        if strategy.resizes and len(self.text_columns) == len(self._sized):
            raise ValueError("AspectBuckets needs an Image field; these records need Padded (--budget or --batch-size)")
        if self.size_columns:
            strategy = strategy.for_columns(self.size_columns, self.text_columns or self.size_columns, self._rates)
        if strategy.pads and strategy.overlong == "truncate":
            self._refuse_cuts(data, strategy.length_limits(len(self.size_columns)))
        return super()._fit(data, strategy)

    def _refuse_cuts(self, data: BaseDataset, limits: Any) -> None:
        is_transcribed = 0 < len(self._rates) < len(self.text_columns)
        mismatch = "cannot be truncated, as sound and transcript would no longer match"
        fault = mismatch if is_transcribed else "has no axis to truncate along"
        for name in (name for name in self.text_columns if is_transcribed or not self._readers[name].truncatable):
            if (data._readers[name].stored_sizes > limits[self.size_columns.index(name)]).any():
                raise ValueError(f"{name} {fault}; raise its limit, or pass overlong='skip'")

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        if self._function is not None:
            return collated_by(self._function, data, batch)
        if not batch.strategy.packs:
            return super()._collate(data, batch)
        ids = data._readers[self._sized[0]]
        laid_out = rows.lay_out(batch, ids.read(batch), self._fields[ids.name].pad_id)
        others = data._padded(batch, (name for name in data._readers if name != ids.name))
        return rows.for_transformers(batch, laid_out, ids) | others

    @property
    def _packs_text(self) -> bool:
        return isinstance(self._fields[self._sized[0]], IdsReader)
