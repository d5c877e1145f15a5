"""Collating in worker processes, for a dataset or a transform that holds the GIL."""

import multiprocessing
import pickle
import random
import sys
from functools import partial

import numpy as np

from snugbatch.core.randomness import stream_key
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.engines.outcomes import pack
from snugbatch.engines.worker import Work, WorkerDiedError, Workers
from snugbatch.loading.collating import collate, listed
from snugbatch.planning.plan import Plan


class WorkerProcesses:
    """Collates the batches of one plan. As many threads as there are processes may call `collate` at once."""

    def __init__(self, data: Dataset, plan: Plan, rank: int) -> None:
        self._data, self._plan, self._rank = data, plan, rank
        self._workers = Workers(b"")  # Empty until `start`, so that `close` is safe if that fails.

    def start(self, count: int, method: str | None) -> None:
        """Start the processes, by multiprocessing's default method if none is given."""
        method = method or multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        work = partial(_make_batch, self._data, self._plan, self._rank)
        self._workers = Workers(work if method == "fork" else _pickled(work, method), method)
        self._workers.start(count)

    def collate(self, step: int) -> Batch:
        try:
            collated: Batch = self._workers.run(pack(step)).unwrap()
        except WorkerDiedError as cause:
            batch = self._plan.batch(step, rank=self._rank)
            raise RuntimeError(
                f"a worker process died while loading {listed(batch)} in epoch {batch.epoch}: {cause}; "
                "try fewer workers, or workers=0 to make the batch in this process"
            ) from None
        except pickle.PicklingError as error:
            raise TypeError(
                f'a batch from a worker process must pickle, and this one does not: {error}; use worker_type="thread"'
            ) from None
        return collated

    def kill(self) -> None:
        """End the calls of `collate` that are under way. Workers hold nothing worth saving, and one may be stuck."""
        self._workers.kill()

    def close(self) -> None:
        """Release the processes. Call this once no thread is in `collate`."""
        self._workers.close()


def _pickled(work: Work, method: str) -> bytes:
    try:
        return pack(work)
    except Exception as error:
        raise TypeError(
            f"worker processes started by {method!r} need a dataset that pickles, and this one does not: {error}; "
            'define its transform or collate function at the top level of a module, or use worker_type="thread"'
        ) from error


def _make_batch(data: Dataset, plan: Plan, rank: int, step: int) -> Batch:
    """Seed the global generators and collate. Unseeded, forked workers would all repeat their parent's draws."""
    batch = plan.batch(step, rank=rank)
    key = int(stream_key(batch.seed, batch.epoch, f"worker/{batch.rank}/{batch.step}"))
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # Its thread pool does not survive a fork, and workers run side by side already.
    return collate(data, batch)
