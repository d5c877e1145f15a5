"""The features in a store, and which form of them each pair gets."""

from functools import cached_property

import numpy as np

from snugbatch.core.problems import DataError
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array
from snugbatch.datasets.pairs.feature_copying import PLAIN
from snugbatch.datasets.pairs.jobs import NO_FEATURES
from snugbatch.datasets.pairs.texts import refuse_unplanned
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.manifest import REBUILD
from snugbatch.storage.store import Store

# More than the number of any variant.
_VARIANT_SPAN = 1 << 31


class Features:
    """A *form* is a row of the table of features: a plain key or a variant. `NO_FEATURES` is a form without frames."""

    def __init__(self, store: Store, variants: int) -> None:
        self._variants = variants
        info = store.manifest.info["features"]
        self.width: int = info["width"]
        self.dtype = np.dtype(info["dtype"])
        self._table = store.table("features")
        #: For each pair, the form that evaluation reads.
        self.first_forms = store.table().numbers("feature_row", np.int64)
        if ((self.first_forms < NO_FEATURES) | (self.first_forms >= len(self._table))).any():
            raise DataError.at(store.path, None, f"is damaged: a pair's features are not in it; {REBUILD}")
        #: For each form. The extra 0 at the end is what `NO_FEATURES` finds.
        self.frames = np.append(self._table.numbers("frames", np.int32), np.int32(0))

    def read(self, form: int) -> Array:
        """`[frames, width]`, as a read-only view."""
        if form == NO_FEATURES:
            return np.empty((0, self.width), self.dtype)
        values = self._table.values("values", form)
        if len(values) != int(self.frames[form]) * self.width:
            raise self._table.find(form)[0].damaged(f"the features in row {form} do not fit their count of frames")
        return values.reshape(-1, self.width)

    def read_planned(self, batch: BatchPlan, rows: Array) -> list[Array | None]:
        """Each entry in the form that has its planned size, the drawn or else the first, and cut as planned."""
        forms, sizes = self.forms(rows, batch.seed, batch.epoch), batch.sizes[:, 2]
        forms = np.where(self.frames[forms] == sizes, forms, self.first_forms[rows])
        refuse_unplanned("frames", self.frames[forms], sizes)
        kept = zip(forms.tolist(), batch.lengths[:, 2].tolist(), strict=True)
        return [None if form == NO_FEATURES else self.read(form)[:length] for form, length in kept]

    def forms(self, rows: Array, seed: int, epoch: int) -> Array:
        """A form for each pair: with `variants=True` one of its key's variants, and with a number one below it.

        Where the key has no such variant, the pair keeps its first form.
        """
        first: Array = self.first_forms[rows]
        if not self._variants:
            return first
        chance = uniforms(stream_key(seed, epoch, "feature variant"), rows)
        if self._variants is True:
            low, high = (self._codes.searchsorted(first * _VARIANT_SPAN + step) for step in (1, _VARIANT_SPAN))
            return np.where(high > low, low + (chance * (high - low)).astype(np.int64), first)
        wanted = first * _VARIANT_SPAN + (chance * self._variants).astype(np.int64) - PLAIN
        found = self._codes.searchsorted(wanted)
        return np.where(self._codes[found] == wanted, found, first)

    @cached_property
    def _codes(self) -> Array:
        """Each form's key and variant as one number. They rise, and the last is a stop that no search passes."""
        first = np.arange(len(self._table)) - self._table.numbers("place_in_key", np.int64)
        codes = first * _VARIANT_SPAN + self._table.numbers("variant", np.int64) - PLAIN
        return np.append(codes, np.iinfo(np.int64).max)
