"""Worker processes, for collation that holds the GIL.

`ProcessPoolExecutor` cannot stop a worker that is stuck, nor say which batch killed one.
"""

import multiprocessing
import os
import random
import signal
import sys
import threading
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn, TypeAlias

import numpy as np

from snugbatch.core.jit import compiler_lock
from snugbatch.core.randomness import stream_key
from snugbatch.core.types import Batch
from snugbatch.datasets.protocol import Dataset
from snugbatch.engines.outcomes import Outcome, outcome_of, pack, unpack
from snugbatch.loading.collating import collate, listed
from snugbatch.planning.batch import BatchPlan
from snugbatch.planning.plan import Plan

Job: TypeAlias = tuple[Dataset, Plan]

_PULSE_SECONDS = 0.5


class WorkerProcesses:
    """Collates the batches of one plan. As many threads as there are processes may call `collate` at once."""

    def __init__(self, data: Dataset, plan: Plan, rank: int) -> None:
        self._data, self._plan, self._rank = data, plan, rank
        self._workers: list[_Worker] = []
        self._idle: SimpleQueue[_Worker] = SimpleQueue()

    def start(self, count: int, method: str | None) -> None:
        method = method or multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        job = (self._data, self._plan)
        handed = job if method == "fork" else _packed(job, method)
        for _ in range(count):
            self._workers.append(worker := _Worker(multiprocessing.get_context(method), handed))
            self._idle.put(worker)

    def collate(self, step: int) -> Batch:
        worker = self._idle.get()
        try:
            outcome = worker.ask(step, self._rank)
        except (EOFError, OSError):
            batch = self._plan.batch(step, rank=self._rank)
            raise RuntimeError(
                f"a worker process died while loading {listed(batch)} in epoch {batch.epoch}: {worker.cause_of_death()}"
            ) from None
        finally:
            self._idle.put(worker)
        collated: Batch = outcome.unwrap()
        return collated

    def kill(self) -> None:
        """Ends the calls of `collate` that are under way. Workers hold nothing worth saving, and one may be stuck."""
        for worker in self._workers:
            worker.process.kill()

    def close(self) -> None:
        """Call this once no thread is in `collate`."""
        self.kill()
        for worker in self._workers:
            worker.process.join()
            worker.connection.close()


class _Worker:
    def __init__(self, context: Any, job: Job | bytes) -> None:
        # A pickled job goes through our own pipe: `start` would wait for ever to send it to a child that has died.
        self._unsent = [job] if isinstance(job, bytes) else []
        self.connection, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, None if self._unsent else job), name="snugbatch-loader", daemon=True
        )
        # A child forked while another thread compiles a kernel would inherit that lock, held by nobody.
        with theirs, compiler_lock:
            self.process.start()

    def ask(self, step: int, rank: int) -> Outcome:
        if self._unsent:
            self.connection.send_bytes(self._unsent.pop())
        self.connection.send_bytes(pack((step, rank)))
        # The pipe does not close with the worker if a child of the worker's still holds it.
        while not self.connection.poll(_PULSE_SECONDS):
            if not self.process.is_alive():
                raise EOFError
        outcome: Outcome = unpack(self.connection.recv_bytes())
        return outcome

    def cause_of_death(self) -> str:
        self.process.join(_PULSE_SECONDS)
        status = self.process.exitcode
        if status == -signal.SIGKILL:
            return "it was killed, most often for want of memory; try fewer workers"
        cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return f"{cause}; with workers=0 the batch is made in this process, where it is easier to examine"


def _packed(job: Job, method: str) -> bytes:
    try:
        return pack(job)
    except Exception as error:
        raise TypeError(
            f"worker processes started by {method!r} need a dataset that pickles, and this one does not: {error}; "
            'define its transform or collate function at the top level of a module, or use worker_type="thread"'
        ) from error


def _serve(connection: Connection, inherited: Job | None) -> None:
    """The life of a worker: each message asks for a batch, and is answered."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if inherited:
        compiler_lock.release()

    @cache
    def job() -> Job:  # Unpacked within a request, so that a failure reaches the caller.
        data, plan = inherited or unpack(packed_job)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its thread pool does not survive a fork, and workers run side by side already.
        return data, plan

    def answer(step: int, rank: int) -> Batch:
        data, plan = job()
        batch = plan.batch(step, rank=rank)
        _seed_global_generators(batch)
        return collate(data, batch)

    with suppress(EOFError, ConnectionError):
        packed_job = b"" if inherited else connection.recv_bytes()
        while True:
            outcome = outcome_of(partial(answer, *unpack(connection.recv_bytes())))
            connection.send_bytes(_packed_outcome(outcome))


def _packed_outcome(outcome: Outcome) -> bytes:
    try:
        return pack(outcome)
    except Exception as error:  # noqa: BLE001
        message = f'a batch from a worker process must pickle, and this one does not: {error}; use worker_type="thread"'
        return pack(Outcome(None, TypeError(message), "", outcome.warnings))


def _seed_global_generators(batch: BatchPlan) -> None:
    """Forked workers would otherwise all repeat their parent's draws, in each epoch anew."""
    key = int(stream_key(batch.seed, batch.epoch, f"worker/{batch.rank}/{batch.step}"))
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


def _exit_with_parent() -> NoReturn:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
