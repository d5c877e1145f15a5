"""The local engine: threads or worker processes on this machine."""

import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cloudpickle

from snugbatch.engines.outcomes import Outcome, pack
from snugbatch.engines.worker import Work, WorkerDiedError, Workers

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Count the cores that this process may run on, up to its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, _CPU_QUOTA.read_text("ascii").split())
    except (OSError, ValueError):  # No control group, or a quota of "max".
        return cores
    return min(cores, math.ceil(quota / period))


class ThreadPool:
    """Runs short tasks in compiled code on threads. It starts at once, but closing it waits for running tasks."""

    def __init__(self, work: Work, size: int) -> None:
        self._work = work
        self._threads = ThreadPoolExecutor(size, "snugbatch-worker")

    def submit(self, task: object) -> Future[Outcome]:
        return self._threads.submit(lambda: Outcome(self._work(task), None, "", []))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class ProcessPool:
    """Runs tasks in up to `size` fresh interpreters. A task whose worker dies runs once more."""

    def __init__(self, work: Work, size: int) -> None:
        # `work` may hold a class of the user's script, which no worker can import.
        self._workers = Workers(cloudpickle.dumps(work))
        self._threads = ThreadPoolExecutor(size, "snugbatch-worker")

    def submit(self, task: object) -> Future[Outcome]:
        return self._threads.submit(self._run, pack(task))

    def close(self) -> None:
        self._workers.kill()
        self._threads.shutdown(cancel_futures=True)
        self._workers.close()

    def _run(self, task: bytes) -> Outcome:
        with suppress(WorkerDiedError):
            return self._workers.run(task)
        try:  # Whatever killed the worker may have killed the idle ones too.
            return self._workers.run(task, on_new_worker=True)
        except WorkerDiedError as cause:
            raise ChildProcessError(
                f"a worker process died twice on the same task: {cause}; "
                "try fewer jobs, or one job to run the task in this process"
            ) from None
