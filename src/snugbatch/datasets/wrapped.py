"""Anyone's indexable dataset, given budgets, equal steps and resume."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from snugbatch.core.arrays import frozen
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import quote
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.base import BaseDataset
from snugbatch.fields.readers import FieldReader
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.checks import checked_repeats, checked_sizes
from snugbatch.storage.tables import Table

Collate = Callable[[list[Any], BatchPlan], Any]


def wrap(
    dataset: Any,
    sizes: ArrayLike,
    collate: Collate,
    *,
    repeats: ArrayLike | None = None,
    fingerprint: str | None = None,
) -> "Wrapped":
    """Make a snugbatch dataset of anything that has `dataset[i]`.

    `collate(samples, batch_plan)` gets one whole sample for each entry of the plan, which says what to keep of it
    (`starts`, `lengths`) and which entries are fillers. The content is known by its sizes alone, unless `fingerprint`
    names it: pass one if a resume should notice an edit that keeps every size.
    """
    return Wrapped(dataset, sizes, collate, repeats, fingerprint)


class Wrapped(BaseDataset):
    kind = "wrapped"
    _sized = ("samples",)

    def __init__(
        self, dataset: Any, sizes: ArrayLike, collate: Collate, repeats: ArrayLike | None, fingerprint: str | None
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(f"dataset must support dataset[i], which a {type(dataset).__name__} does not")
        self._dataset, self._function = dataset, checked_collate(collate)
        self._given_sizes = frozen(checked_sizes(sizes))
        self._repeats = None if repeats is None else frozen(checked_repeats(repeats, len(self._given_sizes)))
        if hasattr(dataset, "__len__") and len(dataset) != len(self._given_sizes):
            raise ValueError(
                f"there are {len(self._given_sizes):,} sizes for {len(dataset):,} samples; give one for each"
            )
        content = digest_bytes(
            f"{fingerprint or ''}{self._given_sizes.shape}".encode(), self._given_sizes.astype("<i8", "C")
        )
        super().__init__(len(self._given_sizes), content)

    def repeats(self) -> Array | None:
        return self._repeats if self._repeats is None or self._selection is None else self._repeats[self._selection]

    @cached_property
    def _readers(self) -> dict[str, FieldReader]:
        return {"samples": _Sizes(self._given_sizes if self._selection is None else self._given_sizes[self._selection])}

    def _sample(self, index: int) -> Any:
        return self._dataset[self._row(index)]

    def _traits(self) -> dict[str, object]:
        return {"kind": self.kind, "collate function": self._function, "size columns": self._given_sizes.shape[1:]}

    def _collate(self, data: BaseDataset, batch: BatchPlan) -> Batch:
        return collated_by(self._function, data, batch)


class _Sizes(FieldReader):
    """The samples themselves are the user's to read."""

    def __init__(self, sizes: Array) -> None:
        super().__init__("samples", Table([]))
        self.stored_sizes = sizes

    def __len__(self) -> int:
        return len(self.stored_sizes)

    def read(self, batch: BatchPlan) -> Any:
        return self.stored_sizes[batch.indices]

    def value(self, index: int) -> Any:
        return self.stored_sizes[index]


def checked_collate(collate: Collate) -> Collate:
    if not callable(collate):
        raise TypeError(f"collate must be a function of (samples, batch_plan), not {quote(collate)}")
    return collate


def collated_by(collate: Collate, data: BaseDataset, batch: BatchPlan) -> Batch:
    collated: Batch = collate(list(map(data._sample, batch.indices.tolist())), batch)
    return collated
