"""What snugbatch's own datasets share: subsets, and collating in two steps so that they can be mixed."""

import copy
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.checks import fraction, position, whole_number
from snugbatch.core.digests import digest_bytes
from snugbatch.core.problems import count, quote
from snugbatch.core.randomness import permutation, stream_key
from snugbatch.core.types import Array, Batch
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy


class BaseDataset(ABC):
    """Samples have an *index* in this dataset and a *row* in what it was selected from; at first the two are equal.

    A subclass works in rows. `_rows` maps a batch's indices to them, and `_selected` narrows a per-row array.
    """

    kind: str
    #: Names for the columns of `sizes()`, and those of them that a single budget or `max_length` covers.
    size_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()
    _truncatable = True

    def __init__(self, length: int, fingerprint: str) -> None:
        self._length = length
        self._selection: Array | None = None
        self.fingerprint = fingerprint

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._sample(self._row(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {count(len(self), 'sample')}>"

    @abstractmethod
    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """One size a sample, or one row of sizes."""

    def repeats(self) -> Array | None:
        """How often each sample appears in an epoch; `None` for once each."""
        return None

    def collate(self, batch: BatchPlan) -> Batch:
        """Read the samples that `batch` names and put them together."""
        return self._collate_from(self, batch)

    def place(self, index: int) -> tuple[str, int | None]:
        """The file and line that a sample came from."""
        return self._place(self._row(index))

    def select(self, indices: ArrayLike) -> Self:
        """These samples, in this order, without copying them. A boolean mask works too."""
        chosen = _checked_indices(indices, len(self))
        subset = copy.copy(self)
        subset._length = len(chosen)
        subset._selection = self._rows(chosen)
        subset.fingerprint = digest_bytes(self.fingerprint.encode(), chosen.astype("<i8"))
        return subset

    def split(self, held_out: float, *, seed: int = 0) -> tuple[Self, Self]:
        """`(train, validation)`, where `held_out` is the share of samples in the second, or their number.

        A share above 0 and below 1 leaves neither side empty if there are two samples or more.
        """
        if isinstance(held_out, numbers.Integral):
            number = whole_number("held_out", held_out, minimum=0, maximum=len(self))
        else:
            number = round(fraction("held_out", held_out) * len(self))
            if 0 < held_out < 1:
                number = max(min(max(number, 1), len(self) - 1), 0)
        order = permutation(stream_key(whole_number("seed", seed, minimum=None), 0, "split"), len(self))
        return self.select(np.sort(order[number:])), self.select(np.sort(order[:number]))

    def _row(self, index: int) -> int:
        index = position("sample", index, len(self))
        return index if self._selection is None else int(self._selection[index])

    def _rows(self, indices: Array) -> Array:
        return indices if self._selection is None else self._selection[indices]

    def _selected(self, per_row: Array) -> Array:
        return per_row if self._selection is None else per_row[self._selection]

    @abstractmethod
    def _sample(self, row: int) -> Any:
        """What `data[i]` gives."""

    @abstractmethod
    def _gather(self, batch: BatchPlan) -> Any:
        """The first step of collating: a sequence with one item for each entry, read and augmented."""

    @abstractmethod
    def _assemble(self, batch: BatchPlan, samples: Any) -> Batch:
        """The second step: pad and stack. In a `Mix` the samples, and `batch.indices`, are not all this dataset's."""

    @abstractmethod
    def _likeness(self) -> dict[str, object]:
        """What the parts of a `Mix` must agree on beside their kind: the tokenizer, the layout, and the like."""

    def _collate_from(self, source: "BaseDataset", batch: BatchPlan) -> Batch:
        """Collate as this dataset does, reading from `source`: itself, or a `Mix` that it is a part of."""
        return self._assemble(batch, source._per_entry(lambda part, entries: part._gather(entries), batch))

    def _per_entry(self, read: Callable[[Any, BatchPlan], Any], batch: BatchPlan) -> Any:
        """`read(dataset, entries)` of the datasets that hold the entries. Only a `Mix` has more than one."""
        return read(self, batch)

    def _place(self, row: int) -> tuple[str, int | None]:
        return f"sample {row}", None

    def _undrawn_sizes(self) -> Array | None:
        """If `sizes` makes draws: the sizes without them, which a draw that would be overlong falls back to."""
        return None

    def _mix_sizes(self) -> Array:
        """One number a sample: what it counts for in `Mix(by="size")`."""
        undrawn = self._undrawn_sizes()
        sizes = self.sizes() if undrawn is None else undrawn
        if sizes.ndim == 2 and self.text_columns:
            sizes = sizes[:, [self.size_columns.index(name) for name in self.text_columns]]
        return sizes if sizes.ndim == 1 else sizes.sum(axis=1, dtype=np.int64)

    def _check_strategy(self, strategy: Strategy) -> None:  # noqa: B027
        """Refuse a strategy whose batches this dataset cannot collate."""

    def _fitted_strategy(self, strategy: Strategy) -> Strategy:
        """The strategy as this dataset must have it to keep the user's caps. Fitting it twice changes nothing."""
        return strategy

    def _check_plan(self, plan: Plan, source: "BaseDataset | None" = None) -> None:  # noqa: B027
        """Warn, before training starts, of what the plan costs this kind of data. `source` is as in `_collate_from`."""

    def _plan_figures(self, plan: Plan, source: "BaseDataset | None" = None) -> dict[str, int]:
        """Counts that this kind of data adds to a plan's report."""
        return {}


def _checked_indices(indices: ArrayLike, length: int) -> Array:
    chosen = np.asarray(indices)
    if chosen.dtype == bool and chosen.shape == (length,):
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(f"indices must be a list of whole numbers or a mask of {length:,}, not {quote(indices)}")
    outside = (chosen < -length) | (chosen >= length)
    if outside.any():
        raise IndexError(f"sample {chosen[outside][0]} is out of range: there are {length:,}")
    return chosen.astype(np.int64) % max(length, 1)
