"""Collating a batch so that a failure names the sample at fault."""

from contextlib import suppress

from snugbatch.core.problems import DataError
from snugbatch.core.retries import UnreachableError
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.planning.batch import BatchPlan

_LISTED_SAMPLES = 64


def collate(data: Dataset, batch: BatchPlan) -> Batch:
    """Collate a batch. An error keeps its class where it can, and gains the number of the sample at fault."""
    try:
        return data.collate(batch)
    except UnreachableError:  # No sample is at fault, and a search for one would only wait again.
        raise
    except Exception as error:
        failing = _failing_samples(data, batch, error)
        describe = getattr(data, "_describe_batch", None)  # of a dataset whose sample numbers are not the user's
        place = describe(failing) if describe else f"{listed(failing)} in epoch {batch.epoch}"
        raise _with_place(error, f"while loading {place}") from error


def listed(batch: BatchPlan) -> str:
    numbers = ", ".join(map(str, batch.indices[:_LISTED_SAMPLES]))
    if len(batch) > _LISTED_SAMPLES:
        numbers += f" and {len(batch) - _LISTED_SAMPLES:,} more"
    return f"sample {numbers}" if len(batch) == 1 else f"the batch of samples {numbers}"


def _failing_samples(data: Dataset, batch: BatchPlan, error: Exception) -> BatchPlan:
    """Find the first sample that fails alone with the same error. If there is none, give the whole batch."""
    for entry in range(len(batch)):
        try:
            data.collate(batch.take([entry]))
        except Exception as alone:  # noqa: BLE001
            if type(alone) is type(error) and str(alone) == str(error):
                return batch.take([entry])
    return batch


def _with_place(error: Exception, place: str) -> Exception:
    """Add `place` to an error's message. Its class is kept if possible, so that the caller's handlers still apply."""
    if type(error) is DataError:
        return DataError(f"{error.summary} ({place})".lstrip(), error.problems)
    if not isinstance(error, StopIteration):  # which would pass for the end of the epoch
        with suppress(Exception):
            named = type(error)(f"{error} ({place})".lstrip())
            if place in str(named):
                return named
    return RuntimeError(f"{type(error).__name__}: {error} ({place})")
