"""The frames of features that a pair names, and which form of them it gets.

They lie in a table of their own, once for each key. A *form* is a row of it: first a key's plain features, if there
are any, then its variants in order. So a key's first form is what evaluation reads.
"""

from functools import cached_property
from typing import Any

import numpy as np

from snugbatch.core.arrays import stack_padded
from snugbatch.core.problems import DataError
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array, Batch
from snugbatch.fields.pair_text import refuse_unplanned
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.manifest import REBUILD
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

#: The form of a text-only pair, and the variant number of a plain key.
NO_FEATURES = PLAIN = -1
# More than the number of any variant.
_VARIANT_SPAN = 1 << 31


class FramesReader(FieldReader):
    """In a store without features it has no size and reads `None`, so that such pairs can mix with others."""

    def __init__(self, store: Store, table: Table, variants: int) -> None:
        super().__init__("features", table)
        self._store, self._variants, self._forms = store, variants, store.table("features")
        self._info = store.manifest.info["features"] or {}
        self.size_names, self.draws = ("frames",) * bool(self._info), bool(variants and self._info)
        self.width, self.dtype = self._info.get("width", 0), np.dtype(self._info.get("dtype", "float32"))

    @property
    def stored_sizes(self) -> Array:
        return self._frames[self._first_forms] if self._info else np.empty((len(self), 0), np.int32)

    def sizes(self, seed: int, epoch: int) -> Array:
        return self._frames[self._drawn(np.arange(len(self)), seed, epoch)] if self.draws else self.stored_sizes

    def traits(self) -> dict[str, object]:
        return {f"feature {name}": value for name, value in self._info.items()}

    def read(self, batch: BatchPlan) -> list[Array | None]:
        """Each entry in the form that has its planned size: the drawn, or else the first."""
        if not self._info:
            return [None] * len(batch)
        forms, sizes = self._drawn(batch.indices, batch.seed, batch.epoch), batch.sizes.ravel()
        forms = np.where(self._frames[forms] == sizes, forms, self._first_forms[batch.indices])
        refuse_unplanned("frames", self._frames[forms], sizes)
        return [
            self._read(form)[:length]
            for form, length in zip(forms.tolist(), batch.lengths.ravel().tolist(), strict=True)
        ]

    def pad(self, values: Any, batch: BatchPlan) -> Batch:
        if not self._info:
            return {}
        nothing, lengths = self._read(NO_FEATURES), batch.lengths.ravel().astype(np.int64)
        arrays = [nothing if value is None else value for value in values] or [nothing]
        features = stack_padded(arrays, batch.shape[0], axis=0, dtype=self.dtype)[: len(values)]
        return {"features": features, "feature_lengths": lengths, "has_features": lengths > 0}

    def value(self, index: int) -> Array:
        return self._read(int(self._first_forms[index]))

    def key(self, index: int) -> str:
        """Empty for a text-only pair."""
        return self.table.text("feature_key", index) if self.table.find(index)[0].has("feature_key") else ""

    def _read(self, form: int) -> Array:
        """`[frames, width]`, as a read-only view."""
        if form == NO_FEATURES:
            return np.empty((0, self.width), self.dtype)
        values = self._forms.values("values", form)
        if len(values) != int(self._frames[form]) * self.width:
            raise self._forms.find(form)[0].damaged(f"the features in row {form} do not fit their count of frames")
        return values.reshape(-1, self.width)

    def _drawn(self, indices: Array, seed: int, epoch: int) -> Array:
        """With `variants=True` one of each key's variants, and with a number one below it; or else its first form."""
        first: Array = self._first_forms[indices]
        if not self._variants:
            return first
        chance = uniforms(stream_key(seed, epoch, "feature variant"), self.table.store_rows(indices))
        if self._variants is True:
            low, high = (self._codes.searchsorted(first * _VARIANT_SPAN + step) for step in (1, _VARIANT_SPAN))
            return np.where(high > low, low + (chance * (high - low)).astype(np.int64), first)
        wanted = first * _VARIANT_SPAN + (chance * self._variants).astype(np.int64) - PLAIN
        found = self._codes.searchsorted(wanted)
        return np.where(self._codes[found] == wanted, found, first)

    @cached_property
    def _first_forms(self) -> Array:
        forms = self.table.numbers("feature_row", np.int64)
        if ((forms < NO_FEATURES) | (forms >= len(self._forms))).any():
            raise DataError.at(self._store.path, None, f"is damaged: a pair's features are not in it; {REBUILD}")
        return forms

    @cached_property
    def _frames(self) -> Array:
        """For each form. The extra 0 at the end is what `NO_FEATURES` finds."""
        return np.append(self._forms.numbers("frames", np.int32), np.int32(0))

    @cached_property
    def _codes(self) -> Array:
        """Each form's key and variant as one number. They rise, and the last is a stop that no search passes."""
        first = np.arange(len(self._forms)) - self._forms.numbers("place_in_key", np.int64)
        codes = first * _VARIANT_SPAN + self._forms.numbers("variant", np.int64) - PLAIN
        return np.append(codes, np.iinfo(np.int64).max)
