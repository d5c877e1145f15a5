"""Anyone's indexable dataset, given budgets, equal steps and resume."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from snugbatch.core.arrays import frozen
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import quote
from snugbatch.core.types import Array, Batch
from snugbatch.datasets.base import BaseDataset
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.checks import checked_repeats, checked_sizes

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

    def __init__(
        self, dataset: Any, sizes: ArrayLike, collate: Collate, repeats: ArrayLike | None, fingerprint: str | None
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(f"dataset must support dataset[i], which a {type(dataset).__name__} does not")
        if not callable(collate):
            raise TypeError(f"collate must be a function of (samples, batch_plan), not {quote(collate)}")
        self._dataset, self._collate = dataset, collate
        self._sizes = frozen(checked_sizes(sizes))
        self._repeats = None if repeats is None else frozen(checked_repeats(repeats, len(self._sizes)))
        if hasattr(dataset, "__len__") and len(dataset) != len(self._sizes):
            raise ValueError(f"there are {len(self._sizes):,} sizes for {len(dataset):,} samples; give one for each")
        content = digest_bytes(f"{fingerprint or ''}{self._sizes.shape}".encode(), self._sizes.astype("<i8", "C"))
        super().__init__(len(self._sizes), content)

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        return self._selected(self._sizes)

    def repeats(self) -> Array | None:
        return None if self._repeats is None else self._selected(self._repeats)

    def _sample(self, row: int) -> Any:
        return self._dataset[row]

    def _gather(self, batch: BatchPlan) -> list[Any]:
        return [self._sample(row) for row in self._rows(batch.indices).tolist()]

    def _assemble(self, batch: BatchPlan, samples: list[Any]) -> Batch:
        collated: Batch = self._collate(samples, batch)
        return collated

    def _likeness(self) -> dict[str, object]:
        return {"collate function": self._collate, "size columns": self._sizes.shape[1:]}
