"""The local engine: threads or worker processes on this machine.

Workers are fresh interpreters. Forking a parent that has threads is unsafe, and multiprocessing's other start methods
import the user's script again, which needs a `__main__` guard. loky needs none, but there one worker's death fails the
tasks of all, and workers outlive a parent that is killed.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from snugbatch.engines.outcomes import ONE_THREAD, Outcome, pack, unpack
from snugbatch.engines.worker import receive, send

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a smaller quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, _CPU_QUOTA.read_text("ascii").split())
    except (OSError, ValueError):  # No control group, or a quota of "max".
        return cores
    return min(cores, math.ceil(quota / period))


class ThreadPool:
    """For short tasks in compiled code: it starts at once, but closing it waits for the tasks in hand."""

    def __init__(self, work: Callable[[Any], Any], size: int) -> None:
        self._work = work
        self._threads = ThreadPoolExecutor(size, "snugbatch-worker")

    def submit(self, task: object) -> Future[Outcome]:
        return self._threads.submit(lambda: Outcome(self._work(task), None, "", []))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class ProcessPool:
    """Up to `size` workers, each started when a task needs it and tended by a thread of its own."""

    def __init__(self, work: Callable[[Any], Any], size: int) -> None:
        self._work = cloudpickle.dumps(work)  # It may hold a class of the user's script, which no worker can import.
        self._threads = ThreadPoolExecutor(size, "snugbatch-worker")
        self._workers: dict[int, _Worker] = {}  # by thread
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: object) -> Future[Outcome]:
        return self._threads.submit(self._run, pack(task))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.close()

    def _run(self, task: bytes) -> Outcome:
        for _ in range(2):
            worker = self._own_worker()
            try:
                return worker.run(task)
            except (EOFError, ConnectionError):
                worker.close()
        raise ChildProcessError(f"a worker process died twice on the same task: {worker.cause_of_death()}")

    def _own_worker(self) -> "_Worker":
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise ChildProcessError("the workers were stopped")
            if thread not in self._workers or not self._workers[thread].alive:
                self._workers[thread] = _Worker(self._work)
            return self._workers[thread]


class _Worker:
    def __init__(self, work: bytes) -> None:
        self.alive = True
        self._unsent = [work]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(None)  # whatever `socket.setdefaulttimeout` was told
            theirs.settimeout(None)
            # The worker inherits no other descriptor, so no lock. In a process group of its own it is spared the
            # terminal's Ctrl-C, which is the parent's to handle.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "snugbatch.engines.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env={**os.environ, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            self._channel = ours.makefile("rwb")

    def run(self, task: bytes) -> Outcome:
        if self._unsent:
            send(self._channel, self._unsent.pop())
        send(self._channel, task)
        outcome: Outcome = unpack(receive(self._channel))
        return outcome

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Release a worker that has died or was killed."""
        if self.alive:
            self.alive = False
            self._process.communicate()
            with suppress(ConnectionError):
                self._channel.close()

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "it was killed, most often for want of memory; try fewer jobs"
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"{cause}; with one job the task runs in this process, where it is easier to examine"
