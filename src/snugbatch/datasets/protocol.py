"""What the planner and the loader need of a dataset."""

from typing import Protocol, runtime_checkable

from snugbatch.core.types import Array, Batch
from snugbatch.planning.batch import BatchPlan


@runtime_checkable
class Dataset(Protocol):
    """Anything with these five members can be planned and loaded. It need not inherit from this class."""

    @property
    def fingerprint(self) -> str:
        """Changes when the content does. A loader state refuses data with another fingerprint."""

    def __len__(self) -> int: ...

    def sizes(self, *, seed: int = 0, epoch: int = 0) -> Array:
        """One size a sample, or one row of sizes. Draws that change a size are made here."""

    def repeats(self) -> Array | None:
        """How often each sample appears in an epoch, fractions included; `None` for once each."""

    def collate(self, batch: BatchPlan) -> Batch:
        """Read the samples that `batch` names and put them together. Several threads may call this at once."""
